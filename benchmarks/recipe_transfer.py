"""The default recipe against a release's, at equal time, on other data than CIFAR-10.

    git worktree add RELEASE_DIRECTORY bfbf93a
    python benchmarks/recipe_transfer.py DATA_DIRECTORY RELEASE_DIRECTORY [--cases ...]

Only the data, eps and the budget are set. Both versions train at the same time, on half of the
threads each, and the current `fast` evaluates both.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from cases import FASHION_MNIST
from common import TargetChecker

import toughen


class TransferCase(NamedTuple):
    dataset: str
    eps: str
    minutes: float
    min_robust_gain_points: float = 0


CASES = {
    "cifar100": TransferCase("cifar100-slice", "8/255", 5, min_robust_gain_points=2),
    "tiny-imagenet": TransferCase("tiny-imagenet-slice", "8/255", 3),
    "fashion": TransferCase(FASHION_MNIST, "0.1", 2),
}
TEST_SAMPLE_COUNT = 1000


def train_version(args: argparse.Namespace, case: TransferCase, checkout: Path, out: Path) -> None:
    """Run `toughen train` from the source in `checkout`."""
    thread_count = max(1, torch.get_num_threads() // 2)
    variables = {"PYTHONPATH": str(checkout / "src"), "OMP_NUM_THREADS": str(thread_count)}
    flags = ["--data", args.data / case.dataset, "--eps", case.eps, "--minutes", case.minutes]
    flags += ["--seed", args.seed, "--out", out, "--set", "closing.limit=0"]
    command = [sys.executable, "-m", "toughen", "train", *map(str, flags)]
    subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=True)


def evaluate_version(label: str, run: toughen.Run) -> toughen.Result:
    result = run.evaluate(limit=TEST_SAMPLE_COUNT, progress=False)
    print(
        f"{label}: {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust;",
        f"{run.record['recipe']['model']}, {run.history[-1]['step']} steps;",
        *result.warnings,
        flush=True,
    )
    return result


def run_case(args: argparse.Namespace, name: str, targets: TargetChecker) -> None:
    checkouts = {"release": args.release, "current": Path(__file__).resolve().parents[1]}
    with TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        runs = {version: Path(directory, version) for version in checkouts}
        list(pool.map(partial(train_version, args, CASES[name]), checkouts.values(), runs.values()))
        release, current = (
            evaluate_version(f"{name}, {version}", toughen.Run(path))
            for version, path in runs.items()
        )
    clean_gain = round(100 * (current.clean_accuracy - release.clean_accuracy), 2)
    robust_gain = round(100 * (current.robust_accuracy - release.robust_accuracy), 2)
    targets.check_at_least("  clean gain", clean_gain, 0)
    targets.check_at_least("  robust gain", robust_gain, CASES[name].min_robust_gain_points)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seed", type=int, default=0)
    args, targets = parser.parse_args(), TargetChecker()
    if not (args.release / "src/toughen").is_dir():
        parser.error(f"{args.release} has no src/toughen; pass a checkout of toughen")
    for name in args.cases:
        run_case(args, name, targets)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
