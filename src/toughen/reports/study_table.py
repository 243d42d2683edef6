"""A study's tables: means and standard deviations over seeds, with their caveats."""

from collections.abc import Iterator
from itertools import product

from toughen.attacks import ENSEMBLES
from toughen.reports.findings import SINGLE_ATTACK_CAUTION, UNRELIABLE_CAUTION
from toughen.reports.study_results import RowResults, StudyResults
from toughen.reports.tables import MeanStd, Table, TableRow
from toughen.reports.text import describe_guard_changes, format_sentence

# In percentage points. A wider range, as when one seed overfits catastrophically, gets a note.
MAX_SEED_RANGE = 5


def build_tables(study: StudyResults) -> dict[str, Table]:
    """Return the accuracy table and, if the study has one, the perturbation table, by file stem."""
    title = study.record["title"]
    accuracy_rows = [_build_accuracy_row(study, row) for row in study.rows]
    tables = {"table": Table(title, accuracy_rows, list(_list_accuracy_notes(study)))}
    if labels := study.record["evaluations"]["perturbations"]:
        rows = [_build_perturbation_row(row, label) for row in study.rows for label in labels]
        notes = [
            "Each perturbation is a training method's attack, on the best checkpoint and "
            + _describe_scope(study),
            "The success rate includes clean errors. Some methods exceed eps, as their largest "
            "change shows, so these rates do not measure robustness.",
        ]
        tables["perturbations"] = Table(f"{title}: perturbations", rows, notes)
    return tables


def _build_accuracy_row(study: StudyResults, row: RowResults) -> TableRow:
    cells: TableRow = {}
    for checkpoint in study.checkpoints:
        prefix = "" if study.checkpoints == ["best"] else f"{checkpoint} "
        cells[f"{prefix}clean"] = row.compute_clean_percent(checkpoint, study.primary_attack)
        for attack in study.attacks:
            cells[prefix + attack] = row.compute_robust_percent(checkpoint, attack)
    if len(study.checkpoints) == 2:
        cells["gap"] = row.compute_gap(study.primary_attack)
    cells["minutes"] = row.minutes
    cells["GB"] = MeanStd(max((run.peak_bytes / 1e9 for run in row.runs), default=None), digits=1)
    if any(other_row.status for other_row in study.rows):
        cells["runs"] = row.status
    # A setting such as `minutes` may have the name of a result column.
    labels = {f"{name} (set)" if name in cells else name: text for name, text in row.labels.items()}
    return {**labels, **cells}


def _build_perturbation_row(row: RowResults, label: str) -> TableRow:
    records = [run.perturbations[label] for run in row.runs]
    success_rates = [100 * (1 - record["accuracy"]) for record in records]
    mean_changes = [255 * record["mean_change"] for record in records]
    largest_changes = [255 * record["largest_change"] for record in records]
    return {
        **row.labels,
        "perturbation": label,
        "success, %": MeanStd.from_values(success_rates),
        "mean change x 255": MeanStd.from_values(mean_changes, digits=3),
        "largest change x 255": MeanStd.from_values(largest_changes, digits=3),
    }


def _describe_scope(study: StudyResults) -> str:
    """Return the end of a sentence that names the test samples and the number of seeds."""
    sample_counts = {
        run.evaluations[study.primary_checkpoint][study.primary_attack]["samples"]
        for run in study.runs
    }
    samples = " or ".join(f"{count:,}" for count in sorted(sample_counts)) or "the"
    scope = f"{samples} test samples"
    groups = study.comparable_rows
    if len(groups) == 1:
        scope += f" of {groups[0][0].data_and_threat}"
    seed_count = len(study.record["seeds"])
    if seed_count == 1:
        return f"{scope}; one seed."
    return f"{scope}; mean and standard deviation over {seed_count} seeds."


def _list_accuracy_notes(study: StudyResults) -> Iterator[str]:
    sentences = [f"Accuracy in percent on {_describe_scope(study)}"]
    if "best" in study.checkpoints:
        sentences.append("The best epoch is selected on validation data.")
    sentences.append("Minutes and peak memory cover training and validation.")
    yield " ".join(sentences)
    if len(study.checkpoints) == 2:
        yield f"The gap is best minus last under {study.primary_attack}."
    if study.primary_attack not in ENSEMBLES:
        yield format_sentence(SINGLE_ATTACK_CAUTION)
    if not all(run.is_reliable for run in study.runs):
        yield f"An unreliable accuracy is {UNRELIABLE_CAUTION}. The warnings give the cause."
    if changes := study.record["changes"]:
        yield f"Run with: {'; '.join(changes)}."
    for row in study.rows:
        yield from _list_seed_disagreements(study, row)
        yield from _list_warnings(study, row)
    for row in study.rows:
        if row.errors:
            yield f"{row.name} failed: {row.errors[0]}"


def _list_seed_disagreements(study: StudyResults, row: RowResults) -> Iterator[str]:
    attack = study.primary_attack
    for checkpoint in study.checkpoints:
        evaluations = row.list_evaluations(checkpoint, attack)
        percentages = [100 * evaluation["robust_accuracy"] for evaluation in evaluations]
        if percentages and round(max(percentages) - min(percentages), 2) > MAX_SEED_RANGE:
            values = ", ".join(f"{percentage:.2f}" for percentage in percentages)
            yield f"The seeds of {row.name} disagree: {values} under {attack} ({checkpoint} epoch)."


def _list_warnings(study: StudyResults, row: RowResults) -> Iterator[str]:
    warnings = [describe_guard_changes(run.record) for run in row.runs]
    for checkpoint, attack in product(study.checkpoints, study.attacks):
        is_primary = (checkpoint, attack) == (study.primary_checkpoint, study.primary_attack)
        for evaluation in row.list_evaluations(checkpoint, attack):
            if is_primary or not evaluation["reliable"]:
                warnings += evaluation["warnings"]
    for warning in dict.fromkeys(filter(None, warnings)):
        yield f"Warning for {row.name}: {warning}."
