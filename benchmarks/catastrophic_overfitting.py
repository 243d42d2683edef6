"""Runs that overfit catastrophically without the guard, evaluated by `fast` on test subsets.

    python benchmarks/catastrophic_overfitting.py DATA_DIRECTORY [--cases ...] [--seeds ...]

Only the data and eps are set, plus six epochs for the three-convolution network. Times are CPU
time: of the whole run before its evaluation, and of `pgd`'s training steps alone.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

import torch
from cases import CIFAR10, FASHION_MNIST, MNIST, build_three_conv_net
from common import RESULTS_DIRECTORY, TargetChecker, make_train_function, measure_cpu_seconds
from torch import nn

import toughen
from toughen.data import DatasetSplits, load_data
from toughen.settings.loading import RecipeRequest
from toughen.training.callbacks.guard import Guard
from toughen.training.trainer import Trainer


class GuardCase(NamedTuple):
    dataset: str
    eps: float
    min_clean_percent: float = 0
    min_robust_percent: float = 0
    test_sample_count: int = 1000


class TimedRun(NamedTuple):
    run: toughen.Run
    seconds: float
    guard_seconds: float  # included in `seconds`
    pgd_seconds: float  # estimated for the same number of `pgd` steps


CASES = {
    "mnist": GuardCase(MNIST, 0.3, min_clean_percent=97, min_robust_percent=88),
    "fashion": GuardCase(FASHION_MNIST, 0.2, min_clean_percent=78, min_robust_percent=55),
    # The margin over this target is within the sampling error of 1,000 samples.
    "cifar10": GuardCase(CIFAR10, 16 / 255, min_robust_percent=20, test_sample_count=3000),
    "stable": GuardCase(CIFAR10, 8 / 255),
}
FGSM_TOLERANCE_POINTS = 5


def train_with_timing(
    args: argparse.Namespace, data: DatasetSplits, model: nn.Module | None, eps: float, seed: int
) -> TimedRun:
    check_model = Guard.check_model
    probe_seconds: list[float] = []
    pgd_step_seconds: list[float] = []
    pgd_request = RecipeRequest("default", {"method": "pgd", "threat.eps": eps})
    train_pgd = make_train_function(pgd_request, data, model)
    train_pgd(torch.arange(128))

    def check_model_with_timing(guard: Guard, trainer: Trainer) -> None:
        probe_seconds.append(measure_cpu_seconds(check_model, guard, trainer))
        # Time `pgd` throughout the run, since a shared machine's speed drifts.
        if len(probe_seconds) % 2:
            pgd_step_seconds.append(measure_cpu_seconds(train_pgd, torch.arange(128)))

    start_time = time.process_time()
    with patch.object(Guard, "check_model", check_model_with_timing):
        run = toughen.train(
            model,
            data,
            toughen.Threat(eps=eps),
            method=args.method,
            epochs=None if model is None else 6,
            guard=not args.no_guard,
            seed=seed,
            settings={"closing.limit": 0},
            out=RESULTS_DIRECTORY / f"guard-{time.strftime('%Y%m%d-%H%M%S')}",
            progress=False,
        )
        run.model = run.load_model("last" if args.no_guard else "best")
    return TimedRun(
        run=run,
        seconds=time.process_time() - start_time - sum(pgd_step_seconds),
        guard_seconds=sum(probe_seconds),
        pgd_seconds=run.history[-1]["step"] * fmean(pgd_step_seconds),
    )


def run_case(args: argparse.Namespace, name: str, seed: int, targets: TargetChecker) -> None:
    case = CASES[name]
    data, eps = load_data(args.data / case.dataset), args.eps or case.eps
    torch.manual_seed(seed)
    model = build_three_conv_net() if args.three_convolutions else None
    run, seconds, guard_seconds, pgd_seconds = train_with_timing(args, data, model, eps, seed)
    limit = args.limit or case.test_sample_count
    result = toughen.evaluate(
        run.model, data, run.threat, limit=limit, seed=seed, allow_chance=True, progress=False
    )
    clean, robust = 100 * result.clean_accuracy, 100 * result.robust_accuracy
    last_epoch = run.history[-1]
    print(
        f"{name} at {eps:.3g}, seed {seed}: {clean:.1f}% clean, {robust:.1f}% robust;",
        f"{seconds:.0f} s; last epoch on validation: {last_epoch['clean_accuracy']:.1%} clean,",
        f"FGSM {last_epoch['fgsm_accuracy']:.1%}, PGD-10 {last_epoch['pgd_accuracy']:.1%};",
        *(f"step {event['step']} {event['did']};" for event in run.guard_events),
        *result.warnings,
    )
    if name == "stable":
        overhead_percent = 100 * guard_seconds / (seconds - guard_seconds)
        targets.check_at_most("  guard events", len(run.guard_events), 0)
        targets.check_at_most("  guard overhead, percent", overhead_percent, 3)
    elif not (args.eps or args.no_guard):
        tolerance = FGSM_TOLERANCE_POINTS if args.method == "fgsm" else 0
        targets.check_at_least("  clean", clean, case.min_clean_percent - tolerance)
        targets.check_at_least("  robust", robust, case.min_robust_percent - tolerance)
        targets.check_at_most("  time relative to pgd", seconds / pgd_seconds, 0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--method", default="atss")
    parser.add_argument("--eps", type=float, help="overrides the case's eps; checks no targets")
    parser.add_argument("--limit", type=int, help="number of test samples")
    parser.add_argument("--three-convolutions", action="store_true")
    parser.add_argument("--no-guard", action="store_true", help="also evaluates the last epoch")
    args, targets = parser.parse_args(), TargetChecker()
    for name in args.cases:
        for seed in args.seeds:
            run_case(args, name, seed, targets)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
