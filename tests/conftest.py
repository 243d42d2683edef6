import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from toy_models import TinyNet

import toughen
from toughen.data import load_data
from toughen.studies import runner, worker

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=["too_slow"]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def trials_in_this_process(monkeypatch):
    """Run a study's trials without worker processes, so that they see patched attributes."""

    def start_worker(task, device):
        worker.run_task(task, device)
        return SimpleNamespace(sentinel=task.trial.key, exitcode=0, join=lambda: None)

    monkeypatch.setattr(runner, "start_worker", start_worker)
    monkeypatch.setattr(runner, "wait", list)


@pytest.fixture(scope="session")
def real_data():
    if "TOUGHEN_TEST_DATA" not in os.environ:
        pytest.skip("TOUGHEN_TEST_DATA is not set")
    return Path(os.environ["TOUGHEN_TEST_DATA"])


@pytest.fixture(scope="session")
def sample():
    return load_data("sample")


@pytest.fixture(scope="session")
def small_train_set(sample):
    return sample.train.inputs[:300], sample.train.labels[:300]


@pytest.fixture(scope="session")
def evaluation_batch(sample):
    return sample.test.inputs[:60] / 255, sample.test.labels[:60]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    torch.manual_seed(0)
    run_directory = tmp_path_factory.mktemp("runs") / "tiny"
    overrides = {"closing.limit": 50}
    return toughen.train(
        TinyNet(), "sample", epochs=3, settings=overrides, out=run_directory, progress=False
    )


@pytest.fixture
def robust_model(trained_run):
    """A new copy of a small model with nonzero robust accuracy at eps 0.1."""
    return trained_run.load_model("best")


@pytest.fixture
def no_plots(monkeypatch):
    """Write an empty curves.png, since plotting takes longer than training a toy model."""
    monkeypatch.setattr(
        "toughen.reports.curves.draw_curves", lambda directory: directory.curves.touch()
    )
