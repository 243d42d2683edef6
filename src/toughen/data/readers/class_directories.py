"""Datasets stored as a directory for each class, with or without directories for the splits."""

import os
from collections.abc import Iterator
from pathlib import Path

from toughen.data.decoders import SUFFIXES, get_suffix
from toughen.data.labels import check_unlabeled_marker
from toughen.data.manifest import FileManifest, normalize_class_name
from toughen.data.readers.files import is_visible
from toughen.data.split_names import (
    ROLE_BY_NAME,
    ROLES,
    find_role,
    get_role_table,
    resolve_split_names,
)
from toughen.data.splits import LoadOptions
from toughen.errors import InputError


def read_class_directories(root: Path, options: LoadOptions) -> FileManifest:
    """List the files of the layout CLASS/FILE, SPLIT/CLASS/FILE or CLASS/SPLIT/FILE.

    Args:
        root: The dataset's directory.
        options: Its `split_version` selects the rules for split names.

    Returns:
        The files, labeled by their class directory.

    Raises:
        InputError: If there are no class directories, or the layout is ambiguous.
    """
    split_version = options.split_version
    directories = _list_nonempty_directories(root)
    splits = _find_split_directories(directories, split_version)
    if not splits and len(directories) == 1 and not _has_sample_files(directories[0]):
        return read_class_directories(directories[0], options)  # an extracted archive
    manifest = FileManifest(root.name, root, root)
    single_split = {root: get_role_table(split_version).get(root.name.lower(), "train")}
    for directory, split in (splits or single_split).items():
        _add_classes(manifest, directory, split)
    if not splits and split_version > 1:
        _check_classes_are_not_splits(directories)
        manifest.splits = _find_inner_splits(manifest) or manifest.splits
    if split_version > 1:
        check_unlabeled_marker(manifest.labels, lambda row: str(root / manifest.files[row]))
    return manifest


def read_tiny_imagenet(root: Path, options: LoadOptions) -> FileManifest:
    """List Tiny ImageNet's files. `val` is the test split, as in the literature."""
    classes = sorted((root / "wnids.txt").read_text(encoding="utf-8-sig").split())
    manifest = FileManifest(root.name, root, root, classes=classes)
    _add_classes(manifest, root / "train", "train")
    annotations = (root / "val" / "val_annotations.txt").read_text(encoding="utf-8-sig")
    rows = [line.split() for line in annotations.splitlines() if line.strip()]
    if any(len(row) < 2 for row in rows):
        raise InputError(f"{root}/val/val_annotations.txt is truncated; download it again")
    # Found by name, since many copies have the validation images in class directories.
    path_by_name = {
        name.rpartition("/")[2]: name for name in _iterate_sample_files(root / "val", "val/")
    }
    for name, label, *_ in rows:
        manifest.add([path_by_name.get(name, f"val/images/{name}")], label, "test")
    return manifest


def _add_classes(manifest: FileManifest, directory: Path, split: str) -> None:
    classes = _list_nonempty_directories(directory)
    if not classes:
        raise InputError(
            f"{directory} has no class directories of images, audio or video; arrange the files "
            "as CLASS/FILE, or list them with their labels in a CSV"
        )
    for entry in classes:
        prefix = f"{entry.relative_to(manifest.root).as_posix()}/"
        manifest.add(
            sorted(_iterate_sample_files(entry, prefix), key=normalize_class_name),
            entry.name,
            split,
        )


def _find_split_directories(directories: list[Path], split_version: int) -> dict[Path, str]:
    table = get_role_table(split_version)
    split_directories = [directory for directory in directories if directory.name.lower() in table]
    # Alongside `bus` and `car`, `train` is a class.
    if len(split_directories) == 1 < len(directories) or all(
        map(_has_sample_files, split_directories)
    ):
        return {}
    if split_version > 1:
        # Any other directory of the same classes is an extra test split.
        classes = _list_class_names(split_directories[0])
        others = (
            path
            for path in directories
            if path not in split_directories and not _has_sample_files(path)
        )
        split_directories += [
            directory for directory in others if _list_names(directory) <= classes
        ]
    splits = resolve_split_names([directory.name for directory in split_directories], split_version)
    return {directory: splits[directory.name] for directory in split_directories}


def _find_inner_splits(manifest: FileManifest) -> list[str] | None:
    """Return each file's split if the layout is CLASS/SPLIT/FILE."""
    names = [name.partition("/")[2].rpartition("/")[0].partition("/")[0] for name in manifest.files]
    splits = resolve_split_names(names, split_version=2)
    if len(set(splits.values()) & set(ROLES)) < 2:
        return None
    if "" in splits:
        raise InputError(
            f"{manifest.root / manifest.files[names.index('')]} is in no split, and other files "
            "are; move it into a train, val or test directory"
        )
    return [splits[name] for name in names]


def _check_classes_are_not_splits(directories: list[Path]) -> None:
    if len(directories) > 1 and all(
        directory.name.lower() in ROLE_BY_NAME for directory in directories
    ):
        raise InputError(
            f"{directories[0]} and {directories[1].name} look like splits, but have no class "
            "directories; arrange the files as SPLIT/CLASS/FILE, or list them in a CSV"
        )
    for directory in directories:
        if find_role(directory.name) and not _has_sample_files(directory):
            class_names = _list_class_names(directory)
            for other in directories:
                if other != directory and len(class_names & _list_class_names(other)) > 1:
                    raise InputError(
                        f"{directory} and {other.name} look like splits; rename them train, val "
                        "or test, or if they are classes list the files in a CSV"
                    )


def _list_names(directory: Path) -> set[str]:
    return {path.name for path in _list_nonempty_directories(directory)}


def _list_class_names(directory: Path) -> set[str]:
    """Also handle an archive that was extracted into a directory of its own name."""
    nested = directory / directory.name
    return _list_names(nested if nested.is_dir() else directory)


def _list_nonempty_directories(root: Path) -> list[Path]:
    directories = (path for path in root.iterdir() if is_visible(path.name) and path.is_dir())
    nonempty = (directory for directory in directories if any(_iterate_sample_files(directory)))
    return sorted(nonempty, key=lambda directory: normalize_class_name(directory.name))


def _has_sample_files(directory: Path) -> bool:
    return any(_is_sample(path.name) and not path.is_dir() for path in directory.iterdir())


def _is_sample(name: str) -> bool:
    return is_visible(name) and get_suffix(name) in SUFFIXES


def _iterate_sample_files(
    directory: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    if (resolved := directory.resolve()) in ancestors:  # a symbolic link cycle
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                if is_visible(entry.name):
                    nested_prefix = f"{prefix}{entry.name}/"
                    yield from _iterate_sample_files(
                        Path(entry.path), nested_prefix, (*ancestors, resolved)
                    )
            elif _is_sample(entry.name):
                yield prefix + entry.name
