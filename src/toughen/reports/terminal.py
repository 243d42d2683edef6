"""Progress on standard error: a live bar in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from toughen.parallel import process_group
from toughen.reports.text import describe_accuracies, describe_guard_event, format_duration
from toughen.storage.records import EpochRecord, GuardEventRecord
from toughen.training.trainer import Callback, Trainer

PLAIN_LINE_INTERVAL_SECONDS = 30.0
STEP_COUNT_FOR_ESTIMATE = 5


class ProgressBar(Callback):
    """Shows the progress of training and of attacks. Use it as a context manager.

    Args:
        enabled: Whether to print anything. Only rank 0 ever prints.
    """

    def __init__(self, enabled: bool = True) -> None:
        enabled = enabled and process_group.is_main_process()
        self._console = Console(stderr=True, quiet=not enabled, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (enabled and self._console.is_interactive),
        )
        self._task = self._bar.add_task("", visible=False)
        self._last_print_time = time.monotonic()
        self._step_count = 0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def print_lines(self, lines: Iterable[str]) -> None:
        """Print `lines` above the bar, without interpreting markup."""
        for line in lines:
            self._console.out(line, highlight=False)
        self._last_print_time = time.monotonic()

    def on_step_end(self, trainer: Trainer) -> None:
        budget = trainer.budget
        self._step_count += 1
        if not budget.images_per_second:
            return
        remaining = format_duration(budget.estimate_remaining_seconds())
        if self._step_count == STEP_COUNT_FOR_ESTIMATE:
            self.print_lines([f"training should take about {remaining} more"])
        fraction = budget.progress.fraction
        status = f"{fraction:.0%}  {budget.images_per_second:,.0f} samples/s  {remaining} left"
        self._update_status(fraction, status)

    def on_epoch_end(self, trainer: Trainer, record: EpochRecord) -> None:
        parts = [
            f"epoch {record['epoch']}",
            f"loss {record['loss']:.3f}",
            describe_accuracies(record),
            f"{record['images_per_second']:,.0f} samples/s",
        ]
        self.print_lines(["  ".join(filter(None, parts))])

    def on_guard_event(self, trainer: Trainer, event: GuardEventRecord) -> None:
        self.print_lines([f"guard: {describe_guard_event(event)}"])

    def on_attack(self, name: str, completed: int, total: int, accuracy: float) -> None:
        """Show that the attack `name` has processed `completed` of `total` samples.

        `accuracy` is the robust accuracy so far, as a fraction.
        """
        fraction = completed / total
        self._update_status(fraction, f"{name}: {fraction:.0%} done, {accuracy:.1%} still robust")

    def _update_status(self, fraction: float, status: str) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=100 * fraction, description=status, visible=True)
        elif time.monotonic() - self._last_print_time >= PLAIN_LINE_INTERVAL_SECONDS:
            self.print_lines([status])
