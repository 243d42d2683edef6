"""The labeled files of a dataset, before they are decoded."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from toughen.data.decoders import Content, Decoder, select_decoder_type


@dataclass
class FileManifest:
    """A reader's list of files, with the class name and the split of each."""

    name: str
    source: Path
    root: Path
    files: list[str] = field(default_factory=list)  # relative to `root`
    labels: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    classes: list[str] | None = None  # if the source defines their order
    split_key: str = ""  # identifies a split that depends on the decoded values

    def add(self, files: list[str], label: str, split: str) -> None:
        """Append `files`, which all have the class `label` and belong to `split`."""
        self.files += files
        self.labels += [normalize_class_name(label)] * len(files)
        self.splits += [split] * len(files)

    @property
    def decoder_type(self) -> type[Decoder]:
        return select_decoder_type(self.files)

    def iterate_contents(self, max_count: int | None = None) -> Iterator[Content]:
        """Yield every file, or an evenly spaced subset of at most `max_count`."""
        stride = math.ceil(len(self.files) / max_count) if max_count else 1
        return (os.path.join(self.root, name) for name in self.files[::stride])  # noqa: PTH118

    def compute_cache_key(self) -> str:
        """Return a key that changes when a file or `split_key` changes."""
        return compute_stat_digest(self.list_paths()) + self.split_key

    def list_paths(self) -> Iterable[str]:
        """Return the paths whose modification invalidates the cache."""
        return map(str, self.iterate_contents())


def compute_stat_digest(paths: Iterable[str]) -> str:
    """Hash the name, size and timestamps of each of `paths`."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):  # decoding reports the missing files
            status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
            # The change time reveals a replacement with the same size and modification time.
            digest.update(b"/%d/%d/%d/" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()


def normalize_class_name(text: str) -> str:
    """Normalize `text` to NFC, since macOS stores an accented letter as two code points."""
    return normalize("NFC", text).strip()


def has_only_integers(names: Iterable[str]) -> bool:
    """Return whether all `names` are non-negative integers."""
    return all(re.fullmatch(r"\d{1,9}", name) for name in names)


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Return the unique `names`, sorted numerically if all are integers and otherwise as text."""
    unique_names = sorted(set(names))
    return sorted(unique_names, key=int) if has_only_integers(unique_names) else unique_names
