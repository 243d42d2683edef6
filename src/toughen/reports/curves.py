"""A run's curves.png: validation accuracy and training loss by epoch."""

from matplotlib import style
from matplotlib.figure import Figure

from toughen.reports.plots import draw_epoch_metric, draw_run_accuracies
from toughen.reports.text import describe_guard_changes
from toughen.storage.files import atomic_write
from toughen.storage.run_directory import RunDirectory


@style.context("default")  # the caller's rcParams must not affect the figure
def draw_curves(directory: RunDirectory) -> None:
    """Write curves.png from the records in `directory`."""
    record, metrics = directory.read_record(), directory.read_metrics()
    recipe = record["recipe"]
    title = f"{recipe['method']['name']}, {recipe['model']}, {record['data']['name']}"
    if guard_warning := describe_guard_changes(record):
        title += f"\n{guard_warning}"
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.88, wspace=0.25)
    figure.suptitle(title, parse_math=False, fontsize="medium")
    accuracy_axes, loss_axes = figure.subplots(1, 2, sharex=True)
    draw_run_accuracies(accuracy_axes, record, metrics)
    draw_epoch_metric(loss_axes, [metrics["epochs"]], "loss", color="black")
    for axes, label in ((accuracy_axes, "validation accuracy"), (loss_axes, "training loss")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    with atomic_write(directory.curves) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=130)
