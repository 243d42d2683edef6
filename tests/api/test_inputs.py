import pickle

import pytest
from torch import nn

from toughen.api.inputs import resolve_load_options
from toughen.models.pretrained import Pretrained
from toughen.settings.loading import load_recipe
from toughen.settings.recipe import DataSettings

FORMAT_1_SETTINGS = {
    "size": [28, 28],
    "channels": 1,
    "frames": 3,
    "rate": None,
    "seconds": None,
    "peak_normalize": False,
    "split_seed": 5,
}


def make_model(data_settings):
    model = nn.Linear(2, 2)
    model.data_settings = data_settings
    return model


@pytest.mark.parametrize("name", ["channels", "frames", "peak_normalize", "split_seed"])
def test_request_for_explicit_default_overrides_only_that_stored_setting(name):
    default = getattr(DataSettings(), name)
    recipe = pickle.loads(pickle.dumps(load_recipe("default", {f"data.{name}": default})))
    request = resolve_load_options(make_model(FORMAT_1_SETTINGS), None, recipe.data)
    assert request.settings == DataSettings(**FORMAT_1_SETTINGS | {name: default})


def test_request_for_format_1_model_keeps_its_decoder_except_in_a_new_run():
    model = make_model(FORMAT_1_SETTINGS)
    assert resolve_load_options(model).settings.decoder_version == 1
    assert resolve_load_options(model, None, DataSettings()).settings.decoder_version == 2


def test_request_for_stored_value_range_applies_except_in_a_new_run():
    model = make_model(DataSettings(value_range=(0, 4095)).to_mapping())
    assert resolve_load_options(model).settings.value_range == (0, 4095)
    assert resolve_load_options(model, None, DataSettings()).settings.value_range is None


def test_request_for_wrapped_pretrained_model_keeps_its_preset():
    preset = DataSettings(size=(96, 96), crop_fraction=0.9)
    request = resolve_load_options(nn.Sequential(Pretrained(nn.Identity(), [0], [1], preset)))
    assert (request.max_image_size, request.preset) == (96, preset)
