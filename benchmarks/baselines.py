"""Each of toughen's jobs, implemented with other libraries as a baseline for speed."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import av
import numpy as np
import onnxruntime
import soundfile
import torch
from baseline_methods import BASELINE_METHODS, TrainingContext
from held_out_workloads import NUM_CLASSES
from PIL import Image
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms.functional import pil_to_tensor


def train_model(
    method_name: str, model: nn.Module, x: Tensor, y: Tensor, batches: Sequence[Tensor]
) -> None:
    """Take one step for each tensor of indices in `batches`. `x` holds 8-bit images."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    context = TrainingContext(model, optimizer, sample_count=len(x), num_classes=int(y.max()) + 1)
    for indices in batches:
        BASELINE_METHODS[method_name](context, x[indices] / 255, y[indices], indices)


def train_epoch(
    model: nn.Module, create_dataset: Callable[[], Dataset], batch_size: int, step_count: int
) -> None:
    """Take ATSS steps on the first batches of a `DataLoader`. The held-out rest is only read."""
    dataset = create_dataset()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    context = TrainingContext(model, optimizer, len(dataset), NUM_CLASSES)
    for step, (x, y) in enumerate(DataLoader(dataset, batch_size, shuffle=True)):
        if step < step_count:
            BASELINE_METHODS["atss"](context, x if x.is_floating_point() else x / 255, y, None)


@dataclass
class DecodingDataset(Dataset):
    """Decodes a sample whenever it is read."""

    sources: Sequence[Any]
    labels: Sequence[int]
    decode: Callable[[Any], Tensor]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.decode(self.sources[index]), self.labels[index]


def decode_image(source: Path | BytesIO) -> Tensor:
    return pil_to_tensor(Image.open(source).convert("RGB"))


def decode_audio(path: Path) -> Tensor:
    waveform = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
    return waveform / waveform.abs().max()


def decode_video(path: Path) -> Tensor:
    with av.open(path) as container:
        frames = [
            frame.to_ndarray(format="rgb24") for frame in list(container.decode(video=0))[::2]
        ]
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)


def open_class_directories(directory: Path, decode: Callable[[Path], Tensor]) -> Dataset:
    paths = list(directory.glob("*/*"))
    return DecodingDataset(paths, [int(path.parent.name) for path in paths], decode)


def open_csv_manifest(path: Path) -> Dataset:
    rows = list(csv.DictReader(path.read_text().splitlines()))
    paths = [path.parent / row["path"] for row in rows]
    return DecodingDataset(paths, [int(row["label"]) for row in rows], decode_image)


def open_arrays(path: Path) -> Dataset:
    arrays = np.load(path)
    return TensorDataset(*(torch.from_numpy(arrays[name]) for name in ("x_train", "y_train")))


def open_parquet(path: Path) -> Dataset:
    columns = parquet.read_table(path).to_pydict()
    images = [BytesIO(image["bytes"]) for image in columns["image"]]
    return DecodingDataset(images, columns["label"], decode_image)


def export_model(format_name: str, model: nn.Module, x: Tensor) -> None:
    """Export the model, load the file and compare the outputs, as toughen does."""
    path, dynamic_shapes = f"baseline.{format_name}", [{0: torch.export.Dim("batch")}]
    if format_name == "safetensors":
        save_file(model.state_dict(), path)
        model.load_state_dict(load_file(path))
        output = model(x)
    elif format_name == "pt2":
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes), path)
        output = torch.export.load(path).module()(x)
    else:
        torch.onnx.export(model, (x,), path, dynamic_shapes=dynamic_shapes, verbose=False)
        session = onnxruntime.InferenceSession(path)
        output = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
    torch.testing.assert_close(output, model(x), atol=1e-3, rtol=1e-3)
