import numpy as np
import pytest
import torch

from toughen.data import DatasetSplits, Split, load_data
from toughen.data.recognition import recognize_public_dataset
from toughen.data.registry import DATASETS
from toughen.settings.threat import ThreatSettings


@pytest.mark.parametrize("name", ["sample", "mnist", "cifar10"])
def test_load_data_file_named_like_a_public_dataset_gets_generic_defaults(name):
    np.savez(f"{name}.npz", x=np.zeros((4, 3, 8, 8), np.uint8), y=[0, 1, 0, 1])
    data = load_data(f"{name}.npz")
    assert (data.resolve_threat(ThreatSettings()).eps, data.is_flip_invariant) == (8 / 255, False)


@pytest.mark.parametrize(("size", "expected"), [(60_000, "mnist"), (600, None)])
def test_recognize_public_dataset_needs_the_labels_and_the_sizes(size, expected):
    labels = torch.tensor([5, 0, 4, 1, 9, 2, 1, 3, 1, 4]).repeat(size // 10)
    train = Split(torch.zeros(1, 1, 28, 28).expand(size, -1, -1, -1), labels)
    assert (
        recognize_public_dataset(DatasetSplits("digits", train, train[:10_000])).public_name
        == expected
    )


@pytest.mark.parametrize("name", ["cifar100", "tiny-imagenet"])
def test_recognize_public_dataset_needs_the_class_names_and_the_sizes(name):
    spec = DATASETS[name]
    labels = torch.zeros(spec.train_count, dtype=torch.long)
    train = Split(torch.zeros(1, 3, 8, 8).expand(spec.train_count, -1, -1, -1), labels)
    other_classes = tuple(map(str, range(spec.num_classes)))
    classes = spec.leading_classes + other_classes[len(spec.leading_classes) :]
    names = [
        recognize_public_dataset(
            DatasetSplits("copy", split, train[:10_000], split_classes)
        ).public_name
        for split, split_classes in [(train, classes), (train, other_classes), (train[:9], classes)]
    ]
    assert names == [name, None, None]


def test_datasets_cifar100_leading_classes_match_real_data(real_data):
    names = sorted(path.name for path in (real_data / "cifar100-slice/train").iterdir())
    assert tuple(names[:3]) == DATASETS["cifar100"].leading_classes


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("n01641577", "n02106662"), True), (("n01641577", "left"), False), (None, False)],
)
def test_is_flip_invariant_subset_of_imagenet_is_recognized_by_class_names(classes, expected):
    train = Split(torch.zeros(2, 3, 8, 8), torch.arange(2))
    assert DatasetSplits("slice", train, None, classes).is_flip_invariant is expected
