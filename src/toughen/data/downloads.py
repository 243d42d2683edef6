"""Downloading public datasets into the cache directory."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from toughen.errors import InputError, summarize_error
from toughen.storage.files import atomic_write_directory, get_cache_directory


@dataclass(frozen=True)
class Download:
    """The files of a dataset, which are under one URL."""

    base_url: str
    md5_by_file: dict[str, str]  # MD5 is what the datasets' authors and torchvision publish


def get_download_directory(name: str) -> Path:
    """Return the dataset's directory in the cache, which exists once it is downloaded."""
    return get_cache_directory() / "data" / name


def download_dataset(name: str, download: Download) -> Path:
    """Download and extract a dataset, unless it is in the cache.

    Args:
        name: The name of its directory in the cache.
        download: Its files.

    Returns:
        The directory, which exists only once it is complete.

    Raises:
        InputError: If a download fails or has the wrong checksum.
    """
    directory = get_download_directory(name)
    if directory.is_dir():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():  # another process may have finished while this one waited
            with atomic_write_directory(directory) as temporary_directory:
                _download_files(download, temporary_directory)
    return directory


def _download_files(download: Download, directory: Path) -> None:
    from torchvision.datasets.utils import download_and_extract_archive  # slow to import

    for file_name, md5 in download.md5_by_file.items():
        url = download.base_url + file_name
        try:
            with (
                TemporaryDirectory(dir=directory) as archive_directory,
                redirect_stdout(sys.stderr),
            ):
                download_and_extract_archive(url, archive_directory, directory, md5=md5)
        except (OSError, HTTPException, RuntimeError) as error:
            # torchvision reports a wrong checksum as a RuntimeError.
            reason = "wrong checksum" if isinstance(error, RuntimeError) else summarize_error(error)
            raise InputError(
                f"cannot download {url} ({reason}); try again, or pass the path of a copy"
            ) from None
