from pathlib import Path

import pytest
import torch

from toughen import InputError, models, settings
from toughen.runtime.copying import copy_model

IMAGE_MODELS = [name for name, spec in models.ARCHITECTURES.items() if spec.input_kind == "image"]
# For 10 and 100 classes.
PARAMETER_COUNTS = {
    "resnet18": (11_173_962, 11_220_132),
    "preact-resnet18": (11_172_170, 11_218_340),
    "wrn-34-10": (46_160_474, 46_218_164),
    "wrn-28-10": (36_479_194, 36_536_884),
    "vgg16": (14_728_266, 14_774_436),
    "vgg19": (20_040_522, 20_086_692),
}


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_build_standard_architecture_has_published_parameter_count(name):
    for num_classes, expected in zip((10, 100), PARAMETER_COUNTS[name], strict=True):
        with torch.device("meta"):
            model = models.build(name, (3, 32, 32), num_classes)
        assert sum(weight.numel() for weight in model.parameters()) == expected


@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 64), (5, 9, 21)])
def test_build_any_image_shape_returns_logits_per_class(name, shape):
    with torch.device("meta"):
        assert models.build(name, shape, 7)(torch.empty(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("resnet-18", (3, 32, 32), "did you mean 'resnet18'"),
        ("small", (32, 32, 3), "channels, height, width"),
        ("deep-16", (3, 1, 1), "at least 2 pixels"),
        ("small", (100,), "custom model"),
        ("no_such_module:build", (3, 32, 32), "cannot import"),
        ("toy_models:Wrapped", (3, 32, 32), "needs only num_classes"),
        ("builtins:object", (3, 32, 32), "return an nn.Module"),
    ],
)
def test_build_invalid_name_or_shape_raises_input_error(name, shape, message):
    with pytest.raises(InputError, match=message):
        models.build(name, shape, 10)


def test_build_custom_model_receives_num_classes():
    assert models.build("toy_models:TinyNet", (1, 28, 28), 4).head[2].out_features == 4


def test_build_audio_or_video_model_for_images_raises_input_error():
    for name, message in (("speech-gru", "waveforms"), ("video-gru", "clips")):
        with pytest.raises(InputError, match=message):
            models.build(name, (3, 32, 32), 10)


def test_find_spec_copy_of_built_model_returns_its_entry():
    model = copy_model(models.build("compact-24", (3, 8, 8), 2))
    assert models.find_spec(model) is models.ARCHITECTURES["compact-24"]
    assert models.find_spec(torch.nn.Sequential(model)) is None


def test_architectures_every_entry_names_built_in_recipes():
    specs = models.ARCHITECTURES.values()
    recipes = {spec.recipe for spec in specs}
    assert recipes <= {path.stem for path in Path(settings.__file__).parent.glob("recipes/*.toml")}


def test_build_weights_file_as_model_names_weights_flag():
    with pytest.raises(InputError, match="pass it as --weights"):
        models.build("model.pt", (3, 32, 32), 10)
