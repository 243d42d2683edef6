"""FGSM with a random start (Wong et al., 2020)."""

from dataclasses import dataclass

from torch import Tensor, nn

from toughen.methods.base import StatelessMethod
from toughen.settings import Positive, option


@dataclass(frozen=True, kw_only=True)
class FGSMRS(StatelessMethod):
    """One projected step from a random start."""

    step: Positive = option(1.25, "step size, as a multiple of eps")

    def perturb(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        x_start = self.threat.sample_point(x)
        x_adv = x_start + self.step * self.threat.eps * self.ascent(model, x_start, y)
        return self.threat.project(x_adv, x)
