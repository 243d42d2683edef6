"""3 x 3 convolutions on small feature maps, as three matrix products (Lavin and Gray, 2016).

In float32, oneDNN's convolutions are limited by arithmetic. Winograd's algorithm computes a tile of
4 x 4 outputs with 36 multiplications per pair of channels instead of 144. Its transforms are dense
matrices over all pixels here, so their cost is acceptable only on small feature maps.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.runtime.cpu.conv import SmallInputConv2d, has_standard_geometry, is_onednn_conv

_KERNEL_SIZE = 3
_MAX_TILE_SIZE = 4
# With the point at infinity. Pairs of reciprocals keep the error near 1e-5 of the outputs' scale.
_INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_MAX_INPUT_SIZES = {1: 8, 2: 4}  # by stride
_MIN_CHANNELS = 64
_MIN_BATCH_SIZE = 32  # a smaller batch does not amortize the transform of the weights


def supports_winograd(layer: nn.Module) -> bool:
    """Return whether `layer` is a 3 x 3 CPU convolution that `WinogradConv2d` can accelerate."""
    if not isinstance(layer, nn.Conv2d) or not is_onednn_conv(layer):
        return False
    return (
        has_standard_geometry(layer)
        and (layer.kernel_size, layer.padding) == ((_KERNEL_SIZE, _KERNEL_SIZE), (1, 1))
        and layer.stride in ((1, 1), (2, 2))
        and layer.weight.dtype == torch.float32
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
    )


class WinogradConv2d(SmallInputConv2d):
    """Uses Winograd's algorithm on large batches of small feature maps, and oneDNN otherwise."""

    def forward(self, x: Tensor) -> Tensor:
        # A model may enable autocast itself, and the transforms amplify its rounding errors.
        if not self._benefits_from_winograd(x) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        stride = self.stride[0]
        batch_size, in_channels, height, width = x.shape
        input_transform, weight_transform, output_transform = _build_transforms(
            height, width, stride
        )
        weights = weight_transform @ self.weight.permute(2, 3, 0, 1).reshape(_KERNEL_SIZE**2, -1)
        weights = weights.view(len(weights), -1, in_channels)
        # One product per sample keeps the output and the input's gradient channels-last.
        pixels = x.permute(0, 2, 3, 1).reshape(batch_size, -1, in_channels)
        tiles = torch.bmm(input_transform.expand(batch_size, -1, -1), pixels)
        tiles = tiles.view(-1, len(weights), in_channels).transpose(0, 1)
        products = torch.bmm(tiles, weights.mT).transpose(0, 1)
        products = products.reshape(batch_size, -1, self.out_channels)
        pixels = torch.bmm(output_transform.expand(batch_size, -1, -1), products)
        output = pixels.unflatten(1, (math.ceil(height / stride), -1)).permute(0, 3, 1, 2)
        return output if self.bias is None else output + self.bias[:, None, None]

    def _benefits_from_winograd(self, x: Tensor) -> bool:
        if x.ndim != 4 or len(x) < _MIN_BATCH_SIZE:
            return False
        # The transforms' share of the work is proportional to pixels per channel.
        is_deep = x.shape[2] * x.shape[3] < min(self.in_channels, self.out_channels)
        return is_deep and max(x.shape[2:]) <= _MAX_INPUT_SIZES[self.stride[0]]


@cache
@torch.inference_mode(False)
def _build_transforms(height: int, width: int, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of the input, the weights and the output, over flattened pixels."""
    rows, columns = _build_axis_transforms(height, stride), _build_axis_transforms(width, stride)
    inputs, weights, outputs = (
        torch.einsum("pti,qsj->tspqij", row, column).flatten(4).flatten(0, 3).float()
        for row, column in zip(rows, columns, strict=True)
    )
    return inputs, weights, outputs.T.contiguous()


def _build_axis_transforms(size: int, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms along one axis, each of shape (points, tiles, pixels or taps)."""
    output_size = math.ceil(size / stride)
    tile_count = math.ceil(output_size / _MAX_TILE_SIZE)
    tile_size = math.ceil(output_size / tile_count)
    padded_size = tile_count * tile_size
    # One-hot rows select the pixels and taps. Rows of zeros are the padding.
    input_pixels = F.pad(_make_identity(size), (0, 0, 1, stride * padded_size + 1 - size))
    output_pixels = F.pad(_make_identity(output_size), (0, 0, 0, padded_size - output_size))
    output_tiles = output_pixels.unflatten(0, (tile_count, tile_size)).transpose(0, 1)
    inputs, weights, outputs = [], [], []
    # A strided convolution is the sum of one unstrided convolution per phase.
    for phase in range(stride):
        taps = _make_identity(_KERNEL_SIZE)[phase::stride]
        point_count = tile_size + len(taps) - 1
        tiles = input_pixels[phase::stride].unfold(0, point_count, tile_size)[:tile_count]
        interpolation = _make_vandermonde(point_count, point_count).inverse()
        inputs.append(torch.einsum("kp,tik->pti", interpolation, tiles))
        weights.append((_make_vandermonde(point_count, len(taps)) @ taps)[:, None])
        outputs.append(torch.tensordot(_make_vandermonde(point_count, tile_size), output_tiles, 1))
    return torch.cat(inputs), torch.cat(weights), torch.cat(outputs)


def _make_identity(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64, device="cpu")


def _make_vandermonde(point_count: int, coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at `point_count` points, the last infinite."""
    points = torch.tensor(
        _INTERPOLATION_POINTS[: point_count - 1], dtype=torch.float64, device="cpu"
    )
    finite_rows = torch.vander(points, coefficient_count, increasing=True)
    return torch.cat([finite_rows, _make_identity(coefficient_count)[-1:]])
