"""MNIST and Fashion-MNIST, as IDX files with or without gzip."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from toughen.data.splits import DatasetSplits, LoadOptions, Split
from toughen.data.tensors import build_split
from toughen.errors import InputError, summarize_error


def read_idx(directory: Path, options: LoadOptions) -> DatasetSplits:
    """Read the four IDX files in `directory`. Raise `InputError` if one is corrupt."""
    train, test = (_read_split(directory, prefix) for prefix in ("train", "t10k"))
    return DatasetSplits(directory.name, train, test)


def _read_split(directory: Path, prefix: str) -> Split:
    images = _read_array(directory / f"{prefix}-images-idx3-ubyte", rank=3)
    labels = _read_array(directory / f"{prefix}-labels-idx1-ubyte", rank=1)
    return build_split(images[:, None], labels)


def _read_array(path: Path, rank: int) -> Tensor:
    if not path.exists() and path.with_suffix(".gz").exists():
        path = path.with_suffix(".gz")
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        magic, *shape = struct.unpack_from(f">{rank + 1}I", content)
        values = bytearray(content[4 * (rank + 1) :])
        if magic != 0x800 + rank or len(values) != math.prod(shape):
            raise ValueError("its header does not match its size")
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise InputError(
            f"{path} is truncated or corrupt ({summarize_error(error)}); download it again"
        ) from None
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
