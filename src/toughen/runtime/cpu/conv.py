"""Identifies convolutions that oneDNN runs, and works around its wrong bfloat16 gradients."""

import torch
from torch import Tensor, nn


def is_onednn_conv(layer: nn.Module) -> bool:
    """Return whether `layer` is an `nn.Conv2d`, not a subclass, on a CPU that has oneDNN."""
    is_conv = type(layer) is nn.Conv2d
    return is_conv and layer.weight.device.type == "cpu" and torch.backends.mkldnn.is_available()


def has_standard_geometry(layer: nn.Conv2d) -> bool:
    """Return whether `layer` has no groups, no dilation, and explicit zero padding."""
    return (
        layer.groups == 1
        and layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


class SmallInputConv2d(nn.Conv2d):
    """Disables autocast for a strided convolution whose input is smaller than its kernel.

    oneDNN's bfloat16 weight gradient is wrong for some such inputs.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.exceeds_input(*x.shape[-2:]) and max(self.stride) > 1:
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.to(self.weight.dtype)).to(x.dtype)
        return super().forward(x)

    def exceeds_input(self, height: int, width: int) -> bool:
        """Return whether the kernel is taller or wider than an input of this size."""
        return height < self.kernel_size[0] or width < self.kernel_size[1]
