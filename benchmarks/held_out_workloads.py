"""Models and data that no default was tuned on: 40 x 24 pixels, seven classes, batches of 48."""

import csv
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import soundfile
import torch
from PIL import Image
from pyarrow import parquet
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.data import load_data

IMAGE_SIZE, NUM_CLASSES, BATCH_SIZE = (40, 24), 7, 48
SAMPLE_RATE = 11_025


def build_cnn(num_classes: int = NUM_CLASSES) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((3, 24), (24, 80), (80, 160)):
        conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(160 * 5 * 3, num_classes))


class Transformer(nn.Module):
    def __init__(self, num_classes: int = NUM_CLASSES) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, 128, 4, stride=4)
        self.head = nn.Linear(128, num_classes)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(60, 128))
        layer = nn.TransformerEncoderLayer(
            128, nhead=4, dim_feedforward=256, dropout=0, activation="gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patch_embedding(x).flatten(2).mT + self.position_embedding
        return self.head(self.encoder(tokens).mean(1))


def make_samples(count: int) -> tuple[Tensor, Tensor]:
    """Return the bundled images, resized, with added noise, and repeated to reach `count`."""
    source = load_data("sample").train
    indices = (source.labels < NUM_CLASSES).nonzero()[:, 0]
    samples = source[indices[torch.arange(count) % len(indices)]]
    noise = torch.randint(16, (count, 3, *IMAGE_SIZE), generator=torch.Generator().manual_seed(0))
    return (F.interpolate(samples.inputs, IMAGE_SIZE) * 0.9 + noise).byte(), samples.labels


def write_arrays(path: Path, count: int) -> Path:
    x, y = (values.numpy() for values in make_samples(count + 500))
    np.savez(path, x_train=x[500:], y_train=y[500:], x_test=x[:500], y_test=y[:500])
    return path


def write_class_directories(directory: Path, count: int, suffix: str) -> Path:
    """Write images, videos in which they scroll (.mp4), or their pixels as audio (.flac)."""
    for index, (x, y) in enumerate(zip(*make_samples(count), strict=True)):
        path, pixels = directory / str(int(y)) / f"{index}{suffix}", x.permute(1, 2, 0).numpy()
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".flac":
            soundfile.write(path, np.tile(pixels.flatten() / 255, 3), samplerate=SAMPLE_RATE)
        elif suffix == ".mp4":
            _write_scrolling_video(path, pixels)
        else:
            Image.fromarray(pixels).save(path)
    return directory


def _write_scrolling_video(path: Path, pixels: np.ndarray) -> None:
    height, width = IMAGE_SIZE
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=12, height=height, width=width)
        for shift in range(16):
            frame = np.ascontiguousarray(np.roll(pixels, shift, axis=0))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_csv_manifest(directory: Path, count: int) -> Path:
    image_paths = sorted(write_class_directories(directory, count, ".jpg").glob("*/*"))
    rows = [(path.relative_to(directory), path.parent.name) for path in image_paths]
    manifest_path = directory / "manifest.csv"
    with manifest_path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return manifest_path


def write_parquet(path: Path, count: int) -> Path:
    x, y = make_samples(count)
    images = []
    for image in x:
        buffer = BytesIO()
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(buffer, "jpeg")
        images.append({"bytes": buffer.getvalue()})
    parquet.write_table(pa.table({"image": images, "label": y.tolist()}), path)
    return path
