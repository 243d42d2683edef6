"""Muon (Jordan et al., 2024) for convolution weights: momentum, orthogonalized before the step.

`torch.optim.Muon` takes only matrices and always works in bfloat16, which many CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 3


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values toward 1 by Newton-Schulz iteration, keeping the vectors."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    x = (matrix / matrix.norm().clamp_min(1e-12)).to(dtype)
    if dtype == torch.float32:
        return _iterate_on_gram_matrix(x)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram_matrix(x: Tensor) -> Tensor:
    """Run the same iteration in fewer FLOPs for a wide `x`. This needs float32's precision."""
    gram = x @ x.T
    product = factor = _compute_iteration_factor(gram)
    for _ in range(NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _compute_iteration_factor(gram)
        product = factor @ product
    return product @ x


def _compute_iteration_factor(gram: Tensor) -> Tensor:
    """Return the matrix by which one iteration multiplies `x`, where `gram` is `x @ x.T`."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    return factor


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum_buffer = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
                # With the channels last, flattening a channels-last weight copies nothing.
                nesterov_gradient = weight.grad.add(
                    momentum_buffer, alpha=group["momentum"]
                ).movedim(1, -1)
                update = orthogonalize(nesterov_gradient.flatten(1), self.dtype).reshape(
                    nesterov_gradient.shape
                )
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcmul_(update.movedim(-1, 1), torch.as_tensor(group["lr"]), value=-1)
