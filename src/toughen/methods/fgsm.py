"""FGSM training (Goodfellow et al., 2015)."""

from dataclasses import dataclass

from torch import Tensor, nn

from toughen.methods.base import StatelessMethod


@dataclass(frozen=True, kw_only=True)
class FGSM(StatelessMethod):
    """One full step from the clean input. Prone to catastrophic overfitting."""

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return self.threat.clamp(x + self.threat.eps * self.ascent(model, x, y), x)
