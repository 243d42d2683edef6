"""Atomic reading and writing of JSON and tensor files."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from toughen.errors import InputError, summarize_error

_FILE_MANAGER_METADATA = (".DS_Store", "Thumbs.db", "desktop.ini")


def get_cache_directory() -> Path:
    """Return `TOUGHEN_CACHE` if it is set, and else the platform's user cache directory."""
    return Path(os.environ.get("TOUGHEN_CACHE") or user_cache_path("toughen"))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose content replaces `path` if the block completes.

    Raises:
        OSError: If writing fails. The error names `path`, not the temporary file.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        temporary_path.chmod(default_mode)  # safetensors creates files with mode 0600
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.strerror is None or error.filename not in (None, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_write_directory(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, whose content moves to `path` if the block completes.

    Args:
        path: The target directory. A new one appears complete, in one rename. In an existing
            one, each file is replaced atomically and other files are kept.
    """
    is_new = not path.is_dir()
    parent = path.parent if is_new else path
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=parent, prefix=".partial-") as private_directory:
        # A subdirectory has the default permissions, unlike the `TemporaryDirectory` itself.
        temporary_directory = Path(private_directory, "content")
        temporary_directory.mkdir()
        yield temporary_directory
        if is_new:
            temporary_directory.rename(path)
        else:
            for entry in list(temporary_directory.iterdir()):
                entry.replace(path / entry.name)


def list_visible(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted matches of `pattern` in `directory`, without hidden files."""
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def list_contents(directory: Path) -> list[Path]:
    """Return the entries of `directory`, without the metadata that file managers leave in it."""
    return [
        path
        for path in directory.glob("*")
        if path.name not in _FILE_MANAGER_METADATA and not path.name.startswith("._")
    ]


def check_directory_empty(directory: Path, ignored: Collection[Path] = ()) -> None:
    """Check that `directory` is absent, or has no entries other than those in `ignored`.

    Raises:
        InputError: If it is a file or has other entries.
    """
    if directory.is_file() or any(path not in ignored for path in list_contents(directory)):
        raise InputError(f"{directory} exists and is not an empty directory; choose another")


def write_json(path: Path, value: object) -> None:
    """Write `value` atomically as strict JSON, which has no NaN or infinity."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8"
        )


def read_json(path: Path) -> Any:
    """Return the parsed content of a JSON file.

    Raises:
        InputError: If the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is corrupt ({error}); restore it from a backup") from None


def read_versioned_json(path: Path, max_format: int) -> Any:
    """Return the content of a JSON file that toughen wrote with a `format` key.

    Raises:
        InputError: If the file is corrupt, has no format, or has one above `max_format`.
    """
    record = read_json(path)
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by toughen; check the path")
    if version > max_format:
        raise InputError(
            f"{path} has format {version}, but this version reads formats up to {max_format}; "
            "upgrade toughen"
        )
    return record


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: object = None) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The target file.
        tensors: Tensors by name, on any device. They may share memory.
        metadata: Any JSON-serializable value, to store in the file's header.

    Raises:
        OSError: If writing fails.
    """
    cpu_tensors, storage_pointers = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        pointer = tensor.untyped_storage().data_ptr()
        # safetensors rejects tensors that share memory, as tied weights do.
        cpu_tensors[name] = tensor.clone() if pointer in storage_pointers else tensor
        storage_pointers.add(pointer)
    header = {"toughen": json.dumps(metadata)} if metadata else None
    with atomic_write(path) as temporary_path:
        try:
            save_file(cpu_tensors, temporary_path, metadata=header)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {summarize_error(error)}") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Read a safetensors file.

    Returns:
        The tensors by name, and the metadata passed to `write_tensors` or None.

    Raises:
        InputError: If the file is missing or corrupt.
    """
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path")
    # `safe_open` opens the path twice, and an active run may replace the file in between.
    content = path.read_bytes()
    try:
        tensors = load(content)
        header_size = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + header_size])
        return tensors, json.loads(header.get("__metadata__", {}).get("toughen", "null"))
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or corrupt ({summarize_error(error)}); restore it from a backup"
        ) from None


def add_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each key changed to `prefix/key`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def strip_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Invert `add_key_prefix`, dropping the tensors whose keys lack `prefix`."""
    start = f"{prefix}/"
    return {key.removeprefix(start): item for key, item in tensors.items() if key.startswith(start)}


def compute_fingerprint(*parts: object) -> str:
    """Return a 64-bit hex digest of the content of tensors and the `repr` of other `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(repr((part.shape, part.dtype)).encode())
            digest.update(
                part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:16]
