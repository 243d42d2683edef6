"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from toughen.methods import Method
from toughen.methods.objectives import AdversarialBatch
from toughen.parallel.data_parallel import all_reduce_gradients
from toughen.remedies.base import Remedy
from toughen.runtime.module_state import preserve_buffers
from toughen.settings import NonNegative, option


def get_weight_matrices(model: nn.Module) -> list[Tensor]:
    """Return the trainable weights of convolutions and linear layers, without biases or scales."""
    return [weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1]


def compute_weight_gradients(
    model: nn.Module, compute_losses: Callable[[], Tensor]
) -> tuple[Tensor, ...]:
    """Return the gradients of `get_weight_matrices`, leaving BatchNorm's statistics unchanged."""
    with preserve_buffers(model):
        loss = compute_losses().sum()
        return all_reduce_gradients(
            torch.autograd.grad(loss, get_weight_matrices(model), materialize_grads=True)
        )


@dataclass(frozen=True, kw_only=True)
class AWP(Remedy):
    """Computes each update at the nearby weights that maximize the loss of the batch."""

    gamma: NonNegative = option(0.01, "norm of the perturbation, relative to each weight tensor")

    paper_defaults: ClassVar[dict[str, Any]] = {"start": 0.0}
    perturbs_weights: ClassVar[bool] = True
    supports_graph_capture: ClassVar[bool] = True

    def count_extra_passes(self, method: Method) -> int:
        return 3

    def compute_weight_perturbation(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> dict[Tensor, Tensor]:
        pairs = zip(
            get_weight_matrices(model), compute_weight_gradients(model, compute_losses), strict=True
        )
        return {
            weight: gradient * (self.gamma * weight.detach().norm() / (gradient.norm() + 1e-20))
            for weight, gradient in pairs
        }
