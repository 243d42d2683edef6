"""Robust accuracy on CIFAR-10 at 8/255, for time budgets in baseline epochs.

    python benchmarks/time_to_robustness.py CIFAR10_DIRECTORY --budgets 0.2 --seeds 0 1 2

A baseline epoch is the plain loop's time for 50,000 images, measured first. Each run is one whole
`toughen train --minutes` command, timed from outside and then evaluated by `fast`. Every invocation
appends its results to one file, which baseline_comparison.py reads.
"""

import argparse
import json
import sys
import time
from statistics import fmean
from typing import Any

import torch
from common import RESULTS_DIRECTORY, TargetChecker, run_toughen
from peer_attacks import compare_with_pyautoattack
from training_speed import BATCH_SIZE, TRAIN_SAMPLE_COUNT, make_research_loop, time_training

import toughen
from toughen.data import DatasetSplits, load_data
from toughen.runtime.hardware import choose_device

Targets = dict[int | None, dict[float, tuple[float, float]]]
# The default recipe's clean and robust accuracy in percent, by --train-samples and then by budget.
TARGETS_BY_EPOCHS: Targets = {
    None: {0.2: (67.6, 38.9), 1: (76, 46), 3: (80, 48)},
    5000: {0.2: (64, 35)},
}
# On an H100 or H200.
TARGETS_BY_SECONDS: Targets = {None: {15: (80, 46), 60: (83, 51), 300: (86, 53)}}
RECIPES = ("default", "atss-paper", "fgsm-rs-paper", "n-fgsm-paper")
RESULTS_PATH = RESULTS_DIRECTORY / "time_to_robustness.jsonl"
BASELINE_STEP_COUNT = 20


def measure_baseline_epoch_seconds(data: DatasetSplits, device: torch.device) -> float:
    """Use the fastest step, so that a temporary slowdown does not enlarge the budgets."""
    train = make_research_loop(data, device, is_tuned=False)
    batches = torch.arange(BASELINE_STEP_COUNT * BATCH_SIZE).split(BATCH_SIZE)
    step_seconds = min(time_training(train, indices, device) for indices in batches)
    return step_seconds * TRAIN_SAMPLE_COUNT / BATCH_SIZE


def select_budgets(
    args: argparse.Namespace, epoch_seconds: float
) -> dict[float, tuple[float, float] | None]:
    """Map each budget, in baseline epochs, to its clean and robust target if it has one."""
    if args.seconds:
        targets = TARGETS_BY_SECONDS.get(args.train_samples, {})
        return {seconds / epoch_seconds: targets.get(seconds) for seconds in args.seconds}
    targets = TARGETS_BY_EPOCHS.get(args.train_samples, {})
    budgets = args.budgets or list(targets or TARGETS_BY_EPOCHS[None])
    return {budget: targets.get(budget) for budget in budgets}


def train_and_evaluate(
    args: argparse.Namespace, recipe: str, budget_seconds: float, seed: int
) -> dict[str, Any]:
    run_directory = RESULTS_DIRECTORY / f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    flags = ["--minutes", budget_seconds / 60, "--seed", seed, "--out", run_directory]
    if recipe != "default":  # naming it would disable the automatic choice of a recipe
        flags += ["--recipe", recipe]
    flags += ["--set", "closing.limit=0"]
    if args.train_samples is not None:
        flags.append(f"train_samples={args.train_samples}")
    _, seconds = run_toughen("train", "--data", args.data, *flags)
    output, _ = run_toughen("eval", run_directory, "--limit", args.limit, "--json")
    result, run = json.loads(output), toughen.Run(run_directory)
    return {
        "run": run_directory.name,
        "model": run.record["recipe"]["model"],
        "train_samples": args.train_samples,
        "steps": run.history[-1]["step"],
        "seconds": seconds,
        "samples": args.limit,
        "clean": 100 * result["clean_accuracy"],
        "robust": 100 * result["robust_accuracy"],
        "warnings": result["warnings"],
    }


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--budgets", nargs="+", type=float, help="in baseline epochs (default: those with targets)"
    )
    budget.add_argument("--seconds", nargs="+", type=float, help="budgets in seconds")
    parser.add_argument("--train-samples", type=int, help="training images (default: all)")
    parser.add_argument("--recipes", nargs="+", default=["default"], choices=RECIPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--limit", type=int, default=10_000, help="test samples for `fast`")
    parser.add_argument(
        "--confirm", type=int, default=1000, help="test samples for pyautoattack, on the first seed"
    )
    return parser


def main() -> int:
    args, targets, device = build_parser().parse_args(), TargetChecker(), choose_device("auto")
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    data = load_data(args.data)
    epoch_seconds = measure_baseline_epoch_seconds(data, device)
    print(f"a baseline epoch takes {epoch_seconds:.0f} s", flush=True)
    for recipe in args.recipes:
        for budget, target_accuracies in select_budgets(args, epoch_seconds).items():
            records = []
            for seed in args.seeds:
                record = {
                    "recipe": recipe,
                    "budget": budget,
                    "seed": seed,
                    "baseline": epoch_seconds,
                }
                record |= train_and_evaluate(args, recipe, budget * epoch_seconds, seed)
                records.append(record)
                print(record, flush=True)
                with RESULTS_PATH.open("a") as file:
                    print(json.dumps(record), file=file)
            if recipe == "default" and target_accuracies:
                for metric, target in zip(("clean", "robust"), target_accuracies, strict=True):
                    accuracy = fmean(record[metric] for record in records)
                    targets.check_at_least(f"{metric} at {budget:g}", accuracy, target)
            if args.confirm:
                run = toughen.Run(RESULTS_DIRECTORY / records[0]["run"])
                compare_with_pyautoattack(
                    run.model, data.test, run.threat, args.confirm, str(device)
                )
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
