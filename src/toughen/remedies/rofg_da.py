"""ROFG by data augmentation (Yu et al., arXiv 2310.00607), reconstructed from the paper's prose."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from toughen.data.augmentations import AUGMENTATIONS, IMAGES_ONLY
from toughen.errors import InputError, make_unknown_name_error
from toughen.methods import PGD, Method, StatelessMethod
from toughen.methods.objectives import AdversarialBatch
from toughen.remedies.base import SmallLossRemedy, measure_losses
from toughen.settings import PositiveInt, UnitFloat, option


@dataclass(frozen=True, kw_only=True)
class ROFGDA(SmallLossRemedy):
    """Replaces small-loss samples by augmented versions with a larger loss, until few remain."""

    share: UnitFloat = option(0.2, "p: stop once at most this fraction of the batch is small-loss")
    rounds: PositiveInt = option(4, "maximum number of attempts on one batch")
    augmentation: str = option("augmix", "augmix, cutout, noise, or one that you have registered")
    attack: Literal["continue", "redo"] = option(
        "continue", "continue from the first perturbation for 3 steps, or redo the method's attack"
    )

    paper_defaults: ClassVar[dict[str, Any]] = {"attack": "redo", "rounds": 10}

    def check_compatibility(self, method: StatelessMethod, shape: torch.Size) -> None:
        if self.augmentation not in AUGMENTATIONS:
            raise make_unknown_name_error("augmentation", self.augmentation, AUGMENTATIONS)
        if not all(map(math.isfinite, method.threat.bounds)):
            raise InputError("rofg-da requires finite bounds; set threat.bounds, or use rofg-as")
        if self.augmentation in IMAGES_ONLY and len(shape) != 3:
            raise InputError(
                f"{self.augmentation} is for images; set remedy.rofg-da.augmentation=noise"
            )

    def count_extra_passes(self, method: Method) -> int:
        return 1 + self.rounds * (3 if self.attack == "continue" else method.attack_steps)

    def transform_batch(
        self, method: StatelessMethod, model: nn.Module, examples: AdversarialBatch
    ) -> AdversarialBatch:
        losses = measure_losses(model, examples.x_adv, examples.y)
        threshold, (low, high) = self.compute_threshold(losses), method.threat.bounds
        indices = (losses < threshold).nonzero()[:, 0]
        x, x_adv = examples.x.clone(), examples.x_adv.clone()
        for _ in range(self.rounds):
            if len(indices) <= self.share * len(x):
                break
            original, y = x[indices], examples.y[indices]
            augmented = AUGMENTATIONS[self.augmentation]((original - low) / (high - low))
            augmented = method.threat.clamp(low + (high - low) * augmented, original)
            attacked = self._attack(method, model, augmented, x_adv[indices] - original, y)
            is_accepted = measure_losses(model, attacked, y) >= threshold
            x[indices[is_accepted]], x_adv[indices[is_accepted]] = (
                augmented[is_accepted],
                attacked[is_accepted],
            )
            indices = indices[~is_accepted]
        return replace(examples, x=x, x_adv=x_adv)

    def _attack(
        self, method: StatelessMethod, model: nn.Module, x: Tensor, delta: Tensor, y: Tensor
    ) -> Tensor:
        if self.attack == "redo":
            return replace(method, attack_mode="eval").perturb(model, x, y)
        return PGD(method.threat, attack_mode="eval", steps=3, step=0.75).continue_attack(
            model, x + delta, x, y
        )
