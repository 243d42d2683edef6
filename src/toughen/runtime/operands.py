"""The tensors that a forward pass operates on, as a `TorchFunctionMode` sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.errors import InputError


def list_operands(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    """Return the tensors among a call's arguments, including those in lists and tuples."""
    operands = []
    for argument in (*args, *(kwargs or {}).values()):
        if isinstance(argument, Tensor):
            operands.append(argument)
        elif isinstance(argument, list | tuple):
            operands += list_operands(argument)
    return operands


class RegisteredWeightsCheck(TorchFunctionMode):
    """Raises `InputError` when an operator receives a weight that training `copy` would miss.

    That is any parameter or buffer of `original`, or a trainable parameter of another module.
    """

    def __init__(self, copy: nn.Module, original: nn.Module) -> None:
        super().__init__()
        self._registered = {id(tensor) for tensor in (*copy.parameters(), *copy.buffers())}
        tensors = (*original.named_parameters(), *original.named_buffers())
        self._original_names = {id(tensor): name for name, tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in list_operands(args, kwargs):
            if id(tensor) not in self._registered:
                self._check_operand(tensor)
        return func(*args, **(kwargs or {}))

    def _check_operand(self, tensor: Tensor) -> None:
        if name := self._original_names.get(id(tensor)):
            raise InputError(
                f"toughen trains a copy of the model, but the copy's forward still uses {name!r} "
                "of the original, through a global variable or a closure; access layers "
                "through self in a method"
            )
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            raise InputError(
                f"the model uses a parameter of shape {tuple(tensor.shape)} that is not in its "
                "parameters(), so it would be neither trained nor saved; register its layer as an "
                "attribute or in an nn.ModuleList, or call requires_grad_(False) on it"
            )
