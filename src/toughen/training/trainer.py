"""The training loop, and the hooks through which callbacks extend it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

import torch

from toughen.errors import JobError
from toughen.parallel import process_group
from toughen.runtime.allocator import retain_freed_memory
from toughen.runtime.hardware import StepSynchronizer, is_out_of_memory, synchronize
from toughen.runtime.rng import fork_seeded_rng
from toughen.runtime.signals import defer_interrupts
from toughen.storage.records import EpochRecord, GuardEventRecord
from toughen.training.budget import Budget
from toughen.training.sampler import BatchSampler
from toughen.training.step import TrainingStep

EpochCallback = Callable[[EpochRecord], object]


class Callback:
    """Receives the trainer's events. Each hook does nothing by default."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Called after each step."""

    def on_interrupt(self, trainer: "Trainer") -> None:
        """Called between steps, before a deferred SIGINT or SIGTERM ends the run."""

    def on_epoch_metrics(self, trainer: "Trainer", record: EpochRecord) -> None:
        """Called after an epoch's last step. It may add metrics to `record`."""

    def on_epoch_end(self, trainer: "Trainer", record: EpochRecord) -> None:
        """Called once `record` is complete and in the history."""

    def on_guard_event(self, trainer: "Trainer", event: GuardEventRecord) -> None:
        """Called after the guard has rolled the run back."""


class Trainer:
    """Runs steps until the budget is spent. `callbacks` are called in order."""

    def __init__(
        self, step: TrainingStep, sampler: BatchSampler, budget: Budget, callbacks: list[Callback]
    ) -> None:
        self.step, self.sampler, self.budget, self.callbacks = step, sampler, budget, callbacks
        self.progress = budget.progress

    def train(self) -> None:
        """Train from the current progress to the end of the budget.

        Raises:
            JobError: If the device runs out of memory, or the loss diverges irrecoverably.
        """
        with fork_seeded_rng(self.step.device), retain_freed_memory(), torch.enable_grad():
            while not self.progress.is_finished:
                with defer_interrupts() as interrupted, self._explain_out_of_memory():
                    self._train_epoch(interrupted)
                self._end_epoch()

    @property
    def is_at_epoch_end(self) -> bool:
        return self.progress.epoch_step_count == len(self.sampler)

    def _train_epoch(self, interrupted: Event) -> None:
        progress, device = self.progress, self.step.device
        batches = self.sampler.get_batches(len(progress.history))
        synchronizer = StepSynchronizer(device)
        while not self.is_at_epoch_end and progress.fraction < 1:
            start_time = time.monotonic()
            indices = batches[progress.epoch_step_count]
            passes = self.step.run(indices, self.budget.next_step_fraction)
            synchronizer.wait_for_previous_step()
            if indices is batches[-1]:
                synchronize(device)
            self.budget.record_step(time.monotonic() - start_time, passes)
            progress.fraction = process_group.broadcast_object(progress.fraction)
            for callback in self.callbacks:
                callback.on_step_end(self)
            if interrupted.is_set():
                for callback in self.callbacks:
                    callback.on_interrupt(self)
                return

    def _end_epoch(self) -> None:
        progress = self.progress
        sample_count = progress.epoch_step_count * self.sampler.batch_size
        record: EpochRecord = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "loss": float(self.step.epoch_loss) / progress.epoch_step_count,
            "images_per_second": sample_count / progress.epoch_seconds,
            "eps": self.step.schedule.get_config(progress.fraction).method.threat.eps,
            "seconds": self.budget.elapsed_seconds,
        }
        progress.is_finished = progress.fraction >= 1
        for callback in self.callbacks:
            callback.on_epoch_metrics(self, record)
        record["seconds"] = self.budget.elapsed_seconds  # including validation
        progress.history.append(record)
        progress.epoch_step_count, progress.epoch_seconds = 0, 0.0
        self.step.epoch_loss.zero_()
        for callback in self.callbacks:
            callback.on_epoch_end(self, record)

    @contextmanager
    def _explain_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise JobError(
                f"{self.step.device} ran out of memory with batch_size={self.sampler.batch_size} "
                f"and samples of shape {tuple(self.step.data.inputs.shape[1:])}; free memory and "
                "resume, or start a new run with a smaller batch_size"
            ) from error
