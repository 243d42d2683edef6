"""Keeps the weights of the selected epoch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from toughen.storage.files import add_key_prefix, strip_key_prefix
from toughen.storage.records import EpochRecord
from toughen.training.selection import SelectionRule
from toughen.training.trainer import Callback, Trainer


class BestEpochTracker(Callback):
    """Holds a CPU copy of the `weights` of the epoch that `rule` selects."""

    def __init__(self, rule: SelectionRule) -> None:
        self._rule = rule
        self.weights: dict[str, Tensor] = {}

    def on_epoch_end(self, trainer: Trainer, record: EpochRecord) -> None:
        progress = trainer.progress
        has_no_candidate = progress.is_finished and progress.best_epoch is None
        if has_no_candidate or self._rule.selects_latest(progress.history):
            progress.best_epoch = record["epoch"]
            self._copy_weights(trainer.step.optimizer.get_eval_state_dict())

    def state_dict(self) -> dict[str, Tensor]:
        return add_key_prefix("best", self.weights)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._copy_weights(strip_key_prefix("best", state))

    def _copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}
