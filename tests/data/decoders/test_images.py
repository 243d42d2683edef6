import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from data_fixtures import (
    GRADIENT,
    GRADIENT_IMAGE,
    NO_TEST_SPLIT,
    save_image_file,
)
from PIL import Image
from pillow_heif import register_heif_opener

from toughen import InputError
from toughen.data import load_data
from toughen.data.decoders import ImageDecoder

IMAGE = Image.new("RGB", (16, 16), (200, 200, 200))


@pytest.fixture(autouse=True)
def class_directory(isolated_environment):
    Path("dataset/a").mkdir(parents=True)


def make_rotated_image(orientation, turn):
    exif = Image.Exif()
    exif[274] = orientation
    return GRADIENT_IMAGE.transpose(turn), {"exif": exif.tobytes()}


IMAGE_FORMATS = {
    "gray.png": (GRADIENT_IMAGE.convert("L"), {}, 0),
    "rgba.png": (GRADIENT_IMAGE.convert("RGBA"), {}, 0),
    "gray and alpha.png": (GRADIENT_IMAGE.convert("LA"), {}, 0),
    "palette.png": (GRADIENT_IMAGE.quantize(256, Image.Quantize.MEDIANCUT), {}, 0),
    "16 bits.png": (Image.fromarray(GRADIENT.astype(np.uint16) * 257), {}, 0),
    "16 bits.tif": (Image.fromarray(GRADIENT.astype(np.uint16) * 257), {}, 0),
    "16 bits.pgm": (Image.fromarray(GRADIENT.astype(np.uint16) * 257), {}, 0),
    "float.tiff": (Image.fromarray(GRADIENT / np.float32(255)), {}, 0),
    "cmyk.jpg": (GRADIENT_IMAGE.convert("CMYK"), {"quality": 100}, 2),
    "UPPER.PNG": (GRADIENT_IMAGE, {}, 0),
    "été à la mer.JPEG": (GRADIENT_IMAGE, {"quality": 100}, 2),
    "misnamed.jpg": (GRADIENT_IMAGE, {"format": "PNG"}, 0),
    "a.bmp": (GRADIENT_IMAGE, {}, 0),
    "a.gif": (GRADIENT_IMAGE, {}, 0),
    "a.webp": (GRADIENT_IMAGE, {"lossless": True}, 0),
    "a.avif": (GRADIENT_IMAGE, {"quality": 100}, 3),
    "a.heic": (GRADIENT_IMAGE, {"quality": 100}, 3),
    "rotated.jpg": (*make_rotated_image(6, Image.ROTATE_90), 6),
    "rotated.tif": (*make_rotated_image(8, Image.ROTATE_270), 0),
    "upside down.png": (*make_rotated_image(3, Image.ROTATE_180), 0),
    "large.png": (GRADIENT_IMAGE.resize((96, 72)), {}, 2),
}


def test_load_data_without_pillow_heif_rejects_only_heif_content(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    IMAGE.save("dataset/a/0.heic", format="PNG")
    assert load_data("dataset").train.inputs.unique().tolist() == [200]
    pillow_heif.from_pillow(IMAGE).save("dataset/a/1.jpg")
    with pytest.raises(InputError, match=r"toughen\[heif\]"):
        load_data("dataset")


def test_load_data_heif_file_registers_no_pillow_plugin(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    pillow_heif.from_pillow(IMAGE).save("dataset/a/0.heic")
    assert load_data("dataset").train.inputs.float().mean() == pytest.approx(200, abs=2)
    assert "HEIF" not in Image.OPEN


def test_load_data_unchanged_files_are_not_measured_again(monkeypatch):
    IMAGE.save("dataset/a/0.png")
    load_data("dataset")
    with monkeypatch.context() as patch:
        patch.setattr(ImageDecoder, "measure", lambda *_: (1, 1))
        assert load_data("dataset").shape == (3, 16, 16)
    IMAGE.resize((9, 9)).save("dataset/a/0.png")
    assert load_data("dataset").shape == (3, 9, 9)


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_load_data_every_image_format_decodes_like_png(name):
    register_heif_opener()
    image, options, tolerance = IMAGE_FORMATS[name]
    save_image_file(image, f"dataset/a/{name}", **options)
    if name != "large.png":
        assert load_data("dataset", NO_TEST_SPLIT).shape == (3, 24, 32)
    for number in range(2):
        save_image_file(GRADIENT_IMAGE, f"dataset/b/{number}.png")
    actual, clean, _ = load_data("dataset", NO_TEST_SPLIT).train.inputs.int()
    assert np.array_equal(clean[1], GRADIENT)
    assert (actual - clean).abs().max() <= tolerance


def test_load_data_transparent_pixels_are_white():
    save_image_file(Image.new("RGBA", (4, 4), (200, 0, 0, 0)), "dataset/a/1.png")
    assert load_data("dataset").train.inputs.unique().tolist() == [255]
