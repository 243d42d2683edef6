from pathlib import Path

import numpy as np
import pytest
import torch
from data_fixtures import (
    NO_TEST_SPLIT,
)
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision.datasets import ImageFolder

from toughen import InputError
from toughen.data import LoadOptions, load_data
from toughen.settings.recipe import DataSettings


class SingleUseDataset(IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        return self.samples


def make_dataset(samples):
    return Subset(samples, range(len(samples)))


IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 6, 3), np.uint8)

LABELS = np.arange(40) % 2


class MappingDataset(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"pixel_values": IMAGES[index] / np.float32(255), "label": LABELS[index]}


@pytest.mark.parametrize("make", [make_dataset, SingleUseDataset])
def test_read_dataset_small_grayscale_prefix_decides_neither_channels_nor_size(make):
    samples = [(Image.new("L", (4, 4), 7), 0)] * 40 + [(Image.new("RGB", (8, 8), "red"), 1)] * 50
    data = load_data(make(samples))
    assert data.train.inputs.shape == (90, 3, 8, 8)
    assert data.train.inputs[[0, -1], :, 0, 0].tolist() == [[7, 7, 7], [255, 0, 0]]


def test_read_dataset_grayscale_images_get_one_channel_unless_three_are_explicit():
    dataset = make_dataset([(Image.new("L", (4, 4)), 0)])
    assert load_data(dataset).shape == (1, 4, 4)
    assert load_data(dataset, LoadOptions(DataSettings(channels=3))).shape == (3, 4, 4)


def test_read_dataset_12_bit_images_share_one_stored_scale():
    images = [Image.fromarray(np.full((4, 4), value, np.uint16)) for value in (257, 4095)]
    data = load_data(make_dataset([(image, 0) for image in images]))
    assert data.train.inputs[:, 0, 0, 0].tolist() == [16, 255]
    assert data.settings.value_range == (0, 4095)


def test_read_dataset_one_hot_tensor_labels_become_class_indices():
    dataset = make_dataset([(torch.zeros(2), label) for label in torch.eye(3).flip(0)])
    assert load_data(dataset).train.labels.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([(torch.zeros(2), "cat")], "the labels are not numeric"),
        ([(torch.zeros(2), torch.ones(3))], "multi-label"),
        ([(torch.zeros(2), 0), (Image.new("L", (4, 4)), 1)], "sample 1 is of type Image"),
        ([(Image.new("L", (4, 4)), 1), (torch.zeros(2), 0)], "sample 1 is of type Tensor"),
    ],
)
def test_read_dataset_invalid_sample_names_the_cause(samples, message):
    with pytest.raises(InputError, match=message):
        load_data(make_dataset(samples))


def test_read_dataset_image_folder_equals_its_directory():
    for number, size in enumerate([(8, 8), (8, 8), (12, 9)]):
        Path(f"dataset/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[number]).resize(size).save(
            f"dataset/{'ab'[number % 2]}/{number}.png"
        )
    from_directory, from_dataset = (
        load_data("dataset", NO_TEST_SPLIT),
        load_data(ImageFolder("dataset")),
    )
    assert from_directory.classes == from_dataset.classes and torch.equal(
        from_directory.train.inputs, from_dataset.train.inputs
    )


def test_read_dataset_mappings_are_memory_mapped():
    split = load_data(MappingDataset()).train
    assert split.memory_map is not None and np.array_equal(split.labels, LABELS)
    assert np.array_equal(split[torch.arange(40)].inputs, IMAGES / np.float32(255))
