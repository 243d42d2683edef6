from pathlib import Path

import pytest
import torch
import torchvision

import toughen
from toughen import InputError, Threat, models
from toughen.settings.loading import RecipeRequest
from toughen.training.input_size import apply_input_size, get_requested_input_size

NAME = "torchvision/squeezenet1_1"


@pytest.mark.parametrize(
    ("name", "image_size", "num_classes", "expected"),
    [
        (NAME, 8, 10, 64),
        (NAME, 64, 10, 128),
        (NAME, 112, 10, None),
        (NAME, 32, 1000, None),
        ("timm/vit_tiny_patch16_224", 32, 10, None),
    ],
)
def test_automatic_input_size_is_reduced_only_where_valid(name, image_size, num_classes, expected):
    x = torch.rand(2, 3, image_size, image_size)
    model = models.build(name, x.shape[1:], num_classes, download=False).eval()
    apply_input_size(model, "auto", x, num_classes)
    assert model.input_size == expected


@pytest.mark.parametrize(
    ("source", "overrides", "has_own_weights", "expected"),
    [
        (None, {}, False, "auto"),
        (None, {}, True, None),
        ("fine-tune", {}, False, None),
        (None, {"max_clean_drop": 0.05}, False, None),
        ("fine-tune", {"input_size": 64}, True, 64),
    ],
)
def test_requested_input_size_is_automatic_only_by_default(
    source, overrides, has_own_weights, expected
):
    assert get_requested_input_size(RecipeRequest(source, overrides), has_own_weights) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("timm/vit_tiny_patch16_224", "fails at input_size=64"), ("small", "timm")],
)
def test_unsupported_input_size_raises_input_error(name, message):
    model = models.build(name, (3, 32, 32), 10, download=False).eval()
    with pytest.raises(InputError, match=message):
        apply_input_size(model, 64, torch.rand(2, 3, 32, 32), 10)


def test_reduced_input_size_survives_resuming_loading_and_fine_tuning(small_train_set, monkeypatch):
    def interrupt(epoch):
        raise KeyboardInterrupt

    monkeypatch.setenv("TORCH_HOME", "torch")
    url = torchvision.models.get_model_weights("squeezenet1_1").DEFAULT.url
    cached = Path("torch/hub/checkpoints", url.rpartition("/")[2])
    cached.parent.mkdir(parents=True)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), cached)
    data, threat = (small_train_set[0][:10], small_train_set[1][:10] % 3), Threat(eps=0.05)
    with pytest.raises(KeyboardInterrupt):
        toughen.train(NAME, data, threat, epochs=2, device="cpu", out="run", callback=interrupt)
    run = toughen.resume("run", data=data)
    assert run.record["recipe"]["input_size"] == run.model.input_size == 64
    assert toughen.load("run").size == (64, 64)
    torch.save(run.model.state_dict(), "plain.pt")
    continued = toughen.train(NAME, data, threat, epochs=1, weights="plain.pt")
    assert continued.record["recipe"]["input_size"] == 64
