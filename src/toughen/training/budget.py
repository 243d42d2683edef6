"""Converts a budget in epochs, steps or minutes into a completed fraction of the run."""

import time
from dataclasses import dataclass
from statistics import median_low

from toughen.training.progress import TrainingProgress

# In a run limited by minutes, the largest fraction that is reserved for the final evaluation.
MAX_FINAL_EVALUATION_FRACTION = 0.15
PASSES_PER_TEST_SAMPLE = 90
MIN_TEST_SAMPLE_COUNT = 20
SHUTDOWN_SECONDS = 3.0  # for plotting the curves and for the interpreter's exit
TIMING_WINDOW_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class BudgetLimits:
    """The length of a run, and the work that it must leave time for.

    Attributes:
        step_count: Number of steps, or 0 if `minutes` limits the run.
        minutes: Wall-clock limit of the whole run.
        batch_size: Samples in a step.
        validation_passes: Cost of one validation, in forward passes of one sample.
        validation_interval_steps: Steps between validations.
        test_sample_count: Size of the final evaluation if time permits.
    """

    step_count: int
    minutes: float | None
    batch_size: int
    validation_passes: int
    validation_interval_steps: int
    test_sample_count: int


class Budget:
    """Advances `progress`. `start_time` is when this process began, by `time.monotonic`."""

    def __init__(self, limits: BudgetLimits, progress: TrainingProgress, start_time: float) -> None:
        self.limits, self.progress = limits, progress
        self._start_time = start_time
        self._recent_seconds: list[float] = []

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def deadline(self) -> float | None:
        """When the final evaluation of a run limited by minutes must end."""
        minutes = self.limits.minutes
        return None if minutes is None else self._start_time + 60 * minutes - SHUTDOWN_SECONDS

    @property
    def images_per_second(self) -> float:
        seconds = self.progress.step_seconds
        return self.limits.batch_size / seconds if seconds else 0.0

    @property
    def next_step_fraction(self) -> float:
        """The fraction at the next step's midpoint, so that no step has a learning rate of 0."""
        if self.limits.step_count:
            return (self.progress.step + 0.5) / self.limits.step_count
        return self.progress.fraction

    def count_earlier_time(self) -> None:
        """Charge the budget for the time that a restored checkpoint had used."""
        self._start_time -= self.progress.elapsed_seconds

    def record_step(self, seconds: float, passes: int) -> None:
        """Count a step of this duration and this cost per sample."""
        progress = self.progress
        if passes != progress.step_passes:  # a remedy has started, or the guard has acted
            ratio = passes / progress.step_passes
            self._recent_seconds = [recent * ratio for recent in self._recent_seconds]
            progress.step_passes = passes
        progress.step += 1
        progress.epoch_step_count += 1
        progress.epoch_seconds += seconds
        self._recent_seconds = [*self._recent_seconds[1 - TIMING_WINDOW_STEPS :], seconds]
        # A process's first step may include compilation, so it does not predict the others.
        is_first_step = len(self._recent_seconds) == 1
        if not is_first_step:
            progress.step_seconds = median_low(self._recent_seconds)
        if self.limits.step_count:
            progress.fraction = progress.step / self.limits.step_count
        elif (remaining_seconds := self.estimate_remaining_seconds()) <= 0:
            progress.fraction = 1.0
        elif not is_first_step:
            # The step advances the run by the fraction of the remaining time that it used.
            progress.fraction += (1 - progress.fraction) * seconds / (seconds + remaining_seconds)

    def estimate_remaining_seconds(self) -> float:
        """Return the time until training ends."""
        limits, deadline = self.limits, self.deadline
        validation_seconds = self._estimate_seconds(limits.validation_passes)
        if deadline is None or limits.minutes is None:
            step_count = limits.step_count - self.progress.step
            validation_count = step_count // limits.validation_interval_steps
            return step_count * self.progress.step_seconds + validation_count * validation_seconds
        evaluation_seconds = min(
            self._estimate_seconds(limits.test_sample_count * PASSES_PER_TEST_SAMPLE),
            MAX_FINAL_EVALUATION_FRACTION * 60 * limits.minutes,
        )
        return deadline - time.monotonic() - validation_seconds - evaluation_seconds

    def limit_test_sample_count(self, requested_count: int) -> int:
        """Return how many of `requested_count` samples can be evaluated before the deadline."""
        if self.deadline is None:
            return requested_count
        # A model that is optimized for inference is about twice as fast.
        sample_seconds = self._estimate_seconds(PASSES_PER_TEST_SAMPLE) / 2
        remaining_seconds = self.deadline - time.monotonic()
        max_sample_count = int(remaining_seconds / sample_seconds) if sample_seconds else 0
        return min(requested_count, max(max_sample_count, MIN_TEST_SAMPLE_COUNT))

    def _estimate_seconds(self, passes: int) -> float:
        passes_per_step = self.limits.batch_size * self.progress.step_passes
        return passes * self.progress.step_seconds / passes_per_step
