"""ROFG by attack strength (Yu et al., arXiv 2310.00607), reconstructed from the paper's prose."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from toughen.errors import InputError
from toughen.methods import PGD, Method, StatelessMethod
from toughen.methods.objectives import AdversarialBatch
from toughen.remedies.base import SmallLossRemedy, measure_losses
from toughen.settings import NonNegative, PositiveInt, option


@dataclass(frozen=True, kw_only=True)
class ROFGAS(SmallLossRemedy):
    """Attacks the small-loss samples again, with a larger budget."""

    budget: NonNegative = option(2.5, "eps_a, as a multiple of eps; 0 trains on their clean inputs")
    attack: Literal["continue", "redo", "redo-same-step"] = option(
        "continue",
        "continue the first attack, or redo it with larger steps or with more steps of one size",
    )
    steps: PositiveInt = option(3, "for continue: PGD steps, each a third of eps_a")

    paper_defaults: ClassVar[dict[str, Any]] = {"attack": "redo", "budget": 1.75}

    def check_compatibility(self, method: StatelessMethod, shape: torch.Size) -> None:
        method.with_eps(self.budget * method.threat.eps)
        if self.attack == "redo-same-step" and not isinstance(method, PGD):
            raise InputError("redo-same-step needs a multi-step method; use redo or continue")

    def count_extra_passes(self, method: Method) -> int:
        return 1 + (self.steps if self.attack == "continue" else method.attack_steps)

    def transform_batch(
        self, method: StatelessMethod, model: nn.Module, examples: AdversarialBatch
    ) -> AdversarialBatch:
        losses = measure_losses(model, examples.x_adv, examples.y)
        indices = (losses < self.compute_threshold(losses)).nonzero()[:, 0]
        if not len(indices):
            return examples
        subset = AdversarialBatch(examples.x[indices], examples.x_adv[indices], examples.y[indices])
        x_adv = self._attack(method, model, subset) if self.budget else subset.x
        return replace(examples, x_adv=examples.x_adv.index_copy(0, indices, x_adv))

    def _attack(
        self, method: StatelessMethod, model: nn.Module, subset: AdversarialBatch
    ) -> Tensor:
        scaled_method = replace(
            method.with_eps(self.budget * method.threat.eps), attack_mode="eval"
        )
        if self.attack == "continue":
            attack = PGD(scaled_method.threat, attack_mode="eval", steps=self.steps, step=1 / 3)
            return attack.continue_attack(model, subset.x_adv, subset.x, subset.y)
        if self.attack == "redo-same-step" and isinstance(scaled_method, PGD):
            steps = max(1, round(scaled_method.steps * self.budget))
            scaled_method = replace(
                scaled_method, steps=steps, step=scaled_method.step / self.budget
            )
        return scaled_method.perturb(model, subset.x, subset.y)
