"""Convolutions on small feature maps, computed with the batch as the last axis.

oneDNN vectorizes along one row of a feature map, and a row of 4 or 8 pixels cannot saturate the
arithmetic units. A 3D convolution over (height, width, batch) computes the same sums along rows
as long as the batch and skips the padding: up to twice as fast on 4 x 4 feature maps.

A batch-last tensor has the shape (height, channels, width, batch), in channels-last format.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.runtime.cpu.conv import SmallInputConv2d, has_standard_geometry
from toughen.runtime.hardware import has_fast_bfloat16

_MAX_OUTPUT_PIXELS = 64
_MIN_IN_CHANNELS = 64  # with fewer, the transposition costs more than it saves
_MAX_CHAIN_INPUT_PIXELS = 256
_MIN_CHAIN_LENGTH = 3
_CHANNELWISE_TYPES = (nn.BatchNorm2d, nn.Identity, nn.SiLU, nn.ReLU, nn.GELU)


def is_batch_last_faster() -> bool:
    """Return whether this CPU has AVX-512 bfloat16. With AVX2 alone, batch-last is 50% slower."""
    return has_fast_bfloat16(torch.device("cpu"))


class BatchLastConv2d(SmallInputConv2d):
    """Transposes small feature maps to batch-last, convolves them, and transposes them back."""

    def forward(self, x: Tensor) -> Tensor:
        is_supported = has_standard_geometry(self) and not self.exceeds_input(*x.shape[-2:])
        if is_supported and self._benefits_from_batch_last(x):
            return _from_batch_last(self.convolve_batch_last(_to_batch_last(x)))
        return super().forward(x)

    def convolve_batch_last(self, x: Tensor) -> Tensor:
        """Convolve the batch-last tensor `x`, and return a batch-last tensor."""
        # Add the axis in memory order; otherwise its stride would hide the memory format.
        volume = x.permute(0, 2, 3, 1)[None].permute(0, 4, 1, 2, 3)
        volume = F.conv3d(
            volume,
            self.weight[..., None],
            self.bias,
            stride=(*self.stride, 1),
            padding=(*self.padding, 0),
        )
        return volume.permute(0, 2, 3, 4, 1).squeeze(0).permute(0, 3, 1, 2)

    def _benefits_from_batch_last(self, x: Tensor) -> bool:
        max_input_pixels = _MAX_OUTPUT_PIXELS * self.stride[0] * self.stride[1]
        is_small = x.ndim == 4 and x.shape[2] * x.shape[3] <= max_input_pixels
        return is_small and self.weight.shape[1] >= _MIN_IN_CHANNELS and self.weight.shape[2] > 1


class BatchLastSequential(nn.Sequential):
    """Keeps tensors batch-last between convolutions, since channelwise layers accept either."""

    def forward(self, x: Any) -> Any:
        is_batch_last = False
        layer: Any
        for layer in self:
            is_conv = _accepts_batch_last(layer)
            if layer._forward_hooks or layer._forward_pre_hooks:
                use_batch_last = False  # a hook expects the standard axis order
            elif is_conv and x.ndim == 4:
                height, width = (x.shape[0], x.shape[2]) if is_batch_last else x.shape[2:]
                is_small = height * width <= _MAX_CHAIN_INPUT_PIXELS
                use_batch_last = is_small and not layer.exceeds_input(height, width)
            else:
                use_batch_last = is_batch_last and type(layer) in _CHANNELWISE_TYPES
            if use_batch_last != is_batch_last:
                x = _to_batch_last(x) if use_batch_last else _from_batch_last(x)
                is_batch_last = use_batch_last
            x = layer.convolve_batch_last(x) if is_conv and is_batch_last else layer(x)
        return _from_batch_last(x) if is_batch_last else x


def is_conv_chain(module: nn.Module) -> bool:
    """Return whether `module` is a `Sequential` that benefits from `BatchLastSequential`.

    It needs enough consecutive `BatchLastConv2d` layers to amortize the transpositions.
    """
    if type(module) is not nn.Sequential:
        return False
    layers = (layer for layer in module if type(layer) not in _CHANNELWISE_TYPES)
    return any(
        is_conv and len(list(group)) >= _MIN_CHAIN_LENGTH
        for is_conv, group in groupby(layers, _accepts_batch_last)
    )


def _accepts_batch_last(layer: nn.Module) -> bool:
    return type(layer) is BatchLastConv2d and has_standard_geometry(layer)


def _to_batch_last(x: Tensor) -> Tensor:
    return _TransposeBatch.apply(x, True)


def _from_batch_last(x: Tensor) -> Tensor:
    return _TransposeBatch.apply(x, False)


class _TransposeBatch(torch.autograd.Function):
    """Copies the gradient too, where autograd would pass on a slow, strided view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to_batch_last: bool) -> Tensor:
        ctx.to_batch_last = to_batch_last
        return _transpose_batch(x, to_batch_last)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _transpose_batch(gradient, not ctx.to_batch_last), None


def _transpose_batch(x: Tensor, to_batch_last: bool) -> Tensor:
    order = (2, 1, 3, 0) if to_batch_last else (3, 1, 0, 2)
    return x.permute(order).clone(memory_format=torch.channels_last)
