"""The guard: it detects training failures, and rolls the run back to a snapshot."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from toughen.data.splits import to_input_units
from toughen.errors import DivergenceError
from toughen.methods import Method
from toughen.runtime.rng import seed_generators
from toughen.settings.resolved import ResolvedGuardSettings
from toughen.storage.files import add_key_prefix, strip_key_prefix
from toughen.storage.records import EpochRecord
from toughen.training.callbacks.best_epoch import BestEpochTracker
from toughen.training.callbacks.validation import Validator
from toughen.training.guard_policy import GuardEvent, get_longer_step_count
from toughen.training.probe import ProbeResult, run_probe
from toughen.training.progress import TrainingProgress
from toughen.training.step import TrainingStep
from toughen.training.trainer import Callback, Trainer
from toughen.training.validation import has_finite_outputs


class Guard(Callback):
    """Probes the model and applies `GuardPolicy`. If disabled, it only raises on divergence."""

    def __init__(
        self,
        settings: ResolvedGuardSettings,
        step: TrainingStep,
        progress: TrainingProgress,
        validator: Validator,
        best_epoch: BestEpochTracker,
    ) -> None:
        self._settings, self._step, self._progress = settings, step, progress
        self._validator, self._best_epoch = validator, best_epoch
        self._policy = step.schedule.guard
        self._snapshot: dict[str, Tensor] = {}
        if settings.enabled:
            self.save_snapshot()

    def on_step_end(self, trainer: Trainer) -> None:
        progress = self._progress
        is_due = progress.step % self._settings.every == 0 or progress.fraction >= 1
        if is_due or (trainer.is_at_epoch_end and not self._step.is_loss_finite):
            self.check_model(trainer)

    def on_epoch_metrics(self, trainer: Trainer, record: EpochRecord) -> None:
        progress, validator, policy = self._progress, self._validator, self._policy
        threat, optimizer = validator.method.threat, self._step.optimizer
        # Weights can overflow in eval mode while BatchNorm keeps the training loss finite.
        while validator.is_due(progress, record) and not has_finite_outputs(
            optimizer.get_eval_model(), validator.split, threat, validator.batch_size
        ):
            self._step.is_loss_finite.fill_(False)
            self.check_model(trainer)
        if policy.events and policy.events[-1]["step"] == progress.step:
            # At the end of a run, no steps are left to repeat the warm-up after a rollback.
            scale = self._step.schedule.get_eps_scale(progress.fraction)
            record["eps"] = threat.eps * (
                policy.snapshot_eps_scale if progress.is_finished else scale
            )

    def on_epoch_end(self, trainer: Trainer, record: EpochRecord) -> None:
        progress, schedule = self._progress, self._step.schedule
        is_applicable = self._settings.enabled and not (progress.is_finished or schedule.remedies)
        if not is_applicable or progress.best_epoch is None:
            return
        since_best = [e for e in progress.history[progress.best_epoch - 1 :] if "pgd_accuracy" in e]
        method = self._policy.select_perturbation(schedule.method)
        if event := self._policy.diagnose_history(since_best, method, len(self._validator.split)):
            self._step.optimizer.restart_from(self._best_epoch.weights)
            self.save_snapshot()
            self._record_event(trainer, event, rollback_step=since_best[0]["step"])

    def check_model(self, trainer: Trainer) -> None:
        """Probe the model, and then roll back or save a snapshot.

        Raises:
            DivergenceError: If the loss is not finite, and the guard cannot recover.
        """
        step, progress, policy = self._step, self._progress, self._policy
        if not self._settings.enabled:
            if not step.is_loss_finite:
                raise DivergenceError(
                    f"training loss is NaN or infinite at step {progress.step}; start a new run "
                    "with a lower optimizer.lr, or with guard.enabled=true"
                )
            return
        schedule, fraction = step.schedule, progress.fraction
        method = schedule.get_config(fraction).method
        probe = self._run_probe(method)
        if event := policy.diagnose_probe(probe, method, fraction, schedule.settings.eps_ramp):
            # The learning rate schedule continues, so the budget still holds.
            step.optimizer.load_state_dict(self._snapshot)
            step.method_state.clear()
            step.is_loss_finite.fill_(True)
            self._record_event(trainer, event, progress.snapshot_step)
        elif policy.accept_snapshot(probe, schedule.get_eps_scale(fraction), fraction):
            self.save_snapshot()

    def save_snapshot(self) -> None:
        """Make the current weights and optimizer state the target of a rollback."""
        state = self._step.optimizer.state_dict()
        self._snapshot = {name: value.clone() for name, value in state.items()}
        self._progress.snapshot_step = self._progress.step

    def state_dict(self) -> dict[str, Any]:
        return self._policy.state_dict() | add_key_prefix("healthy", self._snapshot)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._policy.load_state_dict(state)
        snapshot = strip_key_prefix("healthy", state).items()
        self._snapshot = {name: value.to(self._step.device, copy=True) for name, value in snapshot}

    def _run_probe(self, method: Method) -> ProbeResult:
        step, validator = self._step, self._validator
        seed_generators(step.device, validator.seed, "probe", self._progress.step)
        samples = validator.split[: self._settings.samples].to(step.device)
        probe = run_probe(
            step.optimizer.network,
            to_input_units(samples.inputs, method.threat.bounds),
            samples.labels,
            method,
            runs_attacks=get_longer_step_count(method) is not None,
            batch_size=validator.batch_size,
        )
        return replace(probe, is_finite=probe.is_finite and bool(step.is_loss_finite))

    def _record_event(self, trainer: Trainer, event: GuardEvent, rollback_step: int) -> None:
        self._step.discard_graph()
        record = event.to_record(self._progress.step, rollback_step)
        self._policy.events.append(record)
        for callback in trainer.callbacks:
            callback.on_guard_event(trainer, record)
