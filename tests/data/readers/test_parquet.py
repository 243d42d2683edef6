import json
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_fixtures import (
    get_levels,
)
from PIL import Image

from toughen import InputError
from toughen.data import LoadOptions, load_data
from toughen.data.loading import serialize_source


def write_shard(path, levels, **columns):
    def encode(level):
        Image.new("L", (4, 4), level).save(file := BytesIO(), "PNG")
        return file.getvalue()

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    defaults = {"image": list(map(encode, levels)), "label": [0] * len(levels)}
    pq.write_table(pa.table(defaults | columns), path)


def write_hub_shard(path, levels, labels):
    def encode(level):
        Image.new("L", (4, 4), level).save(file := BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}
    table = pa.table({"img": list(map(encode, levels)), "label": labels})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path)


@pytest.mark.parametrize(
    "pattern", ["data/{}-00000-of-00001.parquet", "{}/0000.parquet", "signs-{}_0.parquet"]
)
@pytest.mark.parametrize("test_name", ["test", "evaluation"])
def test_read_parquet_other_splits_are_extra_tests(pattern, test_name):
    for level, name in enumerate(["train", test_name, "contrast", "test_hard", "train_extra"]):
        write_shard("dataset/" + pattern.format(name), [level])
    data = load_data("dataset")
    assert (get_levels(data.train), get_levels(data.test)) == ([0], [1])
    extras = {name: get_levels(split) for name, split in data.extra_tests.items()}
    assert extras == {"contrast": [2], "test_hard": [3], "train_extra": [4]}


def test_read_parquet_unknown_split_and_no_test_is_rejected_except_in_version_1():
    write_shard("dataset/train-00000-of-00001.parquet", [1])
    write_shard("dataset/holdout-00000-of-00001.parquet", [2])
    with pytest.raises(InputError, match="the split 'holdout' and no test split"):
        load_data("dataset")
    assert get_levels(load_data("dataset", LoadOptions(whole=True, split_version=1)).train) == [
        2,
        1,
    ]


def test_read_parquet_shards_without_split_names_are_one_dataset():
    write_shard("dataset/a.parquet", [1])
    write_shard("dataset/b.parquet", [2])
    assert get_levels(load_data("dataset", LoadOptions(whole=True)).train) == [1, 2]


def test_read_parquet_column_cannot_move_test_rows_into_training():
    write_shard("dataset/train.parquet", [1], origin=["train"])
    write_shard("dataset/test.parquet", [2], origin=["train"])
    assert get_levels(load_data("dataset").train) == [1]


def test_read_parquet_null_split_names_column_and_row():
    write_shard("dataset.parquet", [1, 2, 3], part=["train", None, "test"])
    with pytest.raises(InputError, match=r"row 1 of .* no value in the column 'part'"):
        load_data("dataset.parquet")


def test_read_parquet_nan_label_is_rejected():
    write_shard("dataset.parquet", [1, 2], label=[1.0, float("nan")])
    with pytest.raises(InputError, match=r"row 1 of .* missing label 'nan'"):
        load_data("dataset.parquet")


def test_read_parquet_one_hot_labels_are_class_indices():
    write_shard("dataset.parquet", [1, 2], label=[[0, 1], [1, 0]])
    assert load_data("dataset.parquet").train.labels.tolist() == [1, 0]


def test_load_data_link_to_a_hub_blob_is_read_and_recorded():
    write_shard("blobs/0a1b", [1, 2])
    Path("test-00000-of-00001.parquet").symlink_to("blobs/0a1b")
    assert get_levels(load_data(serialize_source("test-00000-of-00001.parquet")).train) == [1, 2]


def test_read_parquet_hub_layout_gives_splits_and_class_names():
    write_hub_shard("dataset/data/train-00000-of-00002.parquet", [1, 2], [0, 1])
    write_hub_shard("dataset/data/train-00001-of-00002.parquet", [3], [1])
    write_hub_shard("dataset/data/validation-00000-of-00001.parquet", [4], [0])
    write_hub_shard("dataset/data/test-00000-of-00001.parquet", [5], [-1])
    data = load_data("dataset")
    assert (data.classes, get_levels(data.train), get_levels(data.test)) == (
        ("zebra", "ant"),
        [1, 2, 3],
        [4],
    )
    assert data.train.labels.tolist() == [0, 1, 1]
    Path("dataset/data/train-00001-of-00002.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"00001-of-00002\.parquet is truncated"):
        load_data("dataset")


def test_read_parquet_single_file_gets_a_test_split_with_aligned_labels():
    write_hub_shard("dataset.parquet", range(100), [level % 2 for level in range(100)])
    data = load_data("dataset.parquet")
    assert sorted(get_levels(data.train) + get_levels(data.test)) == list(range(100))
    for split in data.splits.values():
        assert [level % 2 for level in get_levels(split)] == split.labels.tolist()


def test_read_parquet_split_column_with_any_heading_is_used():
    write_shard("dataset.parquet", [1, 2, 3], part=["train", "train", "test"])
    data = load_data("dataset.parquet")
    assert (get_levels(data.train), get_levels(data.test)) == ([1, 2], [3])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["0", "-1", "2"]}, "parquet/1 has the missing label '-1'"),
        ({"split_id": [0, 0, 1]}, "'split_id' looks like a split"),
    ],
)
def test_read_parquet_ambiguous_column_is_rejected(columns, message):
    write_shard("dataset.parquet", [1, 2, 3], **columns)
    with pytest.raises(InputError, match=message):
        load_data("dataset.parquet")
