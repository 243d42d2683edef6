"""Small datasets on disk for the tests of `toughen.data`."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image

from toughen.data import LoadOptions

NO_TEST_SPLIT = LoadOptions(whole=True)
MNIST_LABELS = [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3072), dtype=np.uint8)
GRADIENT = np.add.outer(np.arange(24) * 6, np.arange(32) * 3).astype(np.uint8)
GRADIENT_IMAGE = Image.fromarray(GRADIENT).convert("RGB")


def write_image(path, pixels):
    """Write an array, or a 4 x 4 image of one gray level that identifies it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((4, 4), pixels, np.uint8) if np.isscalar(pixels) else pixels).save(path)


def get_levels(split):
    return split.inputs[:, 0, 0, 0].tolist()


def make_near_copies(original_count, copy_count):
    """Return channels-last noise images, and each one's original, which is also its first pixel."""
    generator = np.random.default_rng(0)
    originals = np.arange(original_count).repeat(copy_count)
    images = generator.integers(0, 250, (original_count, 16, 16, 3), np.uint8)[originals]
    images += generator.integers(0, 3, images.shape, np.uint8)
    images[:, 0, 0, 0] = originals
    return images, originals


def write_idx(directory, is_gzipped=False):
    directory.mkdir(parents=True)
    for part in ("train", "t10k"):
        files = {
            "images-idx3": struct.pack(">4I", 0x803, 10, 28, 28) + PIXELS[:, :784].tobytes(),
            "labels-idx1": struct.pack(">2I", 0x801, 10) + bytes(MNIST_LABELS),
        }
        for kind, content in files.items():
            name = f"{part}-{kind}-ubyte.gz" if is_gzipped else f"{part}-{kind}-ubyte"
            (directory / name).write_bytes(gzip.compress(content) if is_gzipped else content)


def write_pickles(directory, contents):
    directory.mkdir(parents=True)
    for name, content in contents.items():
        (directory / name).write_bytes(pickle.dumps(content, protocol=3))


def write_cifar10_pickles(directory):
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    write_pickles(directory, dict.fromkeys(names, {"data": PIXELS, "labels": list(range(10))}))  # noqa: RUF024


def save_image_file(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_class_directories(root, counts):
    for name, count in counts.items():
        for number in range(count):
            save_image_file(
                Image.new("RGB", (8, 8), (number, len(name), 0)), f"{root}/{name}/{number}.png"
            )


def make_tone(hertz, seconds, rate=8000):
    time = np.arange(round(seconds * rate)) / rate
    return np.sin(2 * np.pi * hertz * time) * np.sin(np.pi * time / seconds)


def write_audio(path, waveform, rate=8000, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform, rate, **options)


def make_padded_clips(count=12, length=900):
    x = torch.rand(count, length) - 0.5
    return x * (torch.arange(length) < torch.linspace(200, length - 100, count)[:, None])
