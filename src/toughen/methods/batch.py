"""A training batch, with the context of the step that processes it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from toughen.methods.objectives import AdversarialBatch, Objective
from toughen.transforms.crop import Crop


@dataclass(frozen=True)
class Batch:
    """The input of `Method.updates`.

    Attributes:
        x: Augmented inputs.
        y: Class indices.
        indices: Index of each sample in the training split.
        sample_count: Size of the training split.
        num_classes: Number of model outputs.
        step: Number of completed steps.
        epoch: Number of completed epochs.
        progress: Completed fraction of the run. It is a tensor inside a CUDA graph, which only
            stateless methods run in.
        crop: The crop and flip that produced `x`.
        method_state: The method's buffers. They persist between batches and are checkpointed.
        soft_targets: Class probabilities that replace `y` in the loss.
        objective: Replaces the method's default objective.
    """

    x: Tensor
    y: Tensor
    indices: Tensor
    sample_count: int
    num_classes: int
    step: int = 0
    epoch: int = 0
    progress: float = 0.0
    crop: Crop = field(default_factory=Crop)
    method_state: dict[str, Tensor] = field(default_factory=dict)
    soft_targets: Tensor | None = None
    objective: Objective | None = None

    def with_examples(self, x_adv: Tensor, start_logits: Tensor | None = None) -> AdversarialBatch:
        """Return this batch with its adversarial inputs, as an objective takes it."""
        return AdversarialBatch(
            self.x, x_adv, self.y, self.soft_targets, self.progress, start_logits
        )

    def get_buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a persistent tensor that is initialized to zeros. Modify it in place."""
        if name not in self.method_state:
            self.method_state[name] = self.x.new_zeros(shape, dtype=dtype)
        return self.method_state[name]

    def get_per_sample_buffer(self, name: str, like: Tensor, storage_dtype: torch.dtype) -> Tensor:
        """Return a buffer with one entry, shaped like those of `like`, for each training sample."""
        dtype = storage_dtype if like.dtype == torch.float32 else like.dtype
        return self.get_buffer(name, self.sample_count, *like.shape[1:], dtype=dtype)

    def mark_visited(self, period: int) -> Tensor:
        """Record a visit, and return whether it is each sample's first in this `period`."""
        periods = self.get_buffer("period", self.sample_count, dtype=torch.int32)
        is_first_visit = periods[self.indices] != period + 1
        periods.index_fill_(0, self.indices, period + 1)
        return is_first_visit
