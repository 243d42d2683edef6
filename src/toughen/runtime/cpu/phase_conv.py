"""A faster input gradient, on a CPU, for frozen convolutions of stride 2 with few input channels.

Pixels in even and odd rows and columns are multiplied by different taps of the kernel. Computing
these four phases as the channels of one stride-1 convolution fills the vector registers.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.runtime.cpu.conv import has_standard_geometry, is_onednn_conv

_VECTOR_CHANNELS = 16  # fewer input channels do not fill a vector register


def is_narrow_strided_conv(layer: nn.Module) -> bool:
    """Return whether `layer` is a CPU convolution with stride 2 and few input channels."""
    if not isinstance(layer, nn.Conv2d) or not is_onednn_conv(layer):
        return False
    is_narrow = layer.in_channels < _VECTOR_CHANNELS
    return is_narrow and layer.stride == (2, 2) and has_standard_geometry(layer)


class PhaseGradientConv2d(nn.Conv2d):
    """Computes the gradient of its input only, so its parameters must be frozen."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            return super().forward(x)
        return _PhaseConvFunction.apply(x, self.weight, self.bias, self.padding)


class _PhaseConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.padding, ctx.input_size = padding, x.shape[2:]
        return F.conv2d(x, weight, bias, stride=2, padding=padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [weight] = ctx.saved_tensors
        phase_weight = _split_into_phases(weight.to(gradient.dtype), ctx.padding)
        full_padding = [taps - 1 for taps in phase_weight.shape[2:]]
        phases = F.conv2d(gradient, phase_weight, padding=full_padding).permute(0, 2, 3, 1)
        batch_size, height, width, _ = phases.shape
        rows = phases.reshape(batch_size, height, width, 2, -1).transpose(2, 3)
        pixels = rows.reshape(batch_size, 2 * height, 2 * width, weight.shape[1])
        sizes = zip(ctx.padding, ctx.input_size, strict=True)
        crop = [slice(padding, padding + size) for padding, size in sizes]
        return pixels[:, *crop].permute(0, 3, 1, 2), None, None, None


def _split_into_phases(weight: Tensor, padding: tuple[int, int]) -> Tensor:
    out_channels, in_channels, height, width = weight.shape
    # Without padding, an extra tap of zeros covers a last row that the kernel never reaches.
    taps = [
        size // 2 + 1 if axis_padding == 0 else math.ceil(size / 2)
        for size, axis_padding in zip((height, width), padding, strict=True)
    ]
    weight = F.pad(weight, [0, 2 * taps[1] - width, 0, 2 * taps[0] - height])
    phases = weight.reshape(out_channels, in_channels, taps[0], 2, taps[1], 2).flip(2, 4)
    phases = phases.permute(3, 5, 1, 0, 2, 4).reshape(-1, out_channels, *taps)
    return phases.contiguous(memory_format=torch.channels_last)
