from pathlib import Path

import pytest

from toughen.storage.files import atomic_write_directory


def list_tree(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_atomic_write_directory_new_path_appears_complete_with_default_mode():
    path = Path("parent/new")
    with atomic_write_directory(path) as temporary_directory:
        (temporary_directory / "a").touch()
        assert not path.exists()
    assert list_tree(path.parent) == ["new", "new/a"]
    assert path.stat().st_mode == path.parent.stat().st_mode


def test_atomic_write_directory_existing_path_replaces_only_written_files():
    path = Path("existing")
    path.mkdir()
    for name in ("a", "b"):
        (path / name).write_text("old")
    with atomic_write_directory(path) as temporary_directory:
        (temporary_directory / "a").write_text("new")
    assert {file.name: file.read_text() for file in path.iterdir()} == {"a": "new", "b": "old"}


@pytest.mark.parametrize("name", ["existing", "new"])
def test_atomic_write_directory_error_in_block_changes_nothing(name):
    parent = Path("parent")
    (parent / "existing").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt), atomic_write_directory(parent / name) as directory:
        (directory / "a").touch()
        raise KeyboardInterrupt
    assert list_tree(parent) == ["existing"]
