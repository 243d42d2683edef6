"""Random crops and horizontal flips."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Crop:
    """A window in each padded image, possibly mirrored. The default is the identity.

    Attributes:
        padding: Pixels added on each side.
        pixel_indices: For each pixel of each window, its index in the flattened padded image.
    """

    padding: int = 0
    pixel_indices: Tensor | None = None

    @classmethod
    def sample(
        cls,
        images: Tensor,
        padding: int,
        flip: bool,
        strength: Tensor | None = None,
        min_shift: int = 1,
    ) -> "Crop":
        """Draw a window for each of `images`, mirrored with probability 0.5 if `flip`.

        `strength` scales the largest shift, which remains at least `min_shift` pixels.
        """
        if not padding and not flip:
            return cls()
        (batch_size, _, height, width), device = images.shape, images.device
        corners = torch.randint(2 * padding + 1, (2, batch_size, 1), device=device)
        if padding and strength is not None:
            shifts = (corners - padding) * strength.clamp(min=min(min_shift / padding, 1))
            corners = padding + shifts.round().long()
        top, left = corners
        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        if flip:
            is_mirrored = torch.rand(batch_size, 1, device=device) < 0.5
            columns = torch.where(is_mirrored, columns.flip(1), columns)
        return cls(padding, rows[:, :, None] * (width + 2 * padding) + columns[:, None, :])

    def pad(self, images: Tensor, fill: float = 0, reflect: bool = False) -> Tensor:
        """Return `images` padded with `fill`, or with their reflection."""
        if not self.padding:
            return images
        sides = [self.padding] * 4
        return F.pad(images, sides, "reflect") if reflect else F.pad(images, sides, value=fill)

    def extract(self, padded: Tensor) -> Tensor:
        """Return the window of each padded image."""
        if self.pixel_indices is None:
            return padded
        windows = padded.flatten(2).gather(2, _expand_channels(self.pixel_indices, padded))
        return windows.unflatten(2, self.pixel_indices.shape[1:])

    def insert(self, padded: Tensor, windows: Tensor) -> Tensor:
        """Return `padded` with `windows` written where `extract` reads them."""
        if self.pixel_indices is None:
            return windows
        index = _expand_channels(self.pixel_indices, padded)
        return padded.flatten(2).scatter(2, index, windows.flatten(2)).view_as(padded)


def _expand_channels(pixel_indices: Tensor, images: Tensor) -> Tensor:
    return pixel_indices.flatten(1)[:, None].expand(-1, images.shape[1], -1)
