"""The interface between an attack and the evaluation that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, Protocol

from torch import Tensor

from toughen.errors import InputError
from toughen.settings import Settings
from toughen.threat import L2, Linf, Norm, Threat
from toughen.threat.tensors import copy_rows

# Maps (logits, labels, targets) to the per-sample loss to maximize.
LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class AttackState(SimpleNamespace):
    """The state of an attack. Every attribute has one row for each (sample, target class) pair.

    Rows are removed once their sample has a verified adversarial example. An attack must
    therefore store all per-sample state as attributes, not in local variables that outlive a call
    of `ModelOracle.evaluate_candidates`.
    """

    x: Tensor
    y: Tensor
    target: Tensor  # the target class of targeted losses
    x_adv: Tensor  # set by the attack; the oracle sets the attributes below
    loss: Tensor
    margin: Tensor  # negative where `x_adv` is misclassified
    gradient: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def update_best(self) -> None:
        """Store `x_adv` as `x_best`, with `best_gradient` and `best_loss`, where it is better."""
        is_improved = self.loss > self.best_loss
        copy_rows(self.x_best, self.x_adv, is_improved)
        copy_rows(self.best_gradient, self.gradient, is_improved)
        self.best_loss: Tensor = self.best_loss.maximum(self.loss)

    def return_to_best(self, mask: Tensor) -> None:
        """Restore the point and the gradient that `update_best` stored, where `mask` is true."""
        copy_rows(self.x_adv, self.x_best, mask)
        copy_rows(self.gradient, self.best_gradient, mask)

    def remove_rows(self, mask: Tensor) -> None:
        """Remove the rows where `mask` is true.

        Rows from the end fill the gaps, so at most one row is copied for each that is removed.
        """
        remaining_count = len(self) - int(mask.sum())
        destinations = mask[:remaining_count].nonzero()[:, 0]
        sources = (~mask[remaining_count:]).nonzero()[:, 0] + remaining_count
        for name, values in vars(self).items():
            values[destinations] = values[sources]
            setattr(self, name, values[:remaining_count])


class ModelOracle(Protocol):
    """An attack's only access to the model."""

    threat: Threat

    def evaluate_candidates(
        self,
        state: AttackState,
        loss_function: LossFunction,
        *,
        compute_gradient: bool = True,
        is_projected: bool = True,
    ) -> bool:
        """Evaluate the model at `state.x_adv` and remove the verified adversarial samples.

        Args:
            state: Per-sample attack state. `loss`, `margin` and `gradient` are overwritten.
            loss_function: Maps (logits, labels, targets) to the per-sample loss to maximize.
            compute_gradient: Whether to compute the input gradient.
            is_projected: False if `state.x_adv` may lie outside the eps-ball.

        Returns:
            Whether any sample remains in `state`.
        """
        ...


@dataclass(frozen=True)
class Attack(Settings, ABC):
    """The hyperparameters of an attack. `run` receives the model, the inputs and the threat."""

    # A subclass must list any norm that is added later before it can run under that norm.
    supported_norms: ClassVar[tuple[type[Norm], ...]] = (Linf, L2)
    requires_gradients: ClassVar[bool] = True

    @property
    def targeted(self) -> bool:
        """Whether the attack runs once for each of the most likely wrong classes."""
        return False

    @property
    @abstractmethod
    def cost(self) -> int:
        """The approximate number of forward plus backward passes for a row that stays robust."""

    @abstractmethod
    def run(self, oracle: ModelOracle, state: AttackState) -> None:
        """Set `state.x_adv` and call `oracle.evaluate_candidates`, until that returns False.

        Only that call tests a candidate. The return value of `run` is ignored.
        """

    def check_norm(self, threat: Threat) -> None:
        """Raise `InputError` unless the norm of `threat` is in `supported_norms`."""
        if type(threat.geometry) not in self.supported_norms:
            names = ", ".join(norm.name for norm in self.supported_norms)
            raise InputError(
                f"{type(self).__name__} does not support norm {threat.norm}; it supports {names} "
                "(its supported_norms)"
            )


class GradientAscent(Attack):
    """An attack that takes `steps` gradient steps on the loss named `loss`."""

    steps: int
    loss: str

    @property
    def targeted(self) -> bool:
        return self.loss.startswith("targeted")

    @property
    def cost(self) -> int:
        return 2 * self.steps + 1
