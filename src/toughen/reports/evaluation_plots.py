"""Plots of evaluations: accuracy by radius, by class and by model."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from toughen.evaluation.result import compute_wilson_interval
from toughen.reports.axes import add_legend_below, create_axes, escape_label
from toughen.reports.threat_text import format_eps, get_eps_denominator
from toughen.storage.records import AccuracyRecord, EvaluationRecord

MAX_PLOTTED_CLASSES = 20
MAX_RADIUS_TICKS = 6
# The minimum-radius curve has a long tail. It is plotted down to this fraction of its start.
MIN_PLOTTED_CURVE_FRACTION = 0.05


def has_curve(evaluation: EvaluationRecord) -> bool:
    """Return whether `evaluation` measured the accuracy at more than one radius."""
    return "min_radius" in evaluation or bool(evaluation["curve"])


def plot_accuracy_by_eps(evaluations: Mapping[str, EvaluationRecord]) -> Axes:
    """Plot one curve for each name. The evaluations share their threat and their samples."""
    first = next(iter(evaluations.values()))
    threat, denominator = first["threat"], get_eps_denominator(first)
    y_label = f"accuracy, {first['samples']:,} samples"
    if not first["reliable"]:
        y_label += "\n(unreliable upper bound)"
    axes = create_axes(f"radius (eps, {threat['norm']})", y_label)
    max_eps = max(_draw_curve(axes, each, name) for name, each in evaluations.items())
    max_eps = max(max_eps, threat["eps"]) or 1
    axes.axvline(threat["eps"], color="gray", linestyle=":")
    key = f"dotted: eps {format_eps(first, threat['eps'])}"
    if axes.collections:
        key += "; shaded: 95% interval"
    axes.set_title(key, loc="right", fontsize="small")
    requested_radii = [point["eps"] for point in first["curve"]]
    is_measured = "min_radius" in first or len(requested_radii) > MAX_RADIUS_TICKS
    if is_measured:
        numerators = MaxNLocator(MAX_RADIUS_TICKS).tick_values(0, max_eps * denominator)
        axes.set_xticks([numerator / denominator for numerator in numerators])
    else:
        axes.set_xticks([0, *requested_radii])
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda eps, _: format_eps(first, eps, is_measured))
    )
    axes.set(xlim=(0, 1.04 * max_eps), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if any(evaluations):
        add_legend_below(axes)
    return axes


def plot_accuracy_by_class(evaluation: EvaluationRecord) -> Axes:
    """Plot the clean and robust accuracies of the least robust classes."""
    ranked = sorted(evaluation["per_class"].items(), key=lambda item: item[1]["robust_accuracy"])
    robust_label = "robust" if evaluation["reliable"] else "robust (unreliable upper bound)"
    return plot_accuracies(dict(ranked[:MAX_PLOTTED_CLASSES]), robust_label)


def plot_accuracies(results: Mapping[str, AccuracyRecord], robust_label: str = "robust") -> Axes:
    """Plot a bar for each name, with the robust accuracy in front of the clean accuracy."""
    positions = range(len(results))
    axes = create_axes("accuracy", "", height=max(2.4, 1.2 + 0.22 * len(results)))
    clean = [result["clean_accuracy"] for result in results.values()]
    robust = [result["robust_accuracy"] for result in results.values()]
    axes.barh(positions, clean, color="#c6dbef", label="clean")
    axes.barh(positions, robust, color="C0", label=robust_label)
    axes.set_yticks(positions, [escape_label(name, max_length=28) for name in results])
    axes.set(xlim=(0, 1), ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
    return axes


def _draw_curve(axes: Axes, evaluation: EvaluationRecord, name: str) -> float:
    """Draw the minimum-radius curve, or else the requested radii. Return the last eps to show."""
    is_stepwise = "min_radius" in evaluation
    points = evaluation["min_radius"]["curve"] if is_stepwise else evaluation["curve"]
    accuracies = {0.0: evaluation["clean_accuracy"]}
    accuracies |= {point["eps"]: point["robust_accuracy"] for point in points}
    radii, values, label = list(accuracies), list(accuracies.values()), escape_label(name)
    if not is_stepwise:
        axes.plot(radii, values, marker="o", label=label)
        return radii[-1]
    [line] = axes.step(radii, values, where="post", label=label)
    if evaluation["reliable"]:
        sample_count = evaluation.get("effective_samples", evaluation["samples"])
        intervals = [compute_wilson_interval(value, sample_count) for value in values]
        lows, highs = zip(*intervals, strict=True)
        axes.fill_between(radii, lows, highs, step="post", color=line.get_color(), alpha=0.15, lw=0)
    min_accuracy = MIN_PLOTTED_CURVE_FRACTION * values[0]
    return next((eps for eps in radii if accuracies[eps] <= min_accuracy), radii[-1])
