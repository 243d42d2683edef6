from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch.nn import functional as F

import toughen
from toughen import InputError, Threat, models
from toughen.api.inputs import resolve_load_options
from toughen.data import load_data
from toughen.models.pretrained import build_pretrained


def get_reference_transform(name):
    library, _, model = name.partition("/")
    if library == "torchvision":
        transform = torchvision.models.get_model_weights(model).DEFAULT.transforms(
            mean=(0, 0, 0), std=(1, 1, 1)
        )
        return lambda image: 255 * transform(image)
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(model).to_dict())
    return timm.data.create_transform(**config, normalize=False)


@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "timm/resnet18.tv_in1k",
        "timm/convnext_tiny.fb_in22k_ft_in1k_384",  # crop_mode is squash
        "torchvision/resnet50",
    ],
)
def test_load_data_pretrained_model_matches_its_library_transform(name):
    Path("set/a").mkdir(parents=True)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (401, 533, 3), np.uint8))
    image.save("set/a/0.bmp")
    decoded = load_data("set", resolve_load_options(name)).train.inputs[0].float()
    expected = get_reference_transform(name)(image).float()
    torch.testing.assert_close(decoded, expected, atol=2, rtol=0)
    assert (decoded - expected).abs().mean() < 0.05


def test_build_pretrained_vit_without_download_has_the_image_size_of_its_weights():
    with torch.device("meta"):
        model = build_pretrained("torchvision/vit_h_14", 5, download=False)
    assert model.size == (model.network.image_size,) * 2 == (518, 518)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_pretrained_small_grayscale_input_is_normalized_and_resized(library):
    name = "resnet10t.c3_in1k" if library == "timm" else "squeezenet1_1"
    network = (timm.create_model if library == "timm" else torchvision.models.get_model)(
        name
    ).eval()
    torch.save(network.state_dict(), "network.pt")
    model = models.build(f"{library}/{name}", (1, 28, 28), 10, download=False).eval()
    models.load_weights(model, "network.pt")
    x, image_size = torch.rand(2, 1, 28, 28), 176 if library == "timm" else 224
    resized = F.interpolate(x, image_size, mode="bilinear").expand(-1, 3, -1, -1)
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(model(x), network(normalize(resized)), atol=1e-4, rtol=1e-4)


def test_train_cached_torchvision_weights_reloads_without_cache(small_train_set, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    url = torchvision.models.get_model_weights("squeezenet1_1").DEFAULT.url
    cached = Path("torch/hub/checkpoints", url.rpartition("/")[2])
    cached.parent.mkdir(parents=True)
    torch.save(weights := torchvision.models.squeezenet1_1().state_dict(), cached)
    data, settings = (small_train_set[0][:10], small_train_set[1][:10] % 3), {"optimizer.lr": 1e-12}
    run = toughen.train(
        "torchvision/squeezenet1_1", data, Threat(eps=0.05), epochs=1, settings=settings
    )
    cached.unlink()
    model = toughen.load(run.path)
    assert run.record["has_new_head"] and model(small_train_set[0][:1] / 255).shape == (1, 3)
    torch.testing.assert_close(model.network.features[0].weight, weights["features.0.weight"])


def test_train_misspelled_pretrained_name_suggests_correction():
    for name, suggestion in (
        ("timm/resnet18.a1_in1", "a1_in1k"),
        ("torchvision/resnet8", "resnet18"),
    ):
        with pytest.raises(InputError, match=f"did you mean '.*{suggestion}'"):
            toughen.train(name, "sample")
    assert not models.is_built_in("timm/hf-hub:untrusted/model")
