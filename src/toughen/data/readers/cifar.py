"""CIFAR-10 and CIFAR-100, in their binary and Python layouts."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toughen.data.splits import DatasetSplits, LoadOptions, Split
from toughen.errors import InputError, summarize_error

_VALUES_PER_IMAGE = 3 * 32 * 32
_CIFAR10_TRAIN_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]


def read_cifar10(directory: Path, options: LoadOptions) -> DatasetSplits:
    """Read CIFAR-10 from `directory`. Raise `InputError` if a file is corrupt."""
    suffix = ".bin" if any(directory.glob("*.bin")) else ""
    train = _read_batches(
        [directory / (name + suffix) for name in _CIFAR10_TRAIN_BATCHES], "labels", 10_000
    )
    test = _read_batches([directory / f"test_batch{suffix}"], "labels", 10_000)
    return DatasetSplits(directory.name, train, test)


def read_cifar100(directory: Path, options: LoadOptions) -> DatasetSplits:
    """Read CIFAR-100 from `directory`. Raise `InputError` if a file is corrupt."""
    suffix = ".bin" if any(directory.glob("*.bin")) else ""
    train = _read_batches([directory / f"train{suffix}"], "fine_labels", 50_000)
    test = _read_batches([directory / f"test{suffix}"], "fine_labels", 10_000)
    if suffix:
        names = (directory / "fine_label_names.txt").read_text(encoding="utf-8-sig").split()
    else:
        names = _unpickle_arrays(directory / "meta")["fine_label_names"]
    return DatasetSplits(directory.name, train, test, tuple(names))


def _read_batches(paths: list[Path], label_key: str, samples_per_file: int) -> Split:
    pixels, labels = [], []
    for path in paths:
        if path.suffix == ".bin":
            label_bytes = 1 if label_key == "labels" else 2  # a coarse label precedes a fine one
            content = np.fromfile(path, np.uint8)
            if content.size != (
                expected_bytes := samples_per_file * (label_bytes + _VALUES_PER_IMAGE)
            ):
                raise InputError(
                    f"{path} is truncated or corrupt: it has {content.size:,} bytes, "
                    f"not {expected_bytes:,}; download it again"
                )
            rows = content.reshape(samples_per_file, -1)
            pixels.append(rows[:, label_bytes:])
            labels.append(rows[:, label_bytes - 1])
        else:
            batch = _unpickle_arrays(path)
            pixels.append(batch["data"])
            labels.append(batch[label_key])
    inputs = torch.from_numpy(np.concatenate(pixels)).reshape(-1, 3, 32, 32)
    return Split(inputs, torch.from_numpy(np.concatenate(labels)).long())


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler for the Python layout that can only construct NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray}
        allowed["dtype"] = np.dtype
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return allowed[name]


def _unpickle_arrays(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _ArrayUnpickler(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError, ValueError) as error:
            raise InputError(
                f"{path} is truncated or not a CIFAR file ({summarize_error(error)}); "
                "download it again"
            ) from None
