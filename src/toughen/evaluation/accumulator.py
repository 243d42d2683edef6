"""The per-sample worst case over all attacks under one threat."""

import torch
from torch import Tensor

from toughen.evaluation.oracle import BatchAttackResult
from toughen.evaluation.target_model import GradientSource


def zero_minority_correctness(correctness: Tensor) -> Tensor:
    """Return a copy with 0 where a randomized model is wrong in most passes.

    Such an input is already an adversarial example, so no attack lowers its correctness further.
    """
    return correctness.masked_fill(correctness < 0.5, 0)


class ResultAccumulator:
    """Collects the results of attacks, in CPU tensors with one entry for each sample.

    Args:
        correctness: The initial correctness. Samples under 0.5 are not attacked, and count as 0.
        examples: The clean inputs, to be overwritten with adversarial examples, or None.
        failed_gradient_check: Whether the model's gradients disagree with finite differences.
    """

    def __init__(
        self,
        correctness: Tensor,
        examples: Tensor | None = None,
        failed_gradient_check: bool = False,
    ) -> None:
        self.correctness = zero_minority_correctness(correctness)
        self.examples = examples
        self.failed_gradient_check = failed_gradient_check
        self.sample_count = len(correctness)  # a deadline can reduce this to a prefix
        self.correctness_by_stage: dict[str, Tensor] = {}
        self.perturbation_norms = torch.zeros(self.sample_count)
        self.has_zero_gradient = torch.zeros(self.sample_count, dtype=torch.bool)
        self.has_nonfinite_gradient = torch.zeros(self.sample_count, dtype=torch.bool)
        # By name of a proxy: the samples that it classifies correctly, but not under attack.
        self.proxy_successes: dict[str, Tensor] = {}
        self.warnings: list[str] = []
        self.is_reliable = True

    @property
    def is_robust(self) -> Tensor:
        """A new mask of the evaluated samples that are still classified correctly."""
        is_robust = self.correctness >= 0.5
        is_robust[self.sample_count :] = False
        return is_robust

    @property
    def accuracy(self) -> float:
        """The robust accuracy under the attacks so far."""
        return float(self.correctness[: self.sample_count].mean())

    def add_batch(
        self, indices: Tensor, batch: BatchAttackResult, gradient_source: GradientSource
    ) -> None:
        """Merge `batch`, whose rows belong to the samples `indices`. An index may repeat."""
        self.correctness.scatter_reduce_(0, indices, batch.correctness, "amin")
        self.perturbation_norms.scatter_reduce_(0, indices, batch.perturbation_norm, "amax")
        if gradient_source == "model":
            self.has_zero_gradient[indices[batch.has_zero_gradient]] = True
            self.has_nonfinite_gradient[indices[batch.has_nonfinite_gradient]] = True
        if self.examples is not None:
            # Indexed assignment could mix the examples of two targets for the same sample.
            for index, example in zip(indices[batch.correctness == 0], batch.examples, strict=True):
                self.examples[index] = example

    def add_proxy_successes(self, name: str, indices: Tensor) -> None:
        """Record that the proxy `name` misclassified a perturbation of each of `indices`."""
        mask = torch.zeros_like(self.has_zero_gradient)
        self.proxy_successes.setdefault(name, mask)[indices] = True

    def finish_stage(self, name: str) -> None:
        """Record the current correctness under `name`, after all other stages."""
        self.correctness_by_stage.pop(name, None)
        self.correctness_by_stage[name] = self.correctness.clone()
