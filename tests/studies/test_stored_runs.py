import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_formats import MODEL, STORED

from toughen.cli import main
from toughen.settings.loading import BUILT_IN
from toughen.storage.run_directory import RunDirectory
from toughen.storage.study_directory import StudyDirectory

COMMAND = ["study", "study.toml", "--model", MODEL, "--out", "study"]


@pytest.fixture(autouse=True)
def format_1_files(isolated_environment, trials_in_this_process):
    shutil.unpack_archive(STORED / "format-1.zip")


def test_study_format_1_continues_without_training(monkeypatch):
    monkeypatch.delattr("toughen.training.step.TrainingStep.run")
    directory, table = StudyDirectory("study"), Path("study/table.csv").read_text()
    rows = directory.read_record()["rows"]
    assert main(COMMAND) == 0
    assert Path("study/table.csv").read_text() == table
    monkeypatch.delattr(
        "toughen.studies.stored_runs.plan_training"
    )  # the runs now have an identity
    assert main([*COMMAND, "--set", 'evaluation.attacks=["fgsm"]']) == 0
    assert directory.read_record()["rows"] == rows and len(directory.list_runs()) == 2
    assert "best fgsm" in Path("study/table.csv").read_text()


@pytest.mark.parametrize("change", ["optimizer.lr=0.2", "train_samples=64", "seeds=[1]"])
def test_study_format_1_changed_setting_repeats_runs(change, capsys):
    assert main([*COMMAND, "--estimate", "--set", change]) == 0
    assert "2 trials, 2 to run" in capsys.readouterr().out


def test_study_format_1_removed_setting_repeats_runs(capsys):
    Path("study.toml").write_text(Path("study.toml").read_text().replace("validation.size", "#"))
    assert main([*COMMAND, "--estimate"]) == 0
    assert "2 trials, 2 to run" in capsys.readouterr().out


def test_study_format_1_added_seed_keeps_the_first_release_defaults(monkeypatch):
    Path("retuned.toml").write_text(BUILT_IN["default"].read_text().replace("0.07", "0.03"))
    monkeypatch.setitem(BUILT_IN, "default", Path("retuned.toml"))
    assert main(COMMAND) == 0
    tasks = []
    monkeypatch.setattr(
        "toughen.studies.orchestration.run_trials", lambda new, *_: tasks.extend(new)
    )
    assert main([*COMMAND, "--set", "seeds=[0,1]"]) == 0
    recipes = [task.trial.recipe for task in tasks]
    assert [(recipe.seed, recipe.optimizer.muon_lr) for recipe in recipes] == [(1, 0.07)] * 2
    assert "default settings of toughen 0.1.0" in Path("study/table.md").read_text()


def test_study_format_1_automatic_model_keeps_the_first_release_selection(monkeypatch):
    x = np.random.default_rng(0).integers(256, size=(400, 3, 8, 8), dtype=np.uint8)
    y = np.arange(400) % 2
    np.savez("rgb.npz", x_train=x[:360], y_train=y[:360], x_test=x[360:], y_test=y[360:])
    Path("study.toml").write_text('seeds = [0]\n[settings]\ndataset = "rgb.npz"\nsteps = 8000')
    tasks = []
    monkeypatch.setattr(
        "toughen.studies.orchestration.run_trials", lambda new, *_: tasks.extend(new)
    )
    for directory in ("study", "new"):
        assert main(["study", "study.toml", "--out", directory]) == 0
    assert [task.trial.recipe.model for task in tasks] == ["compact-96", "deep-48"]


def test_study_changed_default_repeats_run(capsys):
    assert main(COMMAND) == 0
    directory = StudyDirectory("study")
    key = directory.list_runs()[0]
    identity = directory.read_run_metadata(key)["identity"]
    identity["settings"]["method.beta"] *= 2
    directory.update_run_metadata(key, identity=identity)
    capsys.readouterr()
    assert main([*COMMAND, "--estimate"]) == 0
    assert "2 trials, 1 to run" in capsys.readouterr().out


def test_study_format_1_label_smoothing_under_method_continues(no_plots, capsys):
    x = np.random.default_rng(0).integers(256, size=(40, 3, 8, 8), dtype=np.uint8)
    y = np.arange(40) % 2
    np.savez("rgb.npz", x_train=x[:32], y_train=y[:32], x_test=x[32:], y_test=y[32:])
    settings = 'dataset = "rgb.npz"\nmodel = "compact-24"\nsteps = 1'
    Path("rgb.toml").write_text(f'evaluation.attacks = ["fgsm"]\n[settings]\n{settings}')
    command = ["study", "rgb.toml", "--out", "rgb"]
    assert main(command) == 0
    study = StudyDirectory("rgb")
    [name] = study.list_runs()
    run = RunDirectory(study.get_run_path(name))
    record = run.read_record()
    assert record["recipe"].pop("loss")["label_smoothing"] == 0.2
    record["recipe"]["small_loss"] = None
    run.write_record(record)
    study.update_run_metadata(name, identity=None)
    run.path.rename(study.get_run_path("format-1-key"))
    capsys.readouterr()
    assert main([*command, "--estimate"]) == 0
    assert ", 0 to run" in capsys.readouterr().out
    assert main([*command, "--estimate", "--set", "loss.label_smoothing=0"]) == 0
    assert ", 1 to run" in capsys.readouterr().out
