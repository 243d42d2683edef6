import shutil
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from data_fixtures import (
    GRADIENT_IMAGE,
    get_levels,
    save_image_file,
    write_class_directories,
    write_image,
)
from PIL import Image

from toughen import InputError
from toughen.data import load_data


@pytest.mark.parametrize(
    "pattern", ["dataset/{split}/{label}/0.png", "dataset/{label}/{split}/0.png"]
)
def test_read_class_directories_other_splits_are_extra_tests(pattern):
    for level, split in enumerate(["train", "test", "eval", "blurred"]):
        for label in "ab":
            write_image(pattern.format(split=split, label=label), level)
    data = load_data("dataset")
    assert (data.classes, get_levels(data.train)) == (("a", "b"), [0, 0])
    assert get_levels(data.test) == [1, 1]
    extras = {name: get_levels(split) for name, split in data.extra_tests.items()}
    assert extras == {"eval": [2, 2], "blurred": [3, 3]}


def test_read_class_directories_splits_without_classes_are_rejected():
    write_image("dataset/train/0.png", 0)
    write_image("dataset/test/0.png", 1)
    with pytest.raises(InputError, match="look like splits, but have no class directories"):
        load_data("dataset")


def test_read_class_directories_only_validation_and_test_gives_the_test_split():
    write_image("dataset/val/a/0.png", 0)
    write_image("dataset/test/a/0.png", 1)
    data = load_data("dataset")
    assert (get_levels(data.train), get_levels(data.extra_tests["validation"])) == ([1], [0])


def test_read_tiny_imagenet_test_labels_come_from_annotations():
    for name, value in (("n02", 20), ("n01", 10)):
        write_image(f"dataset/train/{name}/images/a.JPEG", value)
    write_image("dataset/val/images/val_0.JPEG", 20)
    write_image("dataset/val/images/val_1.JPEG", 10)
    Path("dataset/wnids.txt").write_text("n02\nn01\n")
    annotations = Path("dataset/val/val_annotations.txt")
    annotations.write_text("val_0.JPEG\tn02\t0\t0\t1\t1\nval_1.JPEG\tn01\t0\t0\t1\t1\n")
    data = load_data("dataset")
    for split in (data.train, data.test):
        assert torch.equal(split.inputs[:, 2, 0, 0].long(), 10 + 10 * split.labels)
    annotations.write_text("val_0.JPEG\tn03\t0\t0\t1\t1\n")
    with pytest.raises(InputError, match="'n03', which the training split lacks"):
        load_data("dataset")


def test_read_class_directories_split_without_a_class_matches_by_name():
    for path, value in (("train/cat/1.png", 1), ("train/dog/1.PNG", 2), ("test/dog/1.png", 2)):
        write_image(f"dataset/{path}", value)
    Path("dataset/train/cat/._1.png").write_text("not an image")
    Path("dataset/train/cat/Thumbs.db").write_text("not an image")
    data = load_data("dataset")
    assert (data.classes, len(data.train), data.test.labels.tolist()) == (("cat", "dog"), 2, [1])


def test_read_class_directories_hidden_and_unrelated_files_are_ignored():
    write_class_directories("clean", {"cat": 12, "élan": 12})
    shutil.copytree("clean", "messy/unzipped")
    root = Path("messy/unzipped")
    (root / "élan").rename(root / normalize("NFD", "élan"))
    for path in (root / "cat").iterdir():
        path.rename(path.with_suffix(".PNG"))
    for name in ("cat/Thumbs.db", "cat/._0.png", "cat/notes.txt", ".DS_Store", "README.md"):
        (root / name).write_text("not an image")
    for name in ("../__MACOSX/cat/0.png", "cat/.ipynb_checkpoints/0.png", ".trash/0.png"):
        save_image_file(GRADIENT_IMAGE, root / name)
    (root / "empty").mkdir()
    (root / "cat/loop").symlink_to((root / "cat").resolve())
    clean, actual = load_data("clean"), load_data("messy")
    assert actual.classes == clean.classes == ("cat", "élan")
    for name, split in clean.splits.items():
        assert torch.equal(actual.splits[name].inputs, split.inputs)
        assert torch.equal(actual.splits[name].labels, split.labels)


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        (["Train", "valid", "TEST"], {"train": 20, "validation": 20, "test": 20}),
        (["train", "val"], {"train": 20, "test": 20}),
        (["train"], {"train": 18, "test": 2}),
        (["test"], {"train": 20}),
    ],
)
def test_read_class_directories_split_names_determine_the_splits(directories, sizes):
    for directory in directories:
        write_class_directories(f"dataset/{directory}", {"a": 10, "b": 10})
    assert {name: len(split) for name, split in load_data("dataset").splits.items()} == sizes


def test_read_class_directories_train_among_classes_is_a_class():
    write_class_directories("dataset", {"bus": 2, "train": 2})
    assert load_data("dataset").classes == ("bus", "train")


@pytest.mark.parametrize("names", [("seg_train", "seg_test"), ("train", "holdout")])
def test_read_class_directories_unknown_split_names_raise_input_error(names):
    for name in names:
        for label in ("cat", "dog"):
            save_image_file(Image.new("RGB", (8, 8)), f"dataset/{name}/{label}/0.png")
    with pytest.raises(InputError, match="look like splits"):
        load_data("dataset")


def test_read_class_directories_unlabeled_marker_is_rejected():
    for level, label in enumerate(("-1", "0", "1", "2")):
        write_image(f"dataset/{label}/{level}.png", level)
    with pytest.raises(InputError, match=r"0\.png has the missing label '-1'"):
        load_data("dataset")
