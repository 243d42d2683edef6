"""Compare the default recipe with the papers' recipes, from the results of time_to_robustness.py.

    python benchmarks/baseline_comparison.py [--plot FILE]

Every point is a complete run with its own schedule, so nothing is interpolated between points.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from common import TargetChecker
from matplotlib.figure import Figure
from time_to_robustness import RESULTS_PATH


class Point(NamedTuple):
    """The mean over the seeds of one recipe at one budget."""

    recipe: str
    budget: float  # in baseline epochs
    duration: float  # as measured, in baseline epochs
    clean: float
    robust: float


def read_points(path: Path) -> list[Point]:
    """Return the points of the runs that trained on all of CIFAR-10."""
    records_by_seed = defaultdict(dict)
    for record in map(json.loads, path.read_text().splitlines()):
        if record.get("train_samples") is None:
            # A repeated run replaces the earlier one.
            records_by_seed[record["recipe"], record["budget"]][record["seed"]] = record
    return [
        Point(
            recipe=recipe,
            budget=budget,
            duration=fmean(record["seconds"] / record["baseline"] for record in records.values()),
            clean=fmean(record["clean"] for record in records.values()),
            robust=fmean(record["robust"] for record in records.values()),
        )
        for (recipe, budget), records in sorted(records_by_seed.items())
    ]


def plot_points(points: list[Point], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    budgets = sorted({point.budget for point in points})
    recipes = dict.fromkeys(point.recipe for point in points)
    for axes, metric in zip(figure.subplots(1, 2), ("robust", "clean"), strict=True):
        for recipe, marker in zip(recipes, "sov^", strict=False):
            series = [point for point in points if point.recipe == recipe]
            durations = [point.duration for point in series]
            accuracies = [getattr(point, metric) for point in series]
            axes.plot(durations, accuracies, marker=marker, label=recipe)
        axes.set_xscale("log")
        axes.set(xlabel="wall time, in baseline epochs", ylabel=f"{metric} accuracy, %")
        axes.set_xticks(budgets, [f"{budget:.2g}" for budget in budgets])
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RESULTS_PATH.with_suffix(".png"))
    args, targets, points = parser.parse_args(), TargetChecker(), read_points(RESULTS_PATH)
    default_points = [point for point in points if point.recipe == "default"]
    baseline_points = [point for point in points if point.recipe != "default"]
    if not baseline_points:
        sys.exit(f"{RESULTS_PATH} has no baseline run; run time_to_robustness.py with --recipes")
    plot_points(points, args.plot)
    for budget in sorted({point.budget for point in baseline_points}):
        candidates = [point for point in baseline_points if point.budget == budget]
        best = max(candidates, key=lambda point: point.robust)
        durations = [point.duration for point in default_points if point.robust >= best.robust]
        label = f"fraction of {best.recipe}'s time at {budget:g} to reach its {best.robust:.1f}%"
        targets.check_at_most(label, min(durations, default=math.inf) / best.duration, 0.5)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
