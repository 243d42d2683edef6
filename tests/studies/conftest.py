from pathlib import Path

import numpy as np
import pytest
from study_helpers import STUDY_TOML

from toughen.training.step import TrainingStep


@pytest.fixture
def study_files(isolated_environment, sample):
    """Write the study s.toml and its dataset toy.npz to the working directory."""
    train, test = sample.train[:112], sample.test[:40]
    arrays = {"x_train": train.inputs, "y_train": train.labels}
    np.savez("toy.npz", **arrays, x_test=test.inputs, y_test=test.labels)
    Path("s.toml").write_text(STUDY_TOML)


@pytest.fixture
def recorded_steps(monkeypatch, trials_in_this_process):
    """A list with an entry for each training step. Trials run in this process, without plots."""
    steps, run_step = [], TrainingStep.run

    def record_step(self, *arguments):
        steps.append(arguments)
        return run_step(self, *arguments)

    monkeypatch.setattr(TrainingStep, "run", record_step)
    monkeypatch.setattr(
        "toughen.reports.curves.draw_curves", lambda directory: directory.curves.touch()
    )
    return steps
