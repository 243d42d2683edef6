"""Partial results of a long job, from which it resumes after an interruption."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from toughen.errors import InputError
from toughen.storage.files import read_tensors, write_tensors


class Journal:
    """The numbered entries of one job.

    Args:
        directory: The parent directory, which other jobs may share.
        key: Identifies the job, and names its subdirectory.
    """

    def __init__(self, directory: Path, key: str) -> None:
        self.directory = directory / key
        self.directory.mkdir(parents=True, exist_ok=True)

    def read(self, index: int) -> tuple[dict[str, Tensor], Any] | None:
        """Return the tensors and metadata of an entry, or None if it is missing or corrupt."""
        try:
            return read_tensors(self._get_entry_path(index))
        except InputError:
            return None

    def write(self, index: int, tensors: dict[str, Tensor], metadata: object) -> None:
        """Store `tensors` and JSON-serializable `metadata` as the entry `index`."""
        # An identical job that finishes first deletes the directory; then nothing needs resuming.
        with suppress(FileNotFoundError):
            write_tensors(self._get_entry_path(index), tensors, metadata)

    def discard(self) -> None:
        """Delete the job's entries."""
        for path in self.directory.glob("*.safetensors*"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()

    def _get_entry_path(self, index: int) -> Path:
        return self.directory / f"{index}.safetensors"
