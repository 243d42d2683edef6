"""Corrupted test sets in the layout of CIFAR-10-C: `labels.npy`, and a file for each corruption."""

import re
from pathlib import Path
from tokenize import TokenError

import numpy as np

from toughen.data.readers.files import list_visible_files
from toughen.data.splits import DatasetSplits, LoadOptions
from toughen.data.tensors import build_split
from toughen.errors import InputError, make_unknown_name_error, summarize_error

LABELS_FILE = "labels.npy"
_SEVERITY_COUNT = 5


def has_corruptions(directory: Path) -> bool:
    """Return whether `directory` has `labels.npy` and another `.npy` file."""
    names = [path.name for path in list_visible_files(directory, "*.npy")]
    return LABELS_FILE in names and len(names) > 1


def read_corruptions(directory: Path, options: LoadOptions) -> DatasetSplits:
    """Read the corruption that `options.split` names.

    Each file has the same test images at five severities, in increasing order.

    Args:
        directory: Contains `labels.npy` and files such as `fog.npy`.
        options: Its `split` is a corruption (`fog`), or one severity of it (`fog-3`).

    Returns:
        The images as `train`, like other data that is only a test split.

    Raises:
        InputError: If `options.split` is unset or unknown, or a file is corrupt or mismatched.
    """
    paths = {path.stem: path for path in list_visible_files(directory, "*.npy")}
    del paths[Path(LABELS_FILE).stem]
    if options.split is None:
        raise InputError(
            f"{directory} has only the test splits {', '.join(paths)}; evaluate one with "
            "--split NAME (split=...), or one severity of it with NAME-1 to NAME-5"
        )
    name, severity = options.split, None
    if name not in paths and (match := re.fullmatch(r"(.+)-(\d+)", name)):
        name, severity = match[1], int(match[2])
    if name not in paths:
        raise make_unknown_name_error("split", name, paths)
    images, labels = _map_array(paths[name]), _map_array(directory / LABELS_FILE)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or labels.shape[:1] != images.shape[:1]:
        raise InputError(
            f"{paths[name]} has shape {images.shape} and {LABELS_FILE} has {labels.shape}; "
            "they need the shapes (samples, height, width, channels) and (samples,)"
        )
    base_image_count = _count_base_images(labels)
    if severity is not None:
        rows = _select_severity(base_image_count, severity, options.split)
        images, labels = images[rows], labels[rows]
    split = build_split(np.array(images.transpose(0, 3, 1, 2), order="C"), np.array(labels))
    return DatasetSplits(
        name=f"{directory.name}/{options.split}",
        train=split,
        test=None,
        is_transposed=True,
        selected_split=options.split,
        base_image_count=base_image_count if severity is None else None,
    )


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError, EOFError) as error:
        raise InputError(
            f"{path} is truncated or corrupt ({summarize_error(error)}); download it again"
        ) from None


def _count_base_images(labels: np.ndarray) -> int | None:
    """Return the size of the test set that `labels` repeats for each severity, if it does."""
    size = len(labels) // _SEVERITY_COUNT
    is_repeated = np.array_equal(labels, np.concatenate([labels[:size]] * _SEVERITY_COUNT))
    return size if is_repeated else None


def _select_severity(base_image_count: int | None, severity: int, split: str) -> slice:
    if not 1 <= severity <= _SEVERITY_COUNT:
        raise InputError(f"split={split!r} has severity {severity}; choose from 1 to 5")
    if base_image_count is None:
        raise InputError(
            f"split={split!r} selects a severity, but {LABELS_FILE} does not repeat one test "
            "set five times; omit the severity"
        )
    return slice((severity - 1) * base_image_count, severity * base_image_count)
