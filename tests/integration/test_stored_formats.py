"""Runs, evaluations and studies in every released format still open."""

import json
import shutil
from pathlib import Path

import pytest
from stored_formats import MODEL, STORED, hash_weight_layout

import toughen
from toughen.reports.study_results import read_study
from toughen.reports.study_table import build_tables
from toughen.reports.tables import render_csv
from toughen.storage.run_directory import FORMAT
from toughen.storage.study_directory import StudyDirectory


@pytest.fixture(autouse=True, params=range(1, FORMAT + 1))
def unpack_stored_files(isolated_environment, request):
    shutil.unpack_archive(STORED / f"format-{request.param}.zip")


def test_evaluate_stored_run_reproduces_stored_accuracies():
    run = toughen.Run("finished", MODEL)
    result = toughen.evaluate(run.model, "sample", run.threat, limit=100)
    assert result.test_set == run.test["test_set"] and run.test["robust_accuracy"] > 0.3
    for name in ("clean_accuracy", "robust_accuracy"):
        assert getattr(result, name) == pytest.approx(run.test[name], abs=0.011)


def test_resume_stored_interrupted_run_matches_finished_run():
    resumed, finished = toughen.resume("stopped", MODEL), toughen.Run("finished")
    losses = [[epoch["loss"] for epoch in run.history] for run in (resumed, finished)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_report_stored_evaluation_shows_its_accuracy():
    robust = toughen.Run("finished").test["robust_accuracy"]
    html = toughen.report("finished/evaluations/closing.json").read_text(encoding="utf-8")
    assert f"{robust:.1%} under attack" in html


def test_build_tables_stored_study_reproduces_stored_csv():
    table = render_csv(build_tables(read_study(StudyDirectory("study")))["table"])
    assert table.splitlines() == Path("study/table.csv").read_text().splitlines()


def test_built_in_models_state_dict_matches_stored_layout():
    layouts = json.loads(Path("layouts.json").read_text())
    assert {name: hash_weight_layout(name) for name in layouts} == layouts
