"""Self-contained HTML reports of runs, evaluations and studies."""

from toughen.reports import evaluation_plots, plots
from toughen.reports.examples import (
    PerturbationComparison,
    ReportSamples,
    render_example,
)
from toughen.reports.features import render_feature_example, tabulate_feature_changes
from toughen.reports.findings import describe_attacks
from toughen.reports.page import CAPTIONS, HtmlReport
from toughen.reports.primary_evaluation import list_own_evaluations, select_primary_evaluation
from toughen.reports.provenance import describe_provenance
from toughen.reports.study_results import RowResults, StudyResults
from toughen.reports.study_table import build_tables
from toughen.reports.summary import summarize_run, summarize_study
from toughen.reports.tables import MeanStd, Table, TableRow
from toughen.reports.text import describe_run_settings
from toughen.reports.threat_text import describe_threat, format_eps
from toughen.reports.verdict import build_verdict
from toughen.storage.records import AccuracyRecord, EvaluationRecord
from toughen.storage.run_directory import RunDirectory
from toughen.threat import Threat

MAX_ROWS_PER_FIGURE = 10
MAX_TABLE_EXAMPLES = 3


def build_evaluation_report(
    title: str, evaluation: EvaluationRecord, samples: ReportSamples
) -> HtmlReport:
    """Return the report of a single evaluation, with the adversarial examples in `samples`."""
    report = HtmlReport(title=title)
    _add_examples(report, samples)
    _add_evaluation(report, evaluation, curve_evaluation=evaluation)
    return report


def build_run_report(directory: RunDirectory, samples: ReportSamples) -> HtmlReport:
    """Return the report of a run.

    Args:
        directory: A run that has a best epoch.
        samples: The samples that were attacked for this report.
    """
    record, metrics = directory.read_record(), directory.read_metrics()
    stored, own_evaluations = directory.read_evaluations(), list_own_evaluations(directory)
    primary = select_primary_evaluation(own_evaluations) or samples.evaluation
    report = HtmlReport(
        title=directory.path.resolve().name,
        summary=summarize_run(record, metrics, primary, stored.get("before")),
    )
    _add_examples(report, samples)
    if primary:
        if samples.evaluation:  # older records lack these, which explain the radius
            primary.setdefault("input_kind", samples.evaluation["input_kind"])
            primary.setdefault("input_shape", samples.evaluation["input_shape"])
        candidates = [*own_evaluations, samples.curve_evaluation or primary]
        curves = list(filter(evaluation_plots.has_curve, candidates))
        curve_evaluation = max(
            curves, key=lambda each: (each["samples"], "min_radius" in each), default=primary
        )
        _add_evaluation(report, primary, curve_evaluation)
        if not curves:
            report.summary.append(
                "For the accuracy at other radii, run toughen eval --min-radius on this run (with "
                "--model if it is a custom one), and write the report again."
            )
    report.figures |= plots.plot_run(record, metrics)
    if stored:
        rows = [_build_evaluation_row(evaluation) for evaluation in stored.values()]
        report.tables.append(Table("All evaluations", rows))
    report.details["Training settings"] = describe_run_settings(record)
    return report


def build_study_report(
    study: StudyResults, comparison: PerturbationComparison | None = None
) -> HtmlReport:
    """Return the report of a study, with the images in `comparison` if there is one."""
    report = HtmlReport(
        title=study.record["title"],
        summary=summarize_study(study),
        tables=list(build_tables(study).values()),
        has_tables_first=True,
    )
    if comparison:
        report.figures["examples"] = plots.plot_perturbations(comparison)
    study = study.select_training_rows()
    for number, (caption_suffix, rows) in enumerate(_group_rows_for_plots(study), start=1):
        for kind, axes in plots.plot_comparison(study, rows).items():
            name = kind if number == 1 else f"{kind}-{number}"
            report.figures[name] = axes
            report.captions[name] = CAPTIONS[kind] + caption_suffix
    for number, row in enumerate(study.rows, start=1):
        if row.runs:
            report.figures[f"row-{number}"] = plots.plot_seeds(row)
            report.captions[f"row-{number}"] = _describe_row(row)
    return report


def _describe_row(row: RowResults) -> str:
    details = ["one line per seed"] if len(row.runs) > 1 else []
    if row.status:
        details.append(row.status)
    return f"{row.name} ({'; '.join(details)})" if details else row.name


def _group_rows_for_plots(study: StudyResults) -> list[tuple[str, list[RowResults]]]:
    """Group rows by data, threat and model, and return each group with its caption suffix.

    If no two rows share all three, the rows form one group. Groups too large to read are dropped.
    """
    groups = []
    for rows in study.comparable_rows:
        rows_by_model: dict[str, list[RowResults]] = {}
        for row in rows:
            rows_by_model.setdefault(row.runs[0].record["recipe"]["model"], []).append(row)
        for model, model_rows in rows_by_model.items():
            groups.append((f": {model}, {rows[0].training_data_and_threat}", model_rows))
    if all(len(rows) == 1 for _, rows in groups):
        groups = [("", [rows[0] for _, rows in groups])]
    return [(suffix, rows) for suffix, rows in groups if 0 < len(rows) <= MAX_ROWS_PER_FIGURE]


def _add_examples(report: HtmlReport, samples: ReportSamples) -> None:
    report.example_note = samples.note
    if not samples.pairs:
        return
    assert samples.evaluation is not None
    threat = Threat.from_mapping(samples.evaluation["threat"])
    if names := samples.feature_names:
        report.examples = [
            render_feature_example(pair, names, threat)
            for pair in samples.shown_pairs[:MAX_TABLE_EXAMPLES]
        ]
        report.feature_table = tabulate_feature_changes(samples.pairs, names, threat)
        return
    for pair in samples.shown_pairs:
        if example := render_example(pair, threat, samples.sample_rate):
            report.examples.append(example)
    if not report.examples:
        report.example_note = "Only images, video, audio and tables can be shown."


def _add_evaluation(
    report: HtmlReport, evaluation: EvaluationRecord, curve_evaluation: EvaluationRecord
) -> None:
    is_reliable = evaluation["reliable"]
    report.verdict = build_verdict(evaluation)
    report.details["Provenance"] = describe_provenance(evaluation)
    if evaluation_plots.has_curve(curve_evaluation):
        # A smaller evaluation can miss the fault that made the main one unreliable.
        curve_evaluation = curve_evaluation.copy()
        curve_evaluation["reliable"] &= is_reliable
        report.figures["eps"] = evaluation_plots.plot_accuracy_by_eps({"": curve_evaluation})
        if curve_evaluation["attacks"] != evaluation["attacks"]:
            report.captions["eps"] += f", under {curve_evaluation['attacks']}"
    report.figures["classes"] = evaluation_plots.plot_accuracy_by_class(evaluation)
    eps_rows: list[TableRow] = [
        {
            "eps": format_eps(evaluation, point["eps"]),
            "robust, %": MeanStd(100 * point["robust_accuracy"], is_reliable=is_reliable),
        }
        for point in evaluation["curve"]
    ]
    class_rows: list[TableRow] = [
        {"class": name, **_build_accuracy_cells(accuracies, is_reliable)}
        for name, accuracies in evaluation["per_class"].items()
    ]
    attack_rows: list[TableRow] = [
        {"after": name, "robust, %": MeanStd(100 * accuracy, is_reliable=is_reliable)}
        for name, accuracy in evaluation["accuracy_after"].items()
    ]
    tables = {"By radius": eps_rows, "By class": class_rows, "By attack, cumulative": attack_rows}
    report.tables += [Table(title, rows) for title, rows in tables.items() if rows]


def _build_evaluation_row(evaluation: EvaluationRecord) -> TableRow:
    weights = evaluation["checkpoint"] or "before training"
    if "epoch" in evaluation:
        weights += f", epoch {evaluation['epoch']}"
    data = evaluation["data"]
    if "split" in evaluation:
        data += f", split {evaluation['split']}"
    return {
        "weights": weights,
        "data": data,
        "attacks": describe_attacks(evaluation),
        "threat": describe_threat(evaluation),
        **_build_accuracy_cells(evaluation, evaluation["reliable"]),
    }


def _build_accuracy_cells(accuracies: AccuracyRecord, is_reliable: bool) -> TableRow:
    return {
        "samples": MeanStd(accuracies["samples"], digits=0),
        "clean, %": MeanStd(100 * accuracies["clean_accuracy"]),
        "robust, %": MeanStd(100 * accuracies["robust_accuracy"], is_reliable=is_reliable),
    }
