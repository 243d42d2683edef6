import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_models import TinyNet

import toughen
from toughen import InputError, Threat

THREAT = Threat(eps=0.05)


def test_train_callback_and_tensorboard_receive_every_epoch(small_train_set):
    records = []
    settings = {"runtime.tensorboard": True}
    run = toughen.train(
        TinyNet(), small_train_set, THREAT, epochs=2, callback=records.append, settings=settings
    )
    logged = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert records == run.history
    assert [event.value for event in logged] == pytest.approx([epoch["loss"] for epoch in records])


def test_train_tensorboard_not_installed_raises_before_training(small_train_set, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"toughen\[tensorboard\]"):
        toughen.train(TinyNet(), small_train_set, THREAT, settings={"runtime.tensorboard": True})
    assert not Path("runs").exists()
