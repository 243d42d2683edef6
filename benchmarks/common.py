"""Shared by the benchmarks: timers, isolated training steps, result files and target checks."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toughen.data import DatasetSplits
from toughen.runtime.hardware import describe_hardware
from toughen.settings.loading import RecipeRequest
from toughen.storage.run_directory import RunDirectory
from toughen.training.plan import plan_resumed_training, plan_training
from toughen.training.session import TrainingSession

RESULTS_DIRECTORY = Path(__file__).with_name("results")
TrainFunction = Callable[[Tensor], None]  # trains on these indices of the training split


def save_results(name: str, results: dict[str, Any], device: torch.device) -> None:
    """Write `results`, with the command and the hardware, to results/`name`.json."""
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    context = {
        "command": " ".join(sys.argv),
        "torch": torch.__version__,
        "hardware": describe_hardware(device),
    }
    (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(context | results, indent=2) + "\n")


def measure_seconds(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Call `function`, and return its wall-clock time."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def measure_cpu_seconds(function: Callable[..., object], *args: Any) -> float:
    """Call `function`, and return the CPU time of all threads of this process."""
    start_time = time.process_time()
    function(*args)
    return time.process_time() - start_time


def call_in_new_process[T](function: Callable[..., T], *args: object) -> T:
    """Call `function` in a spawned process, which inherits no allocator or compiler state."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run_toughen(*arguments: object) -> tuple[str, float]:
    """Run the CLI in a subprocess, and return its standard output and wall-clock seconds."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "toughen", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, time.perf_counter() - start_time


def make_train_function(
    request: RecipeRequest, data: DatasetSplits, model: nn.Module | None = None
) -> TrainFunction:
    """Return a function that runs the trainer's steps without validation or other callbacks."""
    plan = plan_training(request, data, model)
    if model is not None:  # a new run would replace the head of a trained model
        plan = plan_resumed_training(plan.recipe, data, model)
    session = TrainingSession(plan, RunDirectory("never written"), time.monotonic())

    def train(indices: Tensor) -> None:
        for batch_indices in indices.to(plan.device).split(plan.recipe.batch_size):
            session.step.run(batch_indices, session.budget.next_step_fraction)
            session.progress.step += 1

    return train


class TargetChecker:
    """Prints each measurement with its target. `exit_status` is 1 once a target is missed."""

    def __init__(self) -> None:
        self.exit_status = 0

    def check_at_least(self, label: str, value: float, target: float) -> None:
        self._report(f"{label}: {value:.2f}, target at least {target:g}", value >= target)

    def check_at_most(self, label: str, value: float, target: float) -> None:
        self._report(f"{label}: {value:.2f}, target at most {target:g}", value <= target + 1e-9)

    def _report(self, line: str, is_met: bool) -> None:
        if not is_met:
            self.exit_status = 1
        print(f"{'met   ' if is_met else 'MISSED'} {line}", flush=True)
