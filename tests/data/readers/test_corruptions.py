from pathlib import Path

import numpy as np
import pytest
import torch

import toughen
from toughen.data import LoadOptions, load_data
from toughen.errors import InputError
from toughen.evaluation.result import compute_wilson_interval

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def corruptions(isolated_environment):
    Path("C").mkdir()
    np.save("C/labels.npy", np.tile(np.uint8([3, 1, 0, 2]), 5))
    np.save("C/fog.npy", IMAGES)
    np.save("C/snow.npy", IMAGES[:10])


@pytest.mark.parametrize(("split", "rows"), [("fog", slice(None)), ("fog-3", slice(8, 12))])
def test_read_corruptions_split_selects_a_file_or_one_severity(split, rows):
    data = load_data("C", LoadOptions(split=split))
    assert (data.name, data.test, data.train.labels[:4].tolist()) == (
        f"C/{split}",
        None,
        [3, 1, 0, 2],
    )
    assert np.array_equal(data.train.inputs.permute(0, 2, 3, 1), IMAGES[rows])


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (None, "has only the test splits fog, snow"),
        ("fogg", "did you mean 'fog'"),
        ("fog-0", "choose from 1 to 5"),
        ("snow", r"has shape \(10, 8, 6, 3\)"),
    ],
)
def test_read_corruptions_invalid_split_raises_input_error(split, message):
    with pytest.raises(InputError, match=message):
        load_data("C", LoadOptions(split=split))


def test_read_corruptions_truncated_file_raises_input_error():
    Path("C/fog.npy").write_bytes(Path("C/fog.npy").read_bytes()[:-10])
    with pytest.raises(InputError, match="truncated or corrupt"):
        load_data("C", LoadOptions(split="fog"))


@pytest.mark.parametrize(("split", "effective_samples"), [("fog", 4), ("fog-2", None)])
def test_evaluate_corruption_intervals_count_each_image_once(split, effective_samples):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(IMAGES[0].size, 4))
    options = {"attacks": "fgsm", "target_class": 0, "allow_chance": True, "progress": False}
    summary = toughen.evaluate(model, "C", split=split, **options).summary()
    assert summary.get("effective_samples") == effective_samples
    for metric in ("clean", "robust"):
        expected = compute_wilson_interval(summary[f"{metric}_accuracy"], 4)
        assert summary[f"{metric}_interval"] == pytest.approx(expected)
    expected = compute_wilson_interval(summary["target_class"]["success_rate"], 3)
    assert summary["target_class"]["success_interval"] == pytest.approx(expected)
