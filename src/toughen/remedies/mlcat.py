"""Minimum-loss-constrained adversarial training (Yu et al., 2022), in its two forms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from toughen.methods import Method
from toughen.methods.objectives import AdversarialBatch
from toughen.remedies.awp import compute_weight_gradients, get_weight_matrices
from toughen.remedies.base import SmallLossRemedy, compute_unsmoothed_losses
from toughen.runtime.module_state import perturb_weights, preserve_buffers
from toughen.settings import NonNegative, PositiveInt, option


@dataclass(frozen=True, kw_only=True)
class _MLCAT(SmallLossRemedy):
    threshold: NonNegative = option(
        1.5, "t: a loss under this is small; the default suits CIFAR-10"
    )

    paper_defaults: ClassVar[dict[str, Any]] = {"start": 0.0}


@dataclass(frozen=True, kw_only=True)
class MLCATLS(_MLCAT):
    """Scales small losses up to the threshold. PGD is known to overestimate its robustness."""

    scale_gradient: bool = option(
        True, "false follows the released code, where small-loss samples give no gradient"
    )

    def reweight_losses(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> Tensor:
        with preserve_buffers(model), torch.no_grad():
            unsmoothed = compute_unsmoothed_losses(model, examples.x_adv, examples.y)
        factors = (self.compute_threshold(unsmoothed) / unsmoothed.clamp_min(1e-6)).clamp_min(1)
        losses = compute_losses()
        if not self.scale_gradient:
            losses = torch.where(factors > 1, losses.detach(), losses)
        return factors * losses


@dataclass(frozen=True, kw_only=True)
class MLCATWP(_MLCAT):
    """Computes each update at nearby weights that raise the small losses."""

    gamma: NonNegative = option(0.01, "norm of the perturbation, relative to all weights")
    steps: PositiveInt = option(10, "gradient steps for the weight perturbation")

    perturbs_weights: ClassVar[bool] = True

    def count_extra_passes(self, method: Method) -> int:
        return 3 * self.steps

    def compute_weight_perturbation(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> dict[Tensor, Tensor]:
        def compute_small_losses() -> Tensor:
            losses = compute_unsmoothed_losses(model, examples.x_adv, examples.y)
            return losses * (losses < self.compute_threshold(losses))

        weights = get_weight_matrices(model)
        radius = self.gamma * get_total_norm(weights)
        gradient_sums = [torch.zeros_like(weight) for weight in weights]
        perturbations: dict[Tensor, Tensor] = {}
        for _ in range(self.steps):
            with perturb_weights(perturbations):
                torch._foreach_add_(
                    gradient_sums, compute_weight_gradients(model, compute_small_losses)
                )
            scale = radius / (get_total_norm(gradient_sums) + 1e-20)
            perturbations = {
                weight: gradient * scale
                for weight, gradient in zip(weights, gradient_sums, strict=True)
            }
        return perturbations
