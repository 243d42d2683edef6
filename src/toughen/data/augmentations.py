"""Strong augmentations by name. To add one, register a function on batches in [0, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor

from toughen.transforms.augmix import augmix


def apply_cutout(x: Tensor) -> Tensor:
    """Zero a box of half the image's height and width (DeVries and Taylor, 2017)."""
    axis_masks = []
    for length in x.shape[2:]:
        start = torch.randint(length, (len(x), 1), device=x.device) - length // 4
        offsets = torch.arange(length, device=x.device) - start
        axis_masks.append((offsets >= 0) & (offsets < length // 2))
    row_mask, column_mask = axis_masks
    return x.masked_fill(row_mask[:, None, :, None] & column_mask[:, None, None, :], 0)


def add_gaussian_noise(x: Tensor) -> Tensor:
    """Add noise with a standard deviation of 0.1, and clamp to [0, 1]."""
    return (x + 0.1 * torch.randn_like(x)).clamp(0, 1)


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "augmix": augmix,
    "cutout": apply_cutout,
    "noise": add_gaussian_noise,
}
IMAGES_ONLY = ("augmix", "cutout")
