from pathlib import Path

import numpy as np
import pytest
from data_fixtures import (
    MNIST_LABELS,
    PIXELS,
    write_idx,
)

from toughen import InputError
from toughen.data import load_data


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("given_path", ["root", "root/MNIST", "root/MNIST/raw"])
def test_read_idx_torchvision_directories_are_found(is_gzipped, given_path):
    write_idx(Path("root/MNIST/raw"), is_gzipped)
    data = load_data(given_path)
    assert data.test.labels.tolist() == MNIST_LABELS
    assert np.array_equal(data.test.inputs.flatten(1), PIXELS[:, :784])


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_read_idx_truncated_or_missing_file_is_named_in_error(is_gzipped):
    write_idx(Path("dataset"), is_gzipped)
    [path] = Path("dataset").glob("t10k-images*")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"t10k-images.* is truncated"):
        load_data("dataset")
    path.unlink()
    with pytest.raises(InputError, match=r"t10k-images.* is missing"):
        load_data("dataset")
