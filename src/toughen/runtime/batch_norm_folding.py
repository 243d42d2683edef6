"""Folds BatchNorm layers into the convolutions that feed them.

The pairs are found by observing one forward pass. `torch.fx` would find them too, but it patches
`nn.Module` for every thread of the process while it traces.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from toughen.runtime.operands import list_operands

_CONV_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_CONV_FUNCTIONS = (F.conv1d, F.conv2d, F.conv3d)
# Through these, Python control flow can depend on the input's values.
_VALUE_READS = {"__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


def fold_batch_norm(model: nn.Module, x: Tensor) -> None:
    """In place, fold each BatchNorm layer that is the only consumer of a convolution's output.

    Args:
        model: A private copy in eval mode. It is left unchanged if it reads tensor values in
            Python, since other inputs may then take another path.
        x: An example batch.
    """
    convs: dict[int, Any] = {
        id(layer.weight): layer for layer in model.modules() if type(layer) in _CONV_TYPES
    }
    norms: dict[int, Any] = {
        id(layer.running_mean): layer for layer in model.modules() if _is_foldable_norm(layer)
    }
    if not norms:
        return
    x = x.clone()
    with torch.no_grad(), _DataflowRecorder() as recorder:
        model(x)
    if recorder.reads_values:
        return
    folded = set()
    for ids in recorder.pairs:
        weight_id, _, running_mean_id = ids
        is_exclusive = all(recorder.use_counts[key] == 1 for key in ids)
        if is_exclusive and weight_id in convs and running_mean_id in norms:
            conv, norm = convs[weight_id], norms[running_mean_id]
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv_w=conv.weight,
                conv_b=conv.bias,
                bn_rm=norm.running_mean,
                bn_rv=norm.running_var,
                bn_eps=norm.eps,
                bn_w=norm.weight,
                bn_b=norm.bias,
            )
            folded.add(norm)
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in folded:
            model.set_submodule(name, nn.Identity())


def _is_foldable_norm(layer: nn.Module) -> bool:
    if type(layer) not in _BATCH_NORM_TYPES or layer.training or layer.running_mean is None:
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


class _DataflowRecorder(TorchFunctionMode):
    """Records, by `id`, how often each tensor is used and which convolutions feed `batch_norm`."""

    def __init__(self) -> None:
        super().__init__()
        self.use_counts: Counter[int] = Counter()
        self.pairs: list[tuple[int, int, int]] = []  # conv weight, conv output, running mean
        self.reads_values = False
        self._weight_ids: dict[int, int] = {}  # keyed by the id of the convolution's output
        self._operands: list[Tensor] = []  # kept alive, so that no id is reused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.reads_values |= getattr(func, "__name__", None) in _VALUE_READS
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            operands = list_operands(args, kwargs)
            self._operands += operands
            self.use_counts.update(map(id, operands))
        if func in _CONV_FUNCTIONS and len(args) > 1:
            self._operands.append(result)
            self._weight_ids[id(result)] = id(args[1])
        elif func is F.batch_norm and id(args[0]) in self._weight_ids:
            self.pairs.append((self._weight_ids[id(args[0])], id(args[0]), id(args[1])))
        return result
