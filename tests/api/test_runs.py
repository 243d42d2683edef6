import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import toughen
from toughen import InputError, Threat
from toughen.cli import main
from toughen.methods import FGSM, METHODS

THREAT = Threat(eps=0.05)


def build_model(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(4, 16), activation(), nn.Linear(16, 2))


def build_edited_model():
    return build_model(nn.GELU)


def make_data(count):
    x = torch.rand(count, 4)
    return x, (x[:, 0] > x[:, 1]).long()


def train_stopped_run(data, **options):
    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toughen.train(
            build_model(), data, THREAT, epochs=2, out="run", callback=interrupt, **options
        )


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(
        "toughen.reports.curves.draw_curves", lambda directory: directory.curves.touch()
    )


def test_run_edited_model_code_fails_in_every_command(capsys):
    data = make_data(100)
    toughen.train(build_model(), data, THREAT, epochs=1, out="run")
    assert isinstance(toughen.load("run", build_model)[1], nn.ReLU)
    for call in (toughen.load, toughen.export, lambda *given: toughen.report(*given, data=data)):
        with pytest.raises(InputError, match="restore the model's code"):
            call("run", build_edited_model())
    assert main(["eval", "run", "--model", f"{__name__}:build_edited_model"]) == 2
    assert "restore the model's code" in capsys.readouterr().err
    assert not Path("run/evaluations").exists()


def test_resume_edited_model_code_raises_input_error():
    train_stopped_run(data := make_data(100))
    with pytest.raises(InputError, match="restore the model's code"):
        toughen.resume("run", build_edited_model(), data=data)
    assert toughen.resume("run", build_model(), data=data).finished


def test_resume_edited_method_code_raises_input_error(monkeypatch):
    @dataclass(frozen=True)
    class Original(FGSM):
        pass

    @dataclass(frozen=True)
    class Edited(FGSM):
        def perturb(self, model, x, y):
            return x

    monkeypatch.setitem(METHODS, "custom", Original)
    train_stopped_run(data := make_data(100), method="custom")
    monkeypatch.setitem(METHODS, "custom", Edited)
    with pytest.raises(InputError, match="the code of custom has changed"):
        toughen.resume("run", build_model(), data=data)


def test_resume_missing_or_changed_test_split_raises_input_error():
    data, test = make_data(100), make_data(30)
    train_stopped_run(data, test=test, settings={"closing.attacks": "fgsm"})
    with pytest.raises(InputError, match="has none; pass it again as test="):
        toughen.resume("run", build_model(), data=data)
    with pytest.raises(InputError, match="restore the original test split"):
        toughen.resume("run", build_model(), data=data, test=(test[0], 1 - test[1]))
    assert toughen.resume("run", build_model(), data=data, test=test).test["samples"] == 30


def test_load_randomized_model_is_accepted():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    toughen.train(build_model(Noise), make_data(100), THREAT, epochs=1, out="run")
    assert isinstance(toughen.load("run", build_model(Noise))[1], Noise)


def test_run_model_after_module_and_directory_change_is_trained_model():
    model, (x, y) = build_model(), make_data(100)
    trained = toughen.train(model, (x, y), THREAT, epochs=1, out="run")
    opened, expected = toughen.Run("run", model), toughen.load("run", model)(x)
    model[1] = nn.Sigmoid()
    os.chdir("run")
    assert torch.equal(trained.model(x), expected) and torch.equal(opened.model(x), expected)


def test_run_missing_key_in_record_error_names_it():
    toughen.train(build_model(), make_data(100), THREAT, epochs=1, out="run")
    path = Path("run/run.json")
    original = path.read_text()
    for *parents, key in (["guard_events"], ["data", "shape"], ["recipe", "threat", "eps"]):
        table = record = json.loads(original)
        for name in parents:
            table = table[name]
        del table[key]
        path.write_text(json.dumps(record))
        with pytest.raises(InputError, match=f"'{'.'.join([*parents, key])}' is missing"):
            toughen.Run("run")


def test_run_macos_metadata_files_are_ignored():
    Path("run").mkdir()
    Path("run/.DS_Store").touch()
    options = {"test": make_data(30), "settings": {"closing.attacks": "fgsm"}}
    run = toughen.train(build_model(), make_data(100), THREAT, epochs=1, out="run", **options)
    Path("run/evaluations/._closing.json").write_bytes(b"\x00\x05\x16\x07\xff")
    page = toughen.report("run", samples=0).read_text(encoding="utf-8")
    assert f"{run.test['robust_accuracy']:.1%} under attack" in page


def test_train_model_with_other_bounds_inherits_them():
    x, y = make_data(100)
    first = toughen.train(build_model(), (255 * x, y), Threat(eps=8, bounds=(0, 255)), epochs=1)
    second = toughen.train(first.model, (255 * x, y), epochs=1, settings={"threat.eps": 8})
    assert second.threat.bounds == (0, 255)
