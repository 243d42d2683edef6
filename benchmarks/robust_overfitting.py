"""Robust overfitting on a CIFAR-10 subset with and without remedies, and the remedies' cost.

    python benchmarks/robust_overfitting.py CIFAR10_DIRECTORY [--arms ...]

The recipe is `overfitting`. The best epoch is selected on 1,000 other training images. `fast`
evaluates the best and the last epoch on the same test images.
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from common import TargetChecker, make_train_function, measure_seconds
from torch import nn

import toughen
from toughen.data import DatasetSplits, load_data
from toughen.runtime.allocator import retain_freed_memory
from toughen.settings.loading import RecipeRequest
from toughen.training.plan import plan_training

TEST_SAMPLE_COUNT, REMEDY_START_FRACTION, TIMED_STEP_COUNT = 2000, 0.25, 7
ARMS: dict[str, dict[str, dict[str, Any]]] = {
    "none": {},
    "rofg-as": {"rofg-as": {}},
    "rofg-as-redo": {"rofg-as": {"attack": "redo"}},
    "rofg-da": {"rofg-da": {}},
    "awp": {"awp": {}},
}
MAX_RELATIVE_COSTS = {"rofg-as": 1.4, "rofg-da": 3}


def build_settings(arm: str, start_fraction: float) -> dict[str, Any]:
    remedies = {name: options | {"start": start_fraction} for name, options in ARMS[arm].items()}
    return {"remedy": remedies, "closing.limit": 0}


def measure_relative_cost(arm: str, model: nn.Module, data: DatasetSplits) -> float:
    """Return the median time of the arm's step divided by that of a step with no remedy."""
    # A negligible learning rate keeps the weights of both trainers equal to `model`'s.
    frozen = {"optimizer": {"lr": 1e-9, "muon_lr": 1e-9}}
    remedy_request = RecipeRequest("overfitting", build_settings(arm, 0) | frozen)
    baseline_request = RecipeRequest("overfitting", build_settings("none", 0) | frozen)
    train_with_remedy = make_train_function(remedy_request, data, model)
    train_baseline = make_train_function(baseline_request, data, model)
    train_indices = plan_training(baseline_request, data).train_indices
    with retain_freed_memory():
        return median(
            measure_seconds(train_with_remedy, indices) / measure_seconds(train_baseline, indices)
            for indices in train_indices.split(128)[:TIMED_STEP_COUNT]
        )


def run_arm(arm: str, data: DatasetSplits, run_directory: Path, targets: TargetChecker) -> float:
    """Return the robust accuracy of the best epoch minus that of the last, in points."""
    run = toughen.train(
        None,
        data,
        recipe="overfitting",
        settings=build_settings(arm, REMEDY_START_FRACTION),
        out=run_directory,
        progress=False,
    )
    results = {}
    for which in ("best", "last"):
        model = run.load_model(which)
        results[which] = toughen.evaluate(model, data, limit=TEST_SAMPLE_COUNT, progress=False)
    gap_points = 100 * (results["best"].robust_accuracy - results["last"].robust_accuracy)
    print(
        f"{arm}: best epoch {run.best_epoch};",
        *(
            f"{which} {result.clean_accuracy:.2%} clean, {result.robust_accuracy:.2%} robust;"
            for which, result in results.items()
        ),
        f"gap {gap_points:.2f}; validation PGD-10",
        *(f"{epoch['pgd_accuracy']:.1%}" for epoch in run.history if "pgd_accuracy" in epoch),
    )
    if arm != "none":
        # The last epoch has the most small-loss samples, so its steps cost the most.
        cost = measure_relative_cost(arm, run.load_model("last"), data)
        small_loss_fraction = run.history[-1]["small_loss_share"]
        print(f"  a step costs {cost:.2f} of pgd's; {small_loss_fraction:.0%} small-loss samples")
        if arm in MAX_RELATIVE_COSTS:
            targets.check_at_most("  relative cost", cost, MAX_RELATIVE_COSTS[arm])
    return gap_points


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=ARMS)
    args, targets = parser.parse_args(), TargetChecker()
    data = load_data(args.data)
    with TemporaryDirectory() as directory:
        gaps = {arm: run_arm(arm, data, Path(directory, arm), targets) for arm in args.arms}
    if {"none", "rofg-as"} <= gaps.keys():
        targets.check_at_most("gap with rofg-as", gaps["rofg-as"], gaps["none"] / 2)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
