"""The base classes of remedies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.methods import Method, StatelessMethod
from toughen.methods.objectives import AdversarialBatch, compute_logits
from toughen.runtime.module_state import eval_mode
from toughen.settings import NonNegative, Settings, UnitFloat, option

DEFAULT_SMALL_LOSS_THRESHOLD = 1.7


def compute_unsmoothed_losses(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the loss that thresholds apply to: cross-entropy without label smoothing."""
    return F.cross_entropy(compute_logits(model, x), y, reduction="none")


def measure_losses(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the unsmoothed losses in eval mode, since a partial batch would bias BatchNorm."""
    with eval_mode(model), torch.no_grad():
        return compute_unsmoothed_losses(model, x, y)


@dataclass(frozen=True, kw_only=True)
class Remedy(Settings):
    """Modifies the batch, the weights or the losses of an update. Each hook defaults to a no-op."""

    start: UnitFloat = option(0.5, "fraction of the run after which it is active")

    paper_defaults: ClassVar[dict[str, Any]] = {}  # where its paper differs from the defaults
    perturbs_weights: ClassVar[bool] = False
    # True if it needs no host synchronization, and runs the same operations in every step.
    supports_graph_capture: ClassVar[bool] = False

    def check_compatibility(self, method: StatelessMethod, shape: torch.Size) -> None:
        """Raise `InputError` if it cannot be used with `method` or samples of this `shape`."""

    def resolve_at_progress(self, progress: float) -> Self | None:
        """Return the remedy as it applies at this fraction of the run, or None if inactive."""
        return self if progress >= self.start else None

    def count_extra_passes(self, method: Method) -> int:
        """Return its approximate cost in forward passes per sample."""
        return 1

    def transform_batch(
        self, method: StatelessMethod, model: nn.Module, examples: AdversarialBatch
    ) -> AdversarialBatch:
        """Return the examples to train on, in place of those that `method` generated."""
        return examples

    def compute_weight_perturbation(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> dict[Tensor, Tensor]:
        """Return the tensor to add to each weight for the duration of the update."""
        return {}

    def reweight_losses(
        self, model: nn.Module, examples: AdversarialBatch, compute_losses: Callable[[], Tensor]
    ) -> Tensor:
        """Return the loss of each sample for the update. `compute_losses` gives the original."""
        return compute_losses()


@dataclass(frozen=True, kw_only=True)
class SmallLossRemedy(Remedy):
    """Applies to the samples whose adversarial loss is under a threshold."""

    threshold: NonNegative = option(
        DEFAULT_SMALL_LOSS_THRESHOLD, "t: a loss under this is small; the default suits CIFAR-10"
    )
    quantile: UnitFloat | None = option(
        None, "in place of t: this fraction of each batch is small-loss"
    )

    def compute_threshold(self, losses: Tensor) -> Tensor | float:
        """Return the value under which one of a batch's `losses` is small."""
        return self.threshold if self.quantile is None else losses.detach().quantile(self.quantile)
