import struct
import zlib
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from torch import nn
from torch.utils.data import IterableDataset

import toughen
from toughen import InputError
from toughen.data import LoadOptions, load_data
from toughen.settings.recipe import DataSettings

LEVELS = np.arange(256).reshape(16, 16)
RGB_LEVELS = np.stack([LEVELS, LEVELS.T, 255 - LEVELS])


def save_image(name, values):
    Path("dataset/a").mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(f"dataset/a/{name}")


def load_images(**settings):
    return load_data("dataset", LoadOptions(DataSettings.from_mapping(settings), whole=True))


def write_16_bit_png(path, values):
    def encode_chunk(kind, body):
        checksum = zlib.crc32(kind + body)
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)

    color_type = {2: 4, 3: 2}[values.shape[2]]  # grayscale with alpha, or RGB
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, color_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [(b"IHDR", header), (b"IDAT", rows), (b"IEND", b"")]
    Path(path).parent.mkdir(parents=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*c) for c in chunks))


def write_16_bit_tiff(values, *, photometric=2, is_planar=False, is_compressed=False, alpha=None):
    """Write (channels, height, width) values to dataset/a/0.tif."""
    strips = [plane.astype("<u2").tobytes() for plane in values]
    if not is_planar:
        strips = [values.transpose(1, 2, 0).astype("<u2").tobytes()]
    if is_compressed:
        strips = list(map(zlib.compress, strips))
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[TiffImagePlugin.SAMPLESPERPIXEL] = len(values)
    tags[TiffImagePlugin.IMAGELENGTH], tags[TiffImagePlugin.IMAGEWIDTH] = values.shape[1:]
    tags[TiffImagePlugin.ROWSPERSTRIP] = values.shape[1]
    tags[TiffImagePlugin.BITSPERSAMPLE] = (16,) * len(values)
    tags[TiffImagePlugin.COMPRESSION] = 8 if is_compressed else 1
    tags[TiffImagePlugin.PHOTOMETRIC_INTERPRETATION] = photometric
    tags[TiffImagePlugin.PLANAR_CONFIGURATION] = 2 if is_planar else 1
    tags[TiffImagePlugin.STRIPBYTECOUNTS] = tuple(map(len, strips))
    tags[TiffImagePlugin.STRIPOFFSETS] = tuple(accumulate(map(len, strips[:-1]), initial=0))
    if alpha is not None:
        tags[TiffImagePlugin.EXTRASAMPLES] = alpha
    Path("dataset/a").mkdir(parents=True)
    with Path("dataset/a/0.tif").open("wb") as file:
        tags.save(file)
        file.write(b"".join(strips))


@pytest.mark.parametrize(
    ("name", "values", "expected_range"),
    [
        ("12-bit.png", (LEVELS * 4095 // 255).astype(np.uint16), (0, 4095)),
        ("offset.png", (30_000 + LEVELS * 4).astype(np.uint16), (30_000, 31_020)),
        ("int32.tif", LEVELS.astype(np.int32), (0, 255)),
        ("signed.tif", (LEVELS * 8 - 1000).astype(np.int32), (-1000, 1040)),
        ("float.tif", LEVELS.astype(np.float32), (0, 255)),
    ],
)
def test_load_data_high_depth_image_keeps_all_levels(name, values, expected_range):
    save_image(name, values)
    data = load_images()
    assert np.array_equal(data.train.inputs[0, 0], LEVELS)
    assert data.settings.value_range == expected_range


def test_load_data_12_bit_color_png_keeps_all_levels():
    write_16_bit_png("dataset/a/0.png", RGB_LEVELS.transpose(1, 2, 0) * 4095 // 255)
    assert np.array_equal(load_images().train.inputs[0], RGB_LEVELS)


def test_load_data_one_bright_image_among_many_sets_the_scale_of_all():
    for index in range(300):
        save_image(f"{index:03}.png", np.full((2, 2), 4095 if index == 299 else 257, np.uint16))
    assert load_images().train.inputs.amax((1, 2, 3)).tolist() == [16] * 299 + [255]


def test_load_data_stored_range_is_reused_and_rejects_another_depth():
    save_image("0.png", np.full((2, 2), 257, np.uint16))
    assert load_images(value_range=[0, 4095]).train.inputs.unique().tolist() == [16]
    save_image("1.png", (LEVELS * 257).astype(np.uint16))
    with pytest.raises(InputError, match=r"1\.png.*outside data\.value_range, which is 0 to 4095"):
        load_images(value_range=[0, 4095])


def test_load_data_format_1_settings_keep_the_16_bit_scale_despite_a_newer_cache():
    save_image("0.png", (LEVELS * 16).astype(np.uint16))
    assert load_images().train.inputs.max() == 254
    stored = {"size": [16, 16], "channels": 3, "frames": 8, "rate": None, "seconds": None}
    assert load_images(**stored, peak_normalize=True, split_seed=0).train.inputs.max() == 16


def test_train_12_bit_wide_images_prints_the_scale_and_crop_and_stores_the_scale(capsys):
    for index in range(12):
        Path(f"dataset/{index % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(index).integers(0, 4096, (8, 8 if index < 9 else 16))
        Image.fromarray(values.astype(np.uint16)).save(f"dataset/{index % 2}/{index}.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    run = toughen.train(model, "dataset", epochs=1, settings={"closing.limit": 0})
    output = " ".join(capsys.readouterr().err.split())
    assert "0 to 4095" in output and "12.5% of the image area is cropped" in output
    assert run.model.data_settings["value_range"] == [0, 4095]


def test_load_data_12_bit_grayscale_with_alpha_keeps_all_levels():
    alpha = np.where(LEVELS < 16, 0, 65535)
    write_16_bit_png("dataset/a/0.png", np.dstack([LEVELS * 4095 // 255, alpha]))
    assert np.array_equal(load_images().train.inputs[0, 0], np.where(alpha, LEVELS, 255))


@pytest.mark.parametrize("layout", [{}, {"is_compressed": True}, {"is_planar": True}])
def test_load_data_12_bit_color_tiff_keeps_all_levels(layout):
    write_16_bit_tiff(RGB_LEVELS * 4095 // 255, **layout)
    assert np.array_equal(load_images().train.inputs[0], RGB_LEVELS)


def test_load_data_16_bit_cmyk_tiff_keeps_all_levels():
    ink = np.concatenate([65535 - RGB_LEVELS * 4095 // 255, np.zeros((1, 16, 16))])
    write_16_bit_tiff(ink, photometric=5)
    assert np.array_equal(load_images().train.inputs[0], RGB_LEVELS)


@pytest.mark.parametrize(
    ("channels", "layout", "message"),
    [
        (3, {"is_planar": True, "is_compressed": True}, "separate planes"),
        (4, {"alpha": 1}, "premultiplied alpha"),
    ],
)
def test_load_data_tiff_with_unreadable_low_bytes_names_the_cause(channels, layout, message):
    write_16_bit_tiff(np.stack([LEVELS] * channels), **layout)
    with pytest.raises(InputError, match=rf"0\.tif: .*{message}"):
        load_images()


def test_load_data_12_bit_color_iterable_dataset_keeps_all_levels():
    class ImageStream(IterableDataset):
        def __iter__(self):
            with Image.open("dataset/a/0.png") as image:
                yield image, 0

    write_16_bit_png("dataset/a/0.png", RGB_LEVELS.transpose(1, 2, 0) * 4095 // 255)
    assert np.array_equal(load_data(ImageStream()).train.inputs[0], RGB_LEVELS)
