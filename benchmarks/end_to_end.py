"""Time every method, attack, data source, export and report against a baseline, slowest first.

    python benchmarks/end_to_end.py [--only SUBSTRING ...]

Each job is timed at a small size and at ten times that size, in a new process, excluding imports.
"""

import argparse
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from tempfile import TemporaryDirectory, mkdtemp

import torch
from common import TargetChecker, run_toughen, save_results
from end_to_end_jobs import JOB_FACTORIES, Timer

SCALES = (1, 10)
FORKSERVER = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = [
    "toughen.cli.commands",
    "toughen.reports.html",
    "toughen.reports.curves",
    "torch._dynamo",
    "torch.onnx",
    "onnxscript",
    "onnxruntime",
    "torchattacks",
    "pyautoattack",
    "av",
    "soxr",
    "pyarrow.parquet",
]
Timings = dict[str, list[float]]  # seconds of each implementation, at each scale


def run_timer(timer: Timer) -> float:
    """Run `timer` with an empty cache directory, and discard its output."""
    os.environ["TOUGHEN_CACHE"] = mkdtemp(dir=".")
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return timer()


def measure_job(name: str) -> Timings:
    timings: Timings = {}
    for scale in SCALES:
        for implementation, timer in vars(JOB_FACTORIES[name](scale)).items():
            if timer is not None:
                with ProcessPoolExecutor(1, FORKSERVER) as pool:
                    seconds = pool.submit(run_timer, timer).result()
                timings.setdefault(implementation, []).append(seconds)
    return timings


def compute_speedup(timings: Timings) -> float:
    """Return the API's speedup at the largest scale, or infinity if there is no baseline."""
    return timings["baseline"][-1] / timings["api"][-1] if "baseline" in timings else math.inf


def compute_relative_growth(timings: Timings) -> float:
    """Return the API's growth in time, divided by that of the size or else of the baseline.

    The baseline grows more than the size does if an attack's few samples are all misclassified.
    """
    small, large = timings.get("baseline", SCALES)
    return timings["api"][1] / timings["api"][0] / max(large / small, SCALES[1] / SCALES[0])


def format_row(name: str, timings: Timings) -> str:
    cells = [name, f"{compute_speedup(timings):.2f}" if "baseline" in timings else ""]
    for implementation in ("cli", "api", "baseline"):
        cells.append(", ".join(f"{seconds:.2f}" for seconds in timings.get(implementation, [])))
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the jobs whose name contains one of these"
    )
    args, targets, results = parser.parse_args(), TargetChecker(), {}
    FORKSERVER.set_forkserver_preload(PRELOADED_MODULES)
    print(f"a command's imports take {run_toughen('list')[1]:.1f} s")
    names = [name for name in JOB_FACTORIES if any(substring in name for substring in args.only)]
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        os.environ["TOUGHEN_CACHE"] = working_directory
        for name in names:
            results[name] = measure_job(name)
            print(format_row(name, results[name]), file=sys.stderr, flush=True)
    save_results("end_to_end", results, torch.device("cpu"))
    names.sort(key=lambda name: compute_speedup(results[name]))
    print("| Job | Speedup | CLI | Python | Baseline |\n|---|---|---|---|---|")
    for name in names:
        print(format_row(name, results[name]))
    for name in names:
        if "baseline" in results[name]:
            target_speedup = 2 if name.startswith(("method", "attack")) else 1
            targets.check_at_least(name, compute_speedup(results[name]), target_speedup)
    growth = {name: compute_relative_growth(timings) for name, timings in results.items()}
    worst_name = max(growth, key=lambda name: growth[name])
    targets.check_at_most(f"growth relative to the work, {worst_name}", growth[worst_name], 1)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
