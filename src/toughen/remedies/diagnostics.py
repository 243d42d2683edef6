"""The interventions by which Yu et al. (arXiv 2310.00607) trace robust overfitting to its cause.

Both are reconstructed from the paper's prose. Its third, which removes only the perturbations of
small-loss samples, is `rofg-as` with a budget of 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from toughen.errors import InputError
from toughen.methods import Method, StatelessMethod
from toughen.methods.objectives import AdversarialBatch
from toughen.remedies.base import Remedy, SmallLossRemedy, measure_losses
from toughen.settings import NonNegative, UnitFloat, option


@dataclass(frozen=True, kw_only=True)
class DropSmallLoss(SmallLossRemedy):
    """Takes the mean loss over the other samples alone. BatchNorm still sees the whole batch."""

    def reweight_losses(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> Tensor:
        losses = measure_losses(model, examples.x_adv, examples.y)
        is_kept = losses >= self.compute_threshold(losses)
        return compute_losses() * is_kept * len(is_kept) / is_kept.sum().clamp_min(1)


@dataclass(frozen=True, kw_only=True)
class Reverse(Remedy):
    """Subtracts each input's perturbation from it and attacks again. It reduces robustness."""

    budget: NonNegative = option(
        1.0, "size of the subtracted vector, as a multiple of the perturbation"
    )
    end: UnitFloat = option(1.0, "fraction of the run at which it stops")
    rising: bool = option(False, "increase the size linearly from 0 at start to budget at end")

    def check_compatibility(self, method: StatelessMethod, shape: object) -> None:
        if self.end <= self.start:
            raise InputError(f"reverse would never act: end={self.end:g} <= start={self.start:g}")

    def resolve_at_progress(self, progress: float) -> Self | None:
        if not self.start <= progress < self.end:
            return None
        scale = (progress - self.start) / (self.end - self.start) if self.rising else 1
        return replace(self, budget=scale * self.budget)

    def count_extra_passes(self, method: Method) -> int:
        return 2 * method.attack_steps

    def transform_batch(
        self, method: StatelessMethod, model: nn.Module, examples: AdversarialBatch
    ) -> AdversarialBatch:
        x = method.threat.clamp(
            examples.x - self.budget * (examples.x_adv - examples.x), examples.x
        )
        return replace(examples, x=x, x_adv=method.perturb(model, x, examples.y))
