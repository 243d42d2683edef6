"""Objectives: the training loss of a batch whose adversarial inputs are already computed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.runtime.network import extract_logits
from toughen.settings.recipe import LossSettings


def compute_logits(model: nn.Module, x: Tensor) -> Tensor:
    """Return the logits of `x` in at least float32, whatever autocast mode is active."""
    output = extract_logits(model(x))
    return output.to(torch.promote_types(output.dtype, torch.float32))


def compute_kl_divergence(reference_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(reference_logits) || softmax(logits)) for each sample."""
    log_probabilities = (logits.log_softmax(1), reference_logits.log_softmax(1))
    return F.kl_div(*log_probabilities, reduction="none", log_target=True).sum(1)


def compute_js_divergence(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the Jensen-Shannon divergence of the two predictions for each sample."""
    mixture = torch.logaddexp(first_logits.log_softmax(1), second_logits.log_softmax(1))
    first_divergence = compute_kl_divergence(first_logits, mixture)
    return (first_divergence + compute_kl_divergence(second_logits, mixture)) / 2


def compute_squared_error(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the mean squared difference of the logits for each sample."""
    return (first_logits - second_logits).square().mean(1)


DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "js": compute_js_divergence,
    "kl": compute_kl_divergence,
    "mse": compute_squared_error,
}


@dataclass(frozen=True)
class AdversarialBatch:
    """The output of a perturbation and the input of an objective.

    Attributes:
        x: Clean inputs.
        x_adv: Adversarial inputs.
        y: Class indices.
        soft_targets: Class probabilities that replace `y` in the loss, from CutMix or a teacher.
        progress: Completed fraction of the run. It is a tensor inside a CUDA graph.
        start_logits: Logits of the attack's first forward pass, with their autograd graph.
        clean_gradient: Gradient of cross-entropy at `x`, if the attack computed it.
    """

    x: Tensor
    x_adv: Tensor
    y: Tensor
    soft_targets: Tensor | None = None
    progress: float | Tensor = 1.0
    start_logits: Tensor | None = None
    clean_gradient: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        """The targets of the training loss: class probabilities or class indices."""
        return self.y if self.soft_targets is None else self.soft_targets

    def apply_soft_targets(self, probabilities: Tensor) -> Tensor:
        """Return `probabilities` with the mass of class `y` distributed as in `soft_targets`."""
        if self.soft_targets is None:
            return probabilities
        index = self.y[:, None]
        true_probability = probabilities.gather(1, index)
        return probabilities.scatter(1, index, 0) + true_probability * self.soft_targets


class LazyLogits:
    """The logits that loss terms share. Each forward pass runs once, when it is first read."""

    def __init__(self, model: nn.Module, batch: AdversarialBatch) -> None:
        self.model, self.batch = model, batch

    @cached_property
    def clean_logits(self) -> Tensor:
        return compute_logits(self.model, self.batch.x)

    @cached_property
    def adversarial_logits(self) -> Tensor:
        return compute_logits(self.model, self.batch.x_adv)

    @property
    def start_logits(self) -> Tensor:
        """The attack's first forward pass if it was kept, and otherwise `clean_logits`."""
        start_logits = self.batch.start_logits
        return self.clean_logits if start_logits is None else start_logits


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Cross-entropy of the adversarial inputs.

    Subclasses override `combine_terms`, and `pass_count` if they read other logits.
    """

    label_smoothing: float = 0.0

    requires_double_backward: ClassVar[bool] = False

    @property
    def uses_start_logits(self) -> bool:
        """Whether the attack should keep the autograd graph of its first forward pass."""
        return False

    @property
    def pass_count(self) -> int:
        """A sample's cost in forward passes. Override it if `combine_terms` reads more logits.

        A forward pass with its backward pass costs 3. `start_logits` costs 2, because the attack
        has already run its forward pass.
        """
        return 5 if self.uses_start_logits else 3

    def compute_losses(self, model: nn.Module, batch: AdversarialBatch) -> Tensor:
        """Return the training loss of each sample."""
        return self.combine_terms(LazyLogits(model, batch), batch)

    def combine_terms(self, outputs: LazyLogits, batch: AdversarialBatch) -> Tensor:
        """Return the training loss of each sample, from the logits in `outputs`."""
        return self.compute_cross_entropy(outputs.adversarial_logits, batch.targets)

    def compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy of each sample, with label smoothing."""
        smoothing = self.label_smoothing
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


@dataclass(frozen=True, kw_only=True)
class ConsistencyObjective(Objective):
    """Another objective, plus terms on the attack's starting point.

    Attributes:
        base: The objective of the method.
        clean_weight: Fraction of the loss that is cross-entropy at the starting point.
        consistency: Final weight of the divergence between the starting point's prediction and
            the adversarial one. Gradients flow through both.
        divergence: A key of `DIVERGENCES`.
        warmup_fraction: Fraction of the run over which that weight rises linearly from 0.
    """

    base: Objective
    clean_weight: float
    consistency: float
    divergence: str
    warmup_fraction: float

    @property
    def uses_start_logits(self) -> bool:
        return True

    @property
    def pass_count(self) -> int:
        return self.base.pass_count + (0 if self.base.uses_start_logits else 2)

    def combine_terms(self, outputs: LazyLogits, batch: AdversarialBatch) -> Tensor:
        losses = self.base.combine_terms(outputs, batch)
        if self.clean_weight:
            start_losses = self.compute_cross_entropy(outputs.start_logits, batch.targets)
            losses = losses.lerp(start_losses, self.clean_weight)
        divergences = DIVERGENCES[self.divergence](outputs.start_logits, outputs.adversarial_logits)
        warmup_scale = compute_warmup_scale(batch.progress, self.warmup_fraction)
        return losses + self.consistency * warmup_scale * divergences


def add_loss_terms(objective: Objective, settings: LossSettings) -> Objective:
    """Return `objective` with the consistency and clean terms of a recipe, if it has any."""
    if not (settings.consistency or settings.clean_weight):
        return objective
    return ConsistencyObjective(
        label_smoothing=objective.label_smoothing,
        base=objective,
        clean_weight=settings.clean_weight,
        consistency=settings.consistency,
        divergence=settings.divergence,
        warmup_fraction=settings.consistency_warmup,
    )


def compute_warmup_scale(progress: float | Tensor, warmup_fraction: float) -> float | Tensor:
    """Return a factor that rises linearly from 0 to 1 over `warmup_fraction` of the run."""
    if not warmup_fraction:
        return 1.0
    scale = progress / warmup_fraction
    return scale.clamp(max=1) if isinstance(scale, Tensor) else min(scale, 1.0)
