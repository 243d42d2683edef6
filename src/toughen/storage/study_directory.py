"""The directory of one study. docs/studies.md describes its files."""

from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from toughen.errors import InputError
from toughen.storage.files import (
    check_directory_empty,
    list_visible,
    read_json,
    read_versioned_json,
    write_json,
)
from toughen.storage.records import StudyRecord
from toughen.storage.schema import check_keys

FORMAT = 1


class StudyDirectory:
    """The paths of a study's files, and access to its records.

    Args:
        path: The directory, which need not exist yet.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record = self.path / "study.json"
        self._runs_directory = self.path / "runs"
        self._locks_directory = self.path / ".locks"

    def get_run_path(self, key: str) -> Path:
        """Return the directory of the run with this `key`."""
        return self._runs_directory / Path(key).name

    def list_runs(self) -> list[str]:
        """Return the key of each run that has a run.json."""
        directories = list_visible(self._runs_directory, "*")
        return [path.name for path in directories if (path / "run.json").is_file()]

    def get_shared_checkpoint_path(self, key: str) -> Path:
        """Return the directory of the shared checkpoint with this `key`."""
        return self.path / "prefixes" / key

    def get_lock(self, name: str) -> BaseFileLock:
        """Return the inter-process lock called `name`, without acquiring it."""
        return FileLock(self._locks_directory / name)

    def open(self, record: StudyRecord) -> None:
        """Create the study or update its record. Runs that `record` no longer lists are kept.

        Raises:
            InputError: If the directory contains another study or unrelated files.
        """
        if not (self.record.exists() or self._locks_directory.exists()):
            check_directory_empty(self.path)
        with self.get_lock("study"):
            if self.record.exists() and (name := self.read_record()["name"]) != record["name"]:
                raise InputError(f"{self.path} holds the study {name}; choose another directory")
            write_json(self.record, {"format": FORMAT, **record})
            self._runs_directory.mkdir(exist_ok=True)

    def read_record(self) -> StudyRecord:
        """Return the content of study.json.

        Raises:
            InputError: If the file is corrupt or in a newer format.
        """
        record = read_versioned_json(self.record, FORMAT)
        check_keys(record, StudyRecord, self.record)
        return record

    def read_run_metadata(self, key: str) -> dict[str, Any]:
        """Return the metadata stored beside a run: any of `identity`, `peak_bytes` and `error`."""
        path = self._get_metadata_path(key)
        return read_json(path) if path.exists() else {}

    def update_run_metadata(self, key: str, **values: object) -> None:
        """Merge `values` into the metadata of the run with this `key`."""
        write_json(self._get_metadata_path(key), self.read_run_metadata(key) | values)

    def _get_metadata_path(self, key: str) -> Path:
        return self.get_run_path(key).with_suffix(".json")
