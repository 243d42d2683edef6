"""AugMix (Hendrycks et al., 2020) on the device, sampled separately for each image of a batch.

Operations take images as integer levels from 0 to 255, and a strength for each image.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from toughen.threat import broadcast_per_sample

CHAIN_COUNT, MAX_CHAIN_DEPTH, MAX_STRENGTH = 3, 3, 3.0


def augmix(x: Tensor) -> Tensor:
    """Return images in [0, 1], each mixed with random chains of operations on itself."""
    chains = (x * 255).round().repeat(CHAIN_COUNT, 1, 1, 1)
    chain_count, device = len(chains), x.device
    depths = torch.randint(1, MAX_CHAIN_DEPTH + 1, (chain_count,), device=device)
    for depth in range(MAX_CHAIN_DEPTH):
        choices = torch.randint(len(OPERATIONS), (chain_count,), device=device)
        strengths = x.new_empty(chain_count).uniform_(0.1, MAX_STRENGTH)
        for operation_index, operation in enumerate(OPERATIONS):
            indices = ((choices == operation_index) & (depths > depth)).nonzero()[:, 0]
            if len(indices):
                chains[indices] = operation(chains[indices], strengths[indices])
    weights = x.new_empty(
        CHAIN_COUNT, len(x), 1, 1, 1
    ).exponential_()  # normalized: Dirichlet(1, 1, 1)
    mixed = (chains.view(CHAIN_COUNT, *x.shape) * weights).sum(0) / (255 * weights.sum(0))
    return x.lerp(mixed, broadcast_per_sample(x.new_empty(len(x)).uniform_(), x))


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, ((images - low) * 255 / (high - low)).floor(), images)


def equalize(images: Tensor, _: Tensor) -> Tensor:
    levels = images.flatten(2).long()
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(
        2, levels, torch.ones_like(levels)
    )
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return torch.where(step > 0, table.gather(2, levels), levels).view_as(images).to(images.dtype)


def posterize(images: Tensor, strength: Tensor) -> Tensor:
    step = broadcast_per_sample(2 ** (4 + (0.4 * strength).floor()), images)
    return (images / step).floor() * step


def solarize(images: Tensor, strength: Tensor) -> Tensor:
    threshold = broadcast_per_sample(256 - (25.6 * strength).floor(), images)
    return torch.where(images >= threshold, 255 - images, images)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Resample `images`. `matrices` map each output pixel's (x, y, 1) to input coordinates."""
    height, width = images.shape[2:]
    centers = [torch.arange(length).to(images) + 0.5 for length in (width, height)]
    columns, rows = torch.meshgrid(*centers, indexing="xy")
    coordinates = torch.stack([columns, rows, torch.ones_like(rows)], 2) @ matrices.mT[:, None]
    grid = 2 * coordinates / images.new_tensor([width, height]) - 1
    return F.grid_sample(images, grid, align_corners=False).round()


def _apply_random_signs(amounts: Tensor) -> Tensor:
    return torch.where(torch.rand_like(amounts) < 0.5, amounts, -amounts)


def _make_identity_matrices(images: Tensor) -> Tensor:
    return torch.eye(2, 3).to(images).repeat(len(images), 1, 1)


def rotate(images: Tensor, strength: Tensor) -> Tensor:
    angles = _apply_random_signs((3 * strength).floor().deg2rad())
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(
        -1, 2, 2
    )
    center = images.new_tensor([[images.shape[3] / 2], [images.shape[2] / 2]])
    return warp(images, torch.cat([rotations, center - rotations @ center], 2))


def shear(images: Tensor, strength: Tensor, axis: int) -> Tensor:
    matrices = _make_identity_matrices(images)
    matrices[:, axis, 1 - axis] = _apply_random_signs(0.03 * strength)
    return warp(images, matrices)


def translate(images: Tensor, strength: Tensor, axis: int) -> Tensor:
    matrices = _make_identity_matrices(images)
    matrices[:, axis, 2] = _apply_random_signs((strength * images.shape[3 - axis] / 30).floor())
    return warp(images, matrices)


OPERATIONS: list[Callable[[Tensor, Tensor], Tensor]] = [
    *(autocontrast, equalize, posterize, solarize, rotate),
    *(partial(operation, axis=axis) for operation in (shear, translate) for axis in (0, 1)),
]
