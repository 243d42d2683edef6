"""Deep copies of a model that share no state with the original."""

from copy import deepcopy
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.errors import InputError, summarize_error


def copy_model(model: nn.Module) -> nn.Module:
    """Deep-copy `model`. Its closures, such as lambdas and hooks, then refer to the copy.

    Raises:
        InputError: If an attribute of `model` cannot be copied.
    """
    memo: dict[int, Any] = {}
    try:
        with _TensorCopyMode():
            copy = deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the model cannot be copied ({summarize_error(error)}); "
            "delete the attribute that holds that object"
        ) from error
    # Under its own id, `memo` holds a list of the originals.
    for value in [value for key, value in memo.items() if key != id(memo)]:
        _rebind_items(vars(value) if isinstance(value, nn.Module) else value, memo)
    return copy


def cast_to_float32(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Move `model` to `device` in place, with real tensors in float32 and complex in complex64.

    `model.to(device, torch.float32)` would discard imaginary parts.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_complex():
            tensor.data = tensor.data.to(torch.complex64)
    return model.to(device).float()


class _TensorCopyMode(TorchFunctionMode):
    """Copies what `deepcopy` rejects: lazy buffers, and the non-leaf tensors that hooks store."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and isinstance(args[0], nn.UninitializedBuffer):
            options: dict[str, Any] = {"device": args[0].device, "dtype": args[0].dtype}
            return nn.UninitializedBuffer(**options)
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebind_items(container: object, memo: dict[int, Any]) -> None:
    if isinstance(container, dict | list):
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in list(items):
            if isinstance(item, FunctionType | MethodType):
                container[key] = _rebind(item, memo)


def _rebind(value: Any, memo: dict[int, Any]) -> Any:
    """Return `value` with its references to copied objects replaced by their copies in `memo`."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        function, instance = _rebind(value.__func__, memo), _rebind(value.__self__, memo)
        is_unchanged = function is value.__func__ and instance is value.__self__
        return value if is_unchanged else MethodType(function, instance)
    if isinstance(value, FunctionType):
        memo[id(value)] = value  # ends the recursion in a function that refers to itself
        memo[id(value)] = _rebind_function(value, memo)
        return memo[id(value)]
    return value


def _rebind_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    old_cells, old_defaults = function.__closure__ or (), function.__defaults__ or ()
    cells = tuple(_rebind_cell(cell, memo) for cell in old_cells)
    defaults = tuple(_rebind(default, memo) for default in old_defaults)
    pairs = zip((*cells, *defaults), (*old_cells, *old_defaults), strict=True)
    if all(new is old for new, old in pairs):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(rebound, function)
    return rebound


def _rebind_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # the variable is unassigned
        return cell
    rebound = _rebind(contents, memo)
    return cell if rebound is contents else CellType(rebound)
