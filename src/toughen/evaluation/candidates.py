"""How close attacks have come to misclassifying each sample as each of its target classes.

A *candidate* is a (sample, target class) pair. Its *remaining margin ratio* is the margin between
the two logits that remains, divided by the reduction that attacks have achieved. The ratio does
not depend on the scale of the logits.
"""

import torch
from torch import Tensor

from toughen.attacks import Attack
from toughen.evaluation.runner import AttackRunner, StageResult


def divide_by_reduction(values: Tensor, clean_margins: Tensor, margins: Tensor) -> Tensor:
    """Return `values / (clean_margins - margins)`, which is huge where nothing was reduced."""
    return (values / (clean_margins - margins).clamp_min(0)).nan_to_num(0)


class TargetCandidates:
    """Tracks the smallest margins that the attacks of `runner` have reached.

    A candidate mask has one row for each sample and one column for each target. A sample mask has
    one entry for each sample.
    """

    def __init__(self, runner: AttackRunner) -> None:
        self.runner = runner
        self._targets = runner.context.clean.targets
        self.clean_target_margins = runner.context.clean.target_margins
        self.clean_sample_margins = self.clean_target_margins[:, 0]
        self.target_margins = self.clean_target_margins.clone()
        self.sample_margins = self.clean_sample_margins.clone()  # to any wrong class

    def compute_ratios(self) -> Tensor:
        """Return each candidate's remaining margin ratio."""
        margins = self.target_margins
        return divide_by_reduction(margins, self.clean_target_margins, margins)

    def compute_sample_ratios(self) -> Tensor:
        """Return each sample's smallest remaining margin ratio, targeted or untargeted."""
        margins = self.sample_margins
        untargeted = divide_by_reduction(margins, self.clean_sample_margins, margins)
        return torch.minimum(untargeted, self.compute_ratios().amin(1))

    def select_below_ratio(self, max_ratio: float) -> Tensor:
        """Return the mask of candidates of robust samples with a ratio of at most `max_ratio`."""
        return (self.compute_ratios() <= max_ratio) & self.runner.results.is_robust[:, None]

    def select_samples_below_ratio(self, max_ratio: float) -> Tensor:
        """Return the mask of robust samples with a ratio of at most `max_ratio`."""
        return (self.compute_sample_ratios() <= max_ratio) & self.runner.results.is_robust

    def attack_candidates(self, stage: str, attack: Attack, mask: Tensor) -> None:
        """Run `attack`, whose loss must be the targeted margin, on the candidates in `mask`."""
        columns, indices = mask.T.nonzero().T
        result = self.runner.run_on_pairs(stage, attack, indices, self._targets[indices, columns])
        margins = torch.minimum(self.target_margins[indices, columns], -result.max_loss)
        self.target_margins[indices, columns] = margins
        self.sample_margins.scatter_reduce_(0, indices, result.min_margin, "amin")

    def attack_samples(
        self, stage: str, attack: Attack, mask: Tensor, force_float32: bool = False
    ) -> StageResult:
        """Run the untargeted `attack` on the samples in `mask`."""
        indices = mask.nonzero()[:, 0]
        result = self.runner.run_on_pairs(
            stage, attack, indices, self._targets[indices, 0], force_float32=force_float32
        )
        self.sample_margins.scatter_reduce_(0, indices, result.min_margin, "amin")
        return result

    def compute_max_gain(self, clean_margins: Tensor, before: Tensor, after: Tensor) -> float:
        """Return the largest margin reduction beyond rounding, relative to the previous one."""
        rounding = self.runner.context.model.margin_tolerance / 2
        gains = (before - after - rounding).clamp_min(0)
        return max(divide_by_reduction(gains, clean_margins, before).tolist(), default=0.0)
