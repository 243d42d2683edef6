"""Turns stored samples into the augmented inputs and the targets of a training step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.data.splits import to_input_units
from toughen.settings.resolved import ResolvedAugmentSettings
from toughen.transforms.affine import apply_random_affine
from toughen.transforms.boxes import apply_cutmix, erase_random_boxes
from toughen.transforms.color import jitter_color
from toughen.transforms.crop import Crop


@dataclass(frozen=True)
class BatchTransform:
    """Applies a recipe's augmentations on the batch's device, with no host synchronization."""

    settings: ResolvedAugmentSettings
    bounds: tuple[float, float]
    num_classes: int

    def compute_strength(self, epoch_count: float) -> float:
        """Return the fraction of the full strength after `epoch_count` passes over the data.

        A model cannot overfit samples that it has seen only a few times.
        """
        warmup_epochs = self.settings.warmup_epochs
        return min(1.0, epoch_count / warmup_epochs) if warmup_epochs else 1.0

    def __call__(
        self, inputs: Tensor, labels: Tensor, strength: Tensor
    ) -> tuple[Tensor, Tensor | None, Crop]:
        """Return the float32 inputs, their soft targets if CutMix is on, and the crop.

        `strength` is the result of `compute_strength`, in a tensor that a CUDA graph can read.
        """
        settings, (low, high) = self.settings, self.bounds
        fill = 0 if inputs.dtype == torch.uint8 else min(max(0, low), high)
        crop = Crop.sample(inputs, settings.crop, settings.flip, strength, settings.initial_crop)
        x = to_input_units(crop.extract(crop.pad(inputs, fill, settings.reflect)), self.bounds)
        if settings.affine:
            x = apply_random_affine(x, strength * settings.affine)
        if settings.color_jitter:
            x = jitter_color(x, strength * settings.color_jitter, self.bounds)
        if settings.erase:
            x = erase_random_boxes(x, strength * settings.erase)
        if settings.cutmix:
            return *apply_cutmix(x, labels, strength * settings.cutmix, self.num_classes), crop
        return x, None, crop
