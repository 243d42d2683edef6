import hashlib
import tarfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from data_fixtures import (
    write_cifar10_pickles,
    write_idx,
)

from toughen import InputError
from toughen.data import load_data
from toughen.data.downloads import Download
from toughen.data.registry import DATASETS


@pytest.fixture
def download_server(tmp_path, monkeypatch):
    """Serve the downloads of MNIST and CIFAR-10 from a loopback server, and yield its directory."""
    write_idx(tmp_path / "site", is_gzipped=True)
    write_cifar10_pickles(tmp_path / "cifar-10-batches-py")
    with tarfile.open(tmp_path / "site/cifar.tar.gz", "w:gz") as archive:
        archive.add("cifar-10-batches-py")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, pattern in (("mnist", "*ubyte.gz"), ("cifar10", "*.tar.gz")):
            files = (tmp_path / "site").glob(pattern)
            md5_by_file = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in files}
            url = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(
                DATASETS, name, replace(DATASETS[name], source=Download(url, md5_by_file))
            )
        yield tmp_path / "site"
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_download_dataset_second_load_uses_the_cache(download_server, name, capsys):
    first = load_data(name)
    for path in download_server.iterdir():
        path.unlink()
    assert first.name == name
    assert torch.equal(load_data(name).train.inputs, first.train.inputs)
    assert capsys.readouterr().out == ""


def test_download_dataset_failure_leaves_no_partial_directory(download_server):
    archive = download_server / "cifar.tar.gz"
    content = archive.read_bytes()
    archive.write_bytes(content[:-100])
    with pytest.raises(InputError, match="wrong checksum"):
        load_data("cifar10")
    archive.unlink()
    with pytest.raises(InputError, match="404"):
        load_data("cifar10")
    archive.write_bytes(content)
    assert len(load_data("cifar10").train) == 50


def test_download_dataset_wrong_checksum_is_not_extracted(download_server, tmp_path):
    Path("planted").touch()
    with tarfile.open(download_server / "cifar.tar.gz", "w:gz") as archive:
        archive.add("planted", "../../escaped")
    with pytest.raises(InputError, match="wrong checksum"):
        load_data("cifar10")
    assert not list(tmp_path.rglob("escaped"))
