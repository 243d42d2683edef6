"""Noise-FGSM (de Jorge et al., 2022)."""

from dataclasses import dataclass

from torch import Tensor, nn

from toughen.methods.base import StatelessMethod
from toughen.settings import NonNegative, Positive, option


@dataclass(frozen=True, kw_only=True)
class NFGSM(StatelessMethod):
    """One step from a very noisy input, with no projection."""

    noise: NonNegative = option(2.0, "radius of the noise, as a multiple of eps")
    step: Positive = option(1.0, "step size, as a multiple of eps")

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        threat = self.threat
        x_noisy = threat.clamp(x + self.noise * threat.eps * threat.noise(x), x)
        return threat.clamp(x_noisy + self.step * threat.eps * self.ascent(model, x_noisy, y), x)
