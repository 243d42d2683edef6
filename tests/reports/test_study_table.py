from report_fixtures import make_run, make_runs, make_study

from toughen.reports.study_table import build_tables
from toughen.reports.tables import render_csv


def test_build_tables_evaluation_warning_becomes_note():
    study = make_study(a=[make_run({"fast": 0.5}, warnings=["some were left out"])])
    assert "Warning for a: some were left out." in build_tables(study)["table"].notes


def test_build_tables_guard_event_is_counted_and_noted():
    study = make_study(a=make_runs(0.5, 0.5), b=make_runs(0.5, 0.5))
    study.rows[0].runs[1].record["guard_events"].append({"step": 10})
    table = build_tables(study)["table"]
    assert [row["runs"] for row in table.rows] == ["1 altered by the guard", ""]
    notes = [note for note in table.notes if "guard" in note]
    assert notes == ["Warning for a: the guard altered this run, so it is not pure atss."]


def test_build_tables_outlier_seed_lists_every_seed():
    study = make_study(a=make_runs(0.15, 0.0, 0.16), b=make_runs(0.15, 0.16, 0.17))
    notes = [note for note in build_tables(study)["table"].notes if "disagree" in note]
    assert notes == ["The seeds of a disagree: 15.00, 0.00, 16.00 under fast (best epoch)."]


def test_build_tables_numeric_label_in_note_follows_its_column():
    study = make_study(**{"0.5": [make_run({"fast": 0.5}, warnings=["cause"])]})
    [column] = study.rows[0].labels
    assert f"Warning for {column} 0.5: cause." in build_tables(study)["table"].notes


def test_build_tables_unreliable_run_makes_its_row_an_upper_bound():
    masked = make_run({"pgd-10": 0.9, "fast": 0.8}, reliable=False)
    masked.evaluations["best"]["pgd-10"]["reliable"] = True
    table = build_tables(make_study(a=[masked, make_run({"pgd-10": 0.7, "fast": 0.6})]))["table"]
    assert table.text_rows[1][2:4] == ["at most 80.00 (unreliable)", "at most 70.00 (unreliable)"]
    assert ",at most 70.00 (unreliable),," in render_csv(table)
