import os
import shutil
from pathlib import Path

import pytest
import torch
from data_fixtures import (
    GRADIENT_IMAGE,
    NO_TEST_SPLIT,
    save_image_file,
    write_class_directories,
)
from PIL import Image

import toughen
from toughen import InputError
from toughen.data import load_data
from toughen.data.decoders import ImageDecoder


def test_load_decoded_cache_all_unreadable_files_are_named_in_error(monkeypatch):
    monkeypatch.setattr("toughen.data.decoders.base.MAX_PIXEL_COUNT", 1000)
    write_class_directories("dataset", {"a": 3, "b": 3})
    Path("dataset/a/empty.jpg").touch()
    save_image_file(GRADIENT_IMAGE, "dataset/b/cut.png")
    os.truncate("dataset/b/cut.png", 60)
    save_image_file(Image.new("L", (40, 40)), "dataset/b/huge.png")
    Path("dataset/b/gone.png").symlink_to("nowhere.png")
    with pytest.raises(InputError, match="4 of the 10 files") as error:
        toughen.train(None, "dataset", out="run")
    for expected_text in (
        "empty.jpg",
        "cut.png",
        "gone.png",
        "huge.png: 40 x 40 is over the limit",
    ):
        assert expected_text in str(error.value)
    assert not Path("run").exists()
    assert not list(Path("cache").rglob("*.bin*"))


def test_load_decoded_cache_files_are_decoded_again_only_after_a_change(monkeypatch):
    write_class_directories("dataset", {"a": 2, "b": 2})
    decoded, decode = [], ImageDecoder.decode
    monkeypatch.setattr(ImageDecoder, "decode", lambda *given: decoded.append(1) or decode(*given))
    first = load_data("dataset", NO_TEST_SPLIT)
    assert (load_data("dataset", NO_TEST_SPLIT).digest, len(decoded)) == (first.digest, 4)

    before = Path("dataset/a/0.png").stat()
    shutil.copyfile("dataset/a/1.png", "dataset/a/0.png")
    os.utime("dataset/a/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = load_data("dataset", NO_TEST_SPLIT)
    assert torch.equal(*changed.train.inputs[:2]) and not torch.equal(*first.train.inputs[:2])
    [entry] = Path("cache").rglob("*.bin")
    digest = changed.digest
    del changed
    os.truncate(entry, 10)
    assert load_data("dataset", NO_TEST_SPLIT).digest == digest != first.digest
