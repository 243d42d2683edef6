import pytest

from toughen import InputError
from toughen.data.split_columns import read_split_columns


def read_columns(columns):
    return read_split_columns(columns, lambda row: f"row {row}", split_version=2)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("split_name", ["train_set", "test_set"]),
        ("group", ["TrainingData", "test data"]),
        ("is_holdout", [0, 1]),
        ("held_out", ["F", "T"]),
        ("use_for_training", [True, False]),
        ("train_test", ["tr", "te"]),
    ],
)
def test_read_split_columns_certain_column_is_used(heading, cells):
    assert read_columns({heading: cells}) == ["train", "test"]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("split_id", ["0", "1"]),
        ("SplitIndex", ["a", "b"]),
        ("train_test", ["0", "1"]),
        ("is_test", ["", "x"]),
        ("group", ["tr", "te"]),
        ("group", ["train", "holdout"]),
        ("source", ["train2017", "val2017"]),
    ],
)
def test_read_split_columns_uncertain_column_is_rejected(heading, cells):
    with pytest.raises(InputError, match=f"'{heading}'.*'{cells[0]}', '{cells[1]}'.*write train"):
        read_columns({heading: cells})


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("dataset", ["Mayo", "Charite"]),
        ("source", ["test clinic", "Mayo"]),
        ("test_result", [0, 1]),
        ("valid_until", ["2030-01-01", "2031-01-01"]),
        ("fold", [0, 1]),
        ("split_seed", [7, 7]),
        ("mask", ["masks/train/1.png", "masks/test/2.png"]),
    ],
)
def test_read_split_columns_metadata_is_ignored(heading, cells):
    assert read_columns({heading: cells}) is None


@pytest.mark.parametrize("other", [{"split": ["train", "train"]}, {"is_test": [1, 0]}])
def test_read_split_columns_contradictory_columns_are_rejected(other):
    with pytest.raises(InputError, match="column 'is_holdout'"):
        read_columns(other | {"is_holdout": [0, 1]})
