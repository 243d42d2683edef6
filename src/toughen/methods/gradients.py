"""Input gradients for the training attacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.methods.objectives import compute_logits
from toughen.runtime.module_state import eval_mode, no_weight_grad

AttackMode = Literal["train", "eval"]
LossFunction = Callable[[Tensor], Tensor]  # maps logits to the loss of each sample


class StartLogitsRecorder(nn.Module):
    """Wraps a model, and keeps the logits from which an attack takes its first gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.start_logits: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


def make_cross_entropy(targets: Tensor) -> LossFunction:
    """Return the attack loss for `targets`: cross-entropy without label smoothing."""
    return lambda logits: F.cross_entropy(logits, targets, reduction="none")


def apply_attack_mode(model: nn.Module, mode: AttackMode) -> AbstractContextManager[None]:
    """Return a context in which `model` is in eval mode if `mode` is "eval"."""
    return eval_mode(model) if mode == "eval" else nullcontext()


def compute_input_gradient(
    model: nn.Module, x: Tensor, loss_function: LossFunction, mode: AttackMode
) -> Tensor:
    """Return the gradient of each sample's loss with respect to `x`."""
    if isinstance(model, StartLogitsRecorder) and model.start_logits is None:
        model.start_logits, gradient = compute_logits_and_gradient(model, x, loss_function, mode)
        return gradient
    x = x.detach().requires_grad_()
    with apply_attack_mode(model, mode), no_weight_grad(model), torch.enable_grad():
        # A sum, since a mean would push small gradients under float16's range.
        return torch.autograd.grad(loss_function(compute_logits(model, x)).sum(), x)[0]


def compute_logits_and_gradient(
    model: nn.Module, x: Tensor, loss_function: LossFunction, mode: AttackMode
) -> tuple[Tensor, Tensor]:
    """Return the logits, whose autograd graph is retained, and the input gradient."""
    x = x.detach().requires_grad_()
    with apply_attack_mode(model, mode), torch.enable_grad():
        logits = compute_logits(model, x)
        return logits, torch.autograd.grad(loss_function(logits).sum(), x, retain_graph=True)[0]
