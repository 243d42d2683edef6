import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from data_fixtures import (
    make_padded_clips,
    make_tone,
    write_audio,
)
from moving_digits import write_video_dataset
from torch import nn

import toughen
from toughen import Threat
from toughen.cli import main
from toughen.methods import METHODS

pytestmark = pytest.mark.usefixtures("no_plots")

DEFAULT_FORMAT_COUNT = 3 if find_spec("onnxruntime") else 2


class PaddingMonitor(nn.Module):
    """Records the largest amplitude in the positions that are padding in every clip."""

    max_amplitude = 0.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(900, 4)

    def forward(self, x):
        PaddingMonitor.max_amplitude = max(
            PaddingMonitor.max_amplitude, float(x.detach()[:, 800:].abs().max())
        )
        return self.layer(x)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("natural", "liet")])
def test_train_padded_threat_does_not_perturb_padding(method, padded, monkeypatch):
    monkeypatch.setattr(PaddingMonitor, "max_amplitude", 0.0)
    overrides = {}
    if method == "pgd":
        overrides = {"remedy.rofg-da.augmentation": "noise", "remedy.rofg-as.start": 0}
    threat, data = (
        Threat("linf", 0.01, (-1, 1), padded),
        (make_padded_clips(), torch.arange(12) % 4),
    )
    toughen.train(PaddingMonitor(), data, threat, method=method, epochs=1, settings=overrides)
    assert (PaddingMonitor.max_amplitude == 0) == padded


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.6)])
@pytest.mark.parametrize("attack", ["pgd-10", "apgd-ce", "fab-t", "square"])
def test_evaluate_padded_threat_does_not_perturb_padding(attack, norm, eps):
    model, x = PaddingMonitor(), make_padded_clips()
    threat = Threat(norm, eps, (-1, 1), padded=True)
    result = toughen.evaluate(
        model, (x, model(x).argmax(1)), threat, attacks=attack, keep_examples=True
    )
    assert result.robust_accuracy < 1 and not result.examples[x == 0].any()
    assert not threat.contains(x + 1e-4, x).any()


def test_signal_to_noise_padded_threat_ignores_padding():
    x = torch.tensor([[0.5, -0.5, 0.5, -0.5, 0, 0]])
    for norm, eps in (("linf", 0.005), ("l2", 0.01)):
        assert Threat(norm, eps, (-1, 1), True).compute_signal_to_noise(x) == pytest.approx(40)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_evaluate_recurrent_layers_use_training_mode_without_dropout(kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = kind(4, 4, num_layers=2, dropout=0.5, batch_first=True)

        def forward(self, x):
            if x.requires_grad and not self.layers.training:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
            return self.layers(x)[0][:, -1]

    model, x = Recurrent().eval(), torch.rand(20, 5, 4)
    result = toughen.evaluate(model, (x, model(x).argmax(1)), Threat(eps=0.01), attacks="pgd-10")
    assert result.clean_accuracy == 1 and result.backward_passes
    assert not any("randomized" in warning for warning in result.warnings)
    assert (model.layers.training, model.layers.dropout) == (False, 0.5)


def test_train_audio_directory_is_robust_and_exports(capsys):
    for number in range(80):
        waveform = make_tone(300 + 900 * (number % 2) + number, 0.1 + number / 800)
        write_audio(f"tones/{('low', 'high')[number % 2]}/{number}.wav", waveform)
    command = "train --data tones --eps 0.002 --epochs 15 --out run"
    overrides = ["batch_size=8", "closing.attacks=pgd-10", "validation.every=5"]
    assert main([*command.split(), "--set", *overrides]) == 0
    run = toughen.Run("run")
    assert (run.record["recipe"]["model"], run.threat.padded) == ("speech-gru", True)
    assert run.test["robust_accuracy"] == 1 and "dB" in capsys.readouterr().out
    write_audio("test/high/longer and faster.flac", make_tone(1250, 0.3, 22050), 22050)
    threat = Threat(eps=0.002, bounds=(-1, 1))
    assert toughen.evaluate(run.model, "test", threat, attacks="fgsm").clean_accuracy == 1
    assert len(toughen.export("run")) == DEFAULT_FORMAT_COUNT


def test_train_video_directory_reduces_loss_and_exports(request):
    has_digits = "TOUGHEN_TEST_DATA" in os.environ
    source = request.getfixturevalue("real_data") / "mnist" if has_digits else "sample"
    write_video_dataset(source, Path("clips"), train=200, test=20)
    overrides = {
        "threat.eps": "2/255",
        "data.frames": 3,
        "closing.attacks": "pgd-10",
        "batch_size": 16,
        "validation.every": 6,
    }
    run = toughen.train(None, "clips", epochs=6, settings=overrides)
    assert run.record["data"]["shape"] == [3, 3, 32, 32]
    assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]
    assert len(toughen.export(run.path)) == DEFAULT_FORMAT_COUNT
