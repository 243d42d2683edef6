import csv
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from toughen import InputError
from toughen.data import load_data

SHAPE_LISTS = st.lists(st.integers(1, 5), min_size=1, max_size=4)


CLASS_NAMES = st.text("abé猫,;\"' ", min_size=1, max_size=6).map(lambda name: f"x{name}x")


@given(
    SHAPE_LISTS,
    st.sampled_from(["float32", "float64"]),
    st.sampled_from("CF"),
    st.sampled_from("<>"),
    st.booleans(),
)
def test_load_npz_with_any_layout_preserves_values(shape, dtype, order, endian, is_compressed):
    x, y = np.random.default_rng(0).random((8, 2, *shape[:2])), np.arange(8) % 3
    saved = x.astype(np.dtype(dtype).newbyteorder(endian), order)
    save = np.savez_compressed if is_compressed else np.savez
    save("dataset.npz", x_train=saved, y_train=y, x_test=saved[:3], y_test=y[:3])
    data = load_data("dataset.npz")
    torch.testing.assert_close(data.train.inputs.float(), torch.tensor(x).float())
    assert data.train.labels.tolist() == y.tolist()


@given(
    st.lists(CLASS_NAMES, min_size=2, max_size=4, unique=True),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_load_csv_with_any_dialect_preserves_labels(labels, delimiter, encoding):
    directory = Path(mkdtemp(dir="."))
    with (directory / "dataset.csv").open("w", encoding=encoding, newline="") as file:
        table = csv.writer(file, delimiter=delimiter)
        table.writerow(["path", "label", "split"])
        for number, label in enumerate(labels):
            Image.new("RGB", (3, 2), (number, 0, 0)).save(directory / f"{label}.png")
            table.writerow([f"{label}.png", label, "train"])
    data = load_data(directory / "dataset.csv")
    train = data.train[torch.arange(len(data.train))]
    expected = [" ".join(labels[red].split()) for red in train.inputs[:, 0, 0, 0]]
    assert [" ".join(data.classes[label].split()) for label in train.labels] == expected != []


@settings(max_examples=200)
@given(st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_load_corrupt_npz_raises_or_preserves_values(position, noise, is_truncated):
    x = np.linspace(0, 1, 24, dtype=np.float32).reshape(6, 4)
    np.savez("dataset.npz", x=x, y=np.arange(6) % 2)
    content = Path("dataset.npz").read_bytes()
    at = int(position * len(content))
    Path("dataset.npz").write_bytes(
        content[:at] + noise + (b"" if is_truncated else content[at + len(noise) :])
    )
    with suppress(InputError):
        data = load_data("dataset.npz")
        read = torch.cat([split.inputs for split in data.splits.values()])
        assert sorted(read.flatten().tolist()) == x.flatten().tolist()
