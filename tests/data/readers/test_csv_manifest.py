from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from data_fixtures import (
    NO_TEST_SPLIT,
    get_levels,
    write_image,
)
from PIL import Image

import toughen
from toughen import InputError, Threat
from toughen.data import LoadOptions, load_data


def load_table(heading, cells, **options):
    for level in range(len(cells)):
        write_image(f"{level}.png", level)
    rows = [f"{level}.png,{cell}" for level, cell in enumerate(cells)]
    Path("labels.csv").write_text("\n".join([heading, *rows]), encoding="utf-8")
    return load_data("labels.csv", LoadOptions(whole=True, **options))


VALID_CSV = "path,label\nimages/a b.png,café\nimages/é.png,dog\n"


@pytest.fixture
def image_files():
    Path("dataset/images").mkdir(parents=True)
    for name, value in (("a b", 1), ("é", 2), ("c", 3)):
        Image.new("L", (4, 4), value).save(f"dataset/images/{name}.png")


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [
        ("Usage", "Training", "PublicTest"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
        ("data set", "train", "evaluation"),
    ],
)
def test_read_csv_split_column_is_used(heading, train, test):
    data = load_table(f"filepaths,labels,{heading}", [f"a,{train}", f"b,{train}", f"a,{test}"])
    assert (get_levels(data.train), get_levels(data.test)) == ([0, 1], [2])


@pytest.mark.parametrize(
    ("heading", "cells", "message"),
    [
        ("stage", ["train", "", "test"], "line 3 has no value in the column 'stage'"),
        ("stage", ["train", "holdout", "train"], "line 3: unknown split 'holdout'.*column 'stage'"),
        ("partition", ["0", "1", "2"], "line 2: unknown split '0'.*column 'partition'"),
        ("is_test", ["0", "", "1"], "line 3 has '' in the column 'is_test'"),
        ("is_valid", ["1", "1", "0"], "'is_valid', which may not mean validation"),
    ],
)
def test_read_csv_uninterpretable_split_names_column_and_line(heading, cells, message):
    with pytest.raises(InputError, match=message):
        load_table(f"path,label,{heading}", [f"a,{cell}" for cell in cells])


def test_read_csv_unrelated_column_is_ignored():
    data = load_table("path,label,vehicle", ["a,train", "a,bus", "b,car"])
    assert (get_levels(data.train), data.test) == ([0, 1, 2], None)


def test_read_csv_splits_in_paths_are_used():
    write_image("images/train/1.png", 1)
    write_image("images/test/2.png", 2)
    Path("labels.csv").write_text("images/train/1.png,a\nimages/test/2.png,a\n")
    assert get_levels(load_data("labels.csv").test) == [2]


@pytest.mark.parametrize("label", ["NaN", "NA", "n/a", "NULL", "#N/A", "None", "?"])
def test_read_csv_missing_label_is_rejected_by_line(label):
    with pytest.raises(InputError, match="line 3 has the missing label"):
        load_table("path,label", ["2", label, "10"])


def test_read_csv_none_among_words_is_a_class():
    assert load_table("path,label", ["none", "crack"]).classes == ("crack", "none")


def test_read_csv_full_width_digit_is_normalized():
    data = load_table("path,label", ["10", "\N{FULLWIDTH DIGIT TWO}", "2"])
    assert (data.classes, data.train.labels.tolist()) == (("2", "10"), [1, 0, 0])


def test_read_csv_version_1_reads_as_format_1_did():
    data = load_table("path,label,stage", ["1,train", "NaN,", "1,test"], split_version=1)
    assert (data.classes, len(data.train)) == (("1", "NaN"), 3)


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV.encode(),
        VALID_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_CSV.replace("\n", "\r").encode(),
        VALID_CSV.replace(",", ";").encode("cp1252"),
        VALID_CSV.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + VALID_CSV.replace(",", ";")).encode(),
        ("My labels,\n,\n" + VALID_CSV + ",\n\n").encode(),
        VALID_CSV.replace("/", "\\").replace(",", " , ").encode(),
        normalize("NFD", VALID_CSV).encode(),
        VALID_CSV.partition("\n")[2].encode(),
        (VALID_CSV + "./images/é.png,dog").encode(),
        'Notes,Label,File Name,\n"a, b","café","images/a b.png",\n,dog,images/é.png\n'.encode(),
    ],
)
def test_read_csv_spreadsheet_dialects_read_equally(image_files, content):
    Path("dataset/labels.CSV").write_bytes(content)
    data = load_data("dataset/labels.CSV", NO_TEST_SPLIT)
    assert (data.classes, get_levels(data.train)) == (("café", "dog"), [1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV + "images/c.png,\n", "line 4 has no path or no label"),
        (VALID_CSV + "images/c.png,Dog\n", "'Dog' and another row 'dog'"),
        (VALID_CSV + "images/c.png,dog.\n", "'dog.' and another row 'dog'"),
        (VALID_CSV + "images/é.png,café\n", "another label or split"),
        (VALID_CSV + "images/lost.png,dog\nimages/gone.png,dog", "(?s)lost.png: No such.*gone.png"),
        ("path,label,split\nimages/c.png,dog,tset\n", "line 2: unknown split 'tset'"),
        ("id,kind\n1,dog\n", "name them `path` and `label`"),
        ("path,label\n", "lists no files"),
    ],
)
def test_read_csv_invalid_table_names_the_cause(image_files, text, message):
    Path("dataset/labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_data("dataset/labels.csv")


def test_read_csv_split_column_equals_split_files(image_files):
    rows = ["images/a b.png,10", "images/é.png,9.0", "images/c.png,10"]
    Path("dataset/all.csv").write_text(
        "path,label,split\n{},train\n{},Train\n{},test".format(*rows)
    )
    Path("dataset/train.csv").write_text("\n".join(rows[:2]))
    Path("dataset/test.csv").write_text(rows[2])
    for data in map(load_data, ("dataset/all.csv", "dataset")):
        assert (data.classes, get_levels(data.test), data.test.labels) == (("9", "10"), [3], 1)


def test_evaluate_integer_labels_without_class_names_are_output_indices(image_files):
    Path("dataset/test.csv").write_text("images/c.png,2\n")
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4))
    model[1].bias.data[2] = 100
    assert toughen.evaluate(model, "dataset/test.csv", Threat(), attacks="fgsm").clean_accuracy == 1


def test_read_csv_partition_column_is_used(image_files):
    rows = ["images/a b.png,x,Train", "images/é.png,y,train", "images/c.png,x,test"]
    Path("dataset/labels.csv").write_text(
        "\n".join(["path,label,partition", *rows]), encoding="utf-8"
    )
    data = load_data("dataset/labels.csv")
    assert (get_levels(data.train), get_levels(data.test)) == ([1, 2], [3])


@pytest.mark.parametrize("labels", ["0 -1 1 2", "0 -1 1", "1 -1.0 2", "cat -1 dog"])
def test_read_csv_unlabeled_marker_is_rejected_by_line(labels):
    with pytest.raises(InputError, match=r"line 3 has the missing label '-1.*as \+1"):
        load_table("path,label", labels.split())


@pytest.mark.parametrize("labels", ["-1 1", "-1 +1", "-1 0 +1", "-2 -1 0 1 2"])
def test_read_csv_minus_one_among_signed_labels_is_a_class(labels):
    assert set(load_table("path,label", labels.split()).classes) == set(labels.split())


def test_read_csv_version_1_keeps_minus_one_and_ignores_split_id():
    data = load_table("path,label,split_id", ["0,0", "-1,0", "2,1"], split_version=1)
    assert (data.classes, len(data.train)) == (("-1", "0", "2"), 3)
