"""Replaces a model's layers by faster equivalents."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.runtime.cpu.batch_last_conv import (
    BatchLastConv2d,
    BatchLastSequential,
    is_batch_last_faster,
    is_conv_chain,
)
from toughen.runtime.cpu.conv import SmallInputConv2d, is_onednn_conv
from toughen.runtime.cpu.phase_conv import PhaseGradientConv2d, is_narrow_strided_conv
from toughen.runtime.cpu.winograd_conv import WinogradConv2d, supports_winograd
from toughen.runtime.gpu.aligned_conv import AlignedConv2d, needs_alignment
from toughen.runtime.gpu.fused_batch_norm import FusedBatchNormSequential, has_fusable_layers
from toughen.runtime.layers import find_last_layer
from toughen.runtime.network import ExecutionOptions

# A predicate, and the subclass that the layers which satisfy it become.
_Replacement = tuple[Callable[[nn.Module], bool], type[nn.Module]]


class Float32Linear(nn.Linear):
    """A head that ignores autocast: bfloat16 would round a logit of 8 to the nearest 1/16."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight, self.bias)


def optimize_model(model: nn.Module, options: ExecutionOptions) -> nn.Module:
    """Change the memory format and the layer classes of `model` in place, to suit `options`.

    Each layer keeps its identity, parameters, hooks and `state_dict` keys.

    Args:
        model: A private copy, never the user's own module.
        options: The precision and memory format in which `OptimizedModel` will run it.

    Returns:
        `model`.
    """
    if options.channels_last:
        for weight in model.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
    for matches, subclass in _list_replacements(model, options):
        for layer in filter(matches, model.modules()):
            layer.__class__ = subclass
    return model


def _list_replacements(model: nn.Module, options: ExecutionOptions) -> list[_Replacement]:
    replacements: list[_Replacement] = []
    if options.channels_last:
        replacements.append((needs_alignment, AlignedConv2d))
        if not options.compile:
            replacements.append((has_fusable_layers, FusedBatchNormSequential))
        if not any(weight.requires_grad for weight in model.parameters()):
            replacements.append((is_narrow_strided_conv, PhaseGradientConv2d))
        if is_batch_last_faster():
            replacements.append((is_onednn_conv, BatchLastConv2d))
            replacements.append((is_conv_chain, BatchLastSequential))
        else:
            if options.precision == "float32" and not options.compile:
                replacements.append((supports_winograd, WinogradConv2d))
            replacements.append((is_onednn_conv, SmallInputConv2d))
    last_linear = find_last_layer(model, lambda layer: type(layer) is nn.Linear)
    if last_linear is not None and options.precision != "float32":
        _, head = last_linear
        replacements.append((lambda layer: layer is head, Float32Linear))
    return replacements
