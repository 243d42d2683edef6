"""A model's cost per sample. It is counted, not timed, so decisions based on it are repeatable."""

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


@dataclass(frozen=True)
class ModelCost:
    """The cost of a forward pass on one sample.

    Attributes:
        flops: The operations in convolutions, matrix products, attention and recurrent layers.
        activations: The number of values in the input and in the outputs of all layers.
    """

    flops: int
    activations: int


def measure_model_cost(model: nn.Module, x: Tensor) -> ModelCost:
    """Run `model` once on the batch `x`, and return its cost per sample."""
    activation_count, thread_id = x.numel(), threading.get_ident()

    def count_activations(_layer: nn.Module, _inputs: object, output: object) -> None:
        nonlocal activation_count
        if isinstance(output, Tensor) and threading.get_ident() == thread_id:
            activation_count += output.numel()

    with ExitStack() as stack:
        for layer in model.modules():
            # TorchScript modules accept no hooks.
            if not (list(layer.children()) or isinstance(layer, torch.jit.ScriptModule)):
                stack.enter_context(layer.register_forward_hook(count_activations))
        # In inference mode, the counter would receive composite operators, which have no formula.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # Under any function mode, attention layers avoid fused kernels that have no FLOP formula.
        stack.enter_context(BaseTorchFunctionMode())
        if "torch._dynamo" in sys.modules:  # a compiled model would also compile the counter
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        has_graph = any(isinstance(layer, GraphModule) for layer in model.modules())
        counter = stack.enter_context(_OperatorCounter())
        model(x.clone())
    if has_graph:  # it has operators in place of layers
        activation_count += counter.output_count
    return ModelCost(flops=counter.flops // len(x), activations=activation_count // len(x))


def _count_onednn_rnn(x: Tensor, *arguments: Any, **_: Any) -> int:
    return _count_cudnn_rnn(x, arguments[:2])


def _count_cudnn_rnn(x: Tensor, weights: Sequence[Tensor], *_: Any, **__: Any) -> int:
    """Each weight matrix multiplies one vector per sample and time step."""
    return 2 * x.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)


_FORMULAS = flop_registry | {
    torch.ops.aten.mkldnn_rnn_layer: _count_onednn_rnn,
    torch.ops.aten._cudnn_rnn: _count_cudnn_rnn,
}


class _OperatorCounter(TorchDispatchMode):
    """Applies the formulas of `FlopCounterMode`, whose own mode takes a second to import Dynamo.

    Operators inside control flow such as `torch.cond` are not counted.
    """

    supports_higher_order_operators = True
    flops = output_count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if formula := _FORMULAS.get(getattr(func, "overloadpacket", func)):
            self.flops += formula(*args, **kwargs, out_val=output)
        if isinstance(output, Tensor) and not getattr(func, "is_view", False):
            self.output_count += output.numel()
        return output
