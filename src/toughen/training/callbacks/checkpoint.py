"""Saves and restores the state of a run, and writes the files that are derived from it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from toughen.errors import InputError
from toughen.models.metadata import ModelMetadata, encode_metadata
from toughen.parallel.process_group import broadcast_object, run_on_main_process
from toughen.storage.files import read_tensors, write_json, write_tensors
from toughen.storage.records import EpochRecord
from toughen.storage.run_directory import RunDirectory
from toughen.training.callbacks.best_epoch import BestEpochTracker
from toughen.training.reference_logits import (
    METADATA_KEY,
    Logits,
    check_reference_logits,
    compute_reference_logits,
)
from toughen.training.trainer import Callback, Trainer

# On a GPU, an epoch can take less time than its checkpoint.
MIN_EPOCH_CHECKPOINT_INTERVAL_SECONDS = 10.0


class Stateful(Protocol):
    """A component with checkpointed state.

    All components share one namespace. Values are tensors or JSON values, and keys are part of the
    stored format. `load_state_dict` receives the whole checkpoint.
    """

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(kw_only=True)
class Checkpointer(Callback):
    """Saves after each validated epoch, every `interval_seconds`, and on an interrupt.

    Resuming reads only the checkpoint file. `write_artifacts` derives the other files from it.
    """

    directory: RunDirectory
    components: Sequence[Stateful]
    best_epoch: BestEpochTracker
    metadata: ModelMetadata
    sample_shape: Sequence[int]
    interval_seconds: float
    saves_every_epoch: bool = False
    _saved_at: float = field(default_factory=time.monotonic)

    def on_step_end(self, trainer: Trainer) -> None:
        is_due = broadcast_object(time.monotonic() - self._saved_at >= self.interval_seconds)
        if is_due and trainer.step.is_loss_finite:
            self.save(trainer)

    def on_interrupt(self, trainer: Trainer) -> None:
        if trainer.step.is_loss_finite:
            self.save(trainer)

    def on_epoch_end(self, trainer: Trainer, record: EpochRecord) -> None:
        is_stale = time.monotonic() - self._saved_at > MIN_EPOCH_CHECKPOINT_INTERVAL_SECONDS
        if broadcast_object("pgd_accuracy" in record or self.saves_every_epoch or is_stale):
            self.save(trainer)
            self.write_artifacts(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the checkpoint atomically."""
        trainer.progress.elapsed_seconds = trainer.budget.elapsed_seconds
        self._write_checkpoint(trainer)
        self._saved_at = time.monotonic()

    def restore(self, trainer: Trainer) -> None:
        """Load the checkpoint into the components.

        Raises:
            InputError: If the model's parameters or outputs differ from the checkpoint's.
        """
        path, step = self.directory.checkpoint, trainer.step
        tensors, metadata = read_tensors(path)
        try:
            for component in self.components:
                component.load_state_dict(tensors | metadata)
        except RuntimeError as error:
            raise InputError(
                f"the state dict in {path} does not fit the model; "
                "pass the model that the run began with"
            ) from error
        model, threat = step.optimizer.get_eval_model(), step.schedule.method.threat
        check_reference_logits(model, self.sample_shape, threat, metadata.get(METADATA_KEY), path)
        trainer.budget.count_earlier_time()
        if trainer.progress.history:
            self.write_artifacts(trainer)

    @run_on_main_process
    def write_artifacts(self, trainer: Trainer) -> None:
        """Write the best and last weights, metrics.json and the guard's events."""
        directory, progress, step = self.directory, trainer.progress, trainer.step
        events = step.schedule.guard.events
        directory.write_record(directory.read_record() | {"guard_events": events})
        digests = read_tensors(directory.trained_on)[0]["digests"].numpy()
        metadata = encode_metadata(self.metadata, digests)
        checkpoints = {
            "best": self.best_epoch.weights,
            "last": step.optimizer.get_eval_state_dict(),
        }
        for name, weights in checkpoints.items():
            if weights:
                logits = {METADATA_KEY: self._compute_reference_logits(trainer, weights)}
                write_tensors(directory.get_weights_path(name), weights, metadata | logits)
        metrics = {"best_epoch": progress.best_epoch, "epochs": progress.history}
        write_json(directory.metrics, metrics | {"finished": progress.is_finished})

    @run_on_main_process
    def _write_checkpoint(self, trainer: Trainer) -> None:
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, Any] = {METADATA_KEY: self._compute_reference_logits(trainer)}
        for component in self.components:
            for key, value in component.state_dict().items():
                (tensors if isinstance(value, Tensor) else metadata)[key] = value
        write_tensors(self.directory.checkpoint, tensors, metadata)

    def _compute_reference_logits(
        self, trainer: Trainer, weights: Mapping[str, Tensor] | None = None
    ) -> Logits | None:
        model = trainer.step.optimizer.get_eval_model(weights)
        threat = trainer.step.schedule.method.threat
        return compute_reference_logits(model, self.sample_shape, threat)
