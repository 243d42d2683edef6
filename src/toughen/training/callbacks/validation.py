"""Adds validation metrics to the epochs' records."""

from dataclasses import dataclass, replace
from typing import cast

from torch import nn

from toughen.data import Split
from toughen.methods import PGD, Method
from toughen.runtime.copying import copy_model
from toughen.runtime.network import ExecutionOptions, OptimizedModel
from toughen.runtime.optimization import optimize_model
from toughen.storage.records import EpochRecord
from toughen.training.perturbations import measure_perturbations
from toughen.training.progress import TrainingProgress
from toughen.training.trainer import Callback, Trainer
from toughen.training.validation import measure_pgd_accuracy, validate


@dataclass(frozen=True, kw_only=True)
class Validator(Callback):
    """Validates every `interval_epochs` epochs, and after the last.

    `train_subset` holds training samples that are attacked too, to show the generalization gap.
    """

    split: Split
    train_subset: Split
    method: Method
    interval_epochs: int
    small_loss_threshold: float
    batch_size: int
    seed: int
    options: ExecutionOptions

    def is_due(self, progress: TrainingProgress, record: EpochRecord) -> bool:
        """Return whether the epoch of `record` is validated."""
        return progress.is_finished or record["epoch"] % self.interval_epochs == 0

    def on_epoch_metrics(self, trainer: Trainer, record: EpochRecord) -> None:
        if not self.is_due(trainer.progress, record):
            return
        model, threat = trainer.step.optimizer.get_eval_model(), self.method.threat
        metrics = validate(model, self.split, threat, self.seed, self.method.selection_metric)
        record.update(cast(EpochRecord, metrics))
        record["small_loss_share"] = self._measure_small_loss_fraction(model)
        record["train_pgd_accuracy"] = measure_pgd_accuracy(
            model, self.train_subset, threat, self.seed
        )

    def _measure_small_loss_fraction(self, model: nn.Module) -> float:
        options = replace(self.options, compile=False)
        network = OptimizedModel(optimize_model(copy_model(model), options), options)
        attack, threshold = PGD(self.method.threat), self.small_loss_threshold
        metrics = measure_perturbations(
            network, self.train_subset, attack, threshold, self.batch_size
        )
        return metrics["small_loss_share"]
