from pathlib import Path

import pytest
from data_fixtures import (
    GRADIENT_IMAGE,
    save_image_file,
)
from PIL import Image

from toughen.data import LoadOptions, load_data
from toughen.data.decoders.geometry import compute_cropped_fraction, resolve_geometry
from toughen.settings.recipe import DataSettings

PRESET = DataSettings(size=(224, 224), crop_fraction=0.875, interpolation="bilinear")


def test_load_data_wide_images_of_mixed_widths_keep_their_edges():
    Path("dataset/a").mkdir(parents=True)
    for width in range(90, 111):
        image = Image.new("L", (width, 32))
        image.paste(255, (0, 0, 20, 32))
        image.save(f"dataset/a/{width}.png")
    data = load_data("dataset", LoadOptions(whole=True))
    assert data.shape == (3, 32, 100)
    assert data.train.inputs[..., 0].min() == 255
    assert data.cropped_fraction == pytest.approx(0.05, abs=0.01)


def test_resolve_geometry_portraits_and_landscapes_give_a_square():
    settings = resolve_geometry([(30, 40), (40, 30)], DataSettings(), None, None)
    assert settings.size == (30, 30)
    assert compute_cropped_fraction([(30, 40), (40, 30)], settings) == 0.25


@pytest.mark.parametrize(
    ("size", "expected_size", "expected_fraction"),
    [((375, 500), (224, 224), 0.875), ((32, 32), (32, 32), None), ((448, 1792), (224, 896), None)],
)
def test_resolve_geometry_preset_crops_only_large_photos(size, expected_size, expected_fraction):
    settings = resolve_geometry([size], DataSettings(), 224, PRESET)
    assert (settings.size, settings.crop_fraction) == (expected_size, expected_fraction)
    assert settings.interpolation == "bilinear"


def test_resolve_geometry_explicit_default_overrides_the_preset():
    settings = resolve_geometry([(375, 500)], DataSettings(interpolation="bicubic"), 224, PRESET)
    assert (settings.interpolation, settings.crop_fraction) == ("bicubic", 0.875)


def test_resolve_geometry_decoder_version_1_gives_a_square_and_ignores_the_preset():
    settings = resolve_geometry(
        [(300, 400), (300, 410)], DataSettings(decoder_version=1), 224, PRESET
    )
    assert settings == DataSettings(size=(224, 224), decoder_version=1)


def test_load_data_mixed_sizes_use_the_median_aspect_ratio_within_the_limit():
    for number, size in enumerate([(100, 80), (90, 300), (400, 120)]):
        save_image_file(GRADIENT_IMAGE.resize(size), f"dataset/a/{number}.png")
    assert load_data("dataset").shape == (3, 90, 112)
    assert load_data("dataset", LoadOptions(max_image_size=64)).shape == (3, 64, 80)
    assert load_data("dataset", LoadOptions(DataSettings(size=(5, 7), channels=1))).shape == (
        1,
        5,
        7,
    )
