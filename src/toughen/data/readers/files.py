"""Listing files without the hidden and system files that accompany a dataset."""

from pathlib import Path

_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_visible(name: str) -> bool:
    """Return whether a file or directory `name` is neither hidden nor created by the system."""
    return not name.startswith(_HIDDEN_PREFIXES)


def list_visible_files(directory: Path, pattern: str) -> list[Path]:
    """Return the visible files under `directory` that match the glob `pattern`, sorted."""
    return sorted(
        path
        for path in directory.glob(pattern)
        if all(map(is_visible, path.relative_to(directory).parts)) and path.is_file()
    )
