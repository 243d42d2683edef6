from pathlib import Path

import numpy as np
from torch import nn

import toughen
from toughen.cli import main
from toughen.storage.study_directory import StudyDirectory

MODEL = f"{__name__}:build_channels_last_model"


def build_channels_last_model():
    return nn.Sequential(nn.Linear(3, 1), nn.Flatten(), nn.Linear(64, 2))


def test_study_channels_last_model_trains_on_stored_layout(trials_in_this_process, monkeypatch):
    monkeypatch.setattr(
        "toughen.reports.curves.draw_curves", lambda directory: directory.curves.touch()
    )
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), dtype=np.uint8)
    np.savez("data.npz", x=images, y=np.arange(60) % 2)
    settings = f'dataset = "data.npz"\nmodel = "{MODEL}"\nepochs = 1'
    Path("s.toml").write_text(f'evaluation.attacks = ["fgsm"]\n[settings]\n{settings}')
    assert main(["study", "s.toml", "--model", MODEL, "--out", "out"]) == 0
    [key] = (directory := StudyDirectory("out")).list_runs()
    assert toughen.Run(directory.get_run_path(key)).record["data"]["shape"] == [8, 8, 3]
