"""Schedules the trials of a study on devices, one worker process for each trial."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from filelock import BaseFileLock, Timeout

from toughen.studies.trial import TrialTask
from toughen.studies.worker import start_worker

_SIGKILL_EXIT_CODE = -9


@dataclass(frozen=True)
class _RunningTrial:
    process: BaseProcess
    task: TrialTask
    device: torch.device
    lock: BaseFileLock


def select_shard(tasks: Sequence[TrialTask], index: int, count: int) -> list[TrialTask]:
    """Return shard `index` of `count`. Trials that share a checkpoint are in the same shard."""
    group_keys = [next(iter(task.shared_checkpoints.values()), task.trial.key) for task in tasks]
    shard_keys = set(list(dict.fromkeys(group_keys))[index::count])
    return [task for task, key in zip(tasks, group_keys, strict=True) if key in shard_keys]


def run_trials(
    tasks: Sequence[TrialTask],
    devices: Sequence[torch.device],
    log: Callable[[str], None],
    on_trial_end: Callable[[], None],
) -> None:
    """Run `tasks`. A failure is recorded and logged, and a trial locked by another job is skipped.

    Args:
        tasks: The trials, in the order in which they start.
        devices: Each runs one trial at a time.
        log: Receives a line for each start and each failure.
        on_trial_end: Called after each worker exits.
    """
    queued_tasks, idle_devices = deque(tasks), deque(devices)
    running: dict[Any, _RunningTrial] = {}  # by process sentinel
    try:
        while queued_tasks or running:
            if queued_tasks and idle_devices:
                task = queued_tasks.popleft()
                if lock := _try_lock(task):
                    device = idle_devices.popleft()
                    position = len(tasks) - len(queued_tasks)
                    log(f"[{position}/{len(tasks)}] {task.trial.label} on {device}")
                    task.study.update_run_metadata(
                        task.trial.key, error=None, identity=task.trial.identity
                    )
                    process = start_worker(task, device)
                    running[process.sentinel] = _RunningTrial(process, task, device, lock)
                continue
            for sentinel in wait(list(running)):
                finished = running.pop(sentinel)
                finished.process.join()
                _record_crash(finished.task, finished.process.exitcode)
                if error := finished.task.read_error():
                    log(f"failed: {finished.task.trial.label}: {error}")
                finished.lock.release()
                idle_devices.append(finished.device)
                on_trial_end()
    finally:
        for interrupted in running.values():
            interrupted.process.kill()
            interrupted.process.join()
            interrupted.lock.release()


def _try_lock(task: TrialTask) -> BaseFileLock | None:
    """Return the trial's acquired lock, or None if another job holds it or has finished it."""
    lock = task.study.get_lock(task.trial.key)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    if task.is_done:
        lock.release()
        return None
    return lock


def _record_crash(task: TrialTask, exit_code: int | None) -> None:
    if exit_code == _SIGKILL_EXIT_CODE:
        task.record_error(f"its process was killed, possibly out of memory (status {exit_code})")
    elif exit_code:
        task.record_error(f"its process crashed (status {exit_code})")
