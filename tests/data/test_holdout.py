import numpy as np
import pytest
import torch
from data_fixtures import get_levels, make_near_copies, write_image

from toughen import InputError
from toughen.data import LoadOptions, load_data
from toughen.data.digests import hash_samples
from toughen.data.holdout import hold_out_validation, select_test_mask
from toughen.settings.loading import load_recipe
from toughen.settings.recipe import DataSettings


def write_near_copies():
    images, originals = make_near_copies(40, 5)
    for row, (image, original) in enumerate(zip(images, originals, strict=True)):
        write_image(f"dataset/{original % 2}/{row}.png", image)
    np.savez("dataset.npz", x=images, y=originals % 2)
    return images


@pytest.mark.parametrize("source", ["dataset", "dataset.npz"])
def test_splits_near_duplicates_stay_on_one_side(source):
    write_near_copies()
    data = load_data(source)
    indices = hold_out_validation(data, load_recipe("default", {}))
    parts = [data.train[indices[0]], data.train[indices[1]], data.test]
    assert [len(part) for part in parts] == [170, 10, 20]
    assert sum(len(set(get_levels(part))) for part in parts) == 40
    for part in parts:
        assert part.labels.tolist() == [level % 2 for level in get_levels(part)]


def test_build_splits_rearranged_samples_keep_their_names_and_digests_in_the_cache():
    images = write_near_copies()
    whole = load_data("dataset", LoadOptions(whole=True))
    expected = dict(zip(whole.file_names.tolist(), hash_samples(whole.train).tolist(), strict=True))
    for data in (load_data("dataset"), load_data("dataset")):
        digests = np.concatenate([hash_samples(split) for split in data.splits.values()])
        assert dict(zip(data.file_names.tolist(), digests.tolist(), strict=True)) == expected
        indices = [int(name[2:-4]) for name in data.get_file_names(slice(len(data.train), None))]
        assert np.array_equal(data.test.inputs.permute(0, 2, 3, 1), images[indices])


def test_hold_out_validation_recorded_size_gives_the_same_split():
    write_near_copies()
    data = load_data("dataset.npz")
    first, second = (
        hold_out_validation(data, load_recipe("default", {"validation.size": size}))
        for size in (12, 15)
    )
    assert len(first[1]) == 15 and all(map(torch.equal, first, second))


def test_splits_version_1_are_those_of_format_1():
    write_near_copies()
    data = load_data("dataset.npz", LoadOptions(split_version=1))
    validation_indices = hold_out_validation(data, load_recipe("default", {}))[1]
    assert list(map(int, data.get_file_names(slice(180, 186)))) == [6, 8, 44, 45, 49, 52]
    assert validation_indices.tolist() == [62, 55, 97, 146, 174, 6, 99, 85, 90]


@pytest.mark.parametrize(
    ("counts", "expected"), [([200, 4], [20, 1]), ([100, 2, 1], [10, 1, 0]), ([2] * 30, [1] * 30)]
)
def test_select_test_mask_rare_classes_are_tested(counts, expected):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    is_test = select_test_mask(labels, torch.randperm(len(labels)), LoadOptions())
    assert labels[is_test].bincount(minlength=len(counts)).tolist() == expected


def test_select_test_mask_group_with_the_only_sample_of_a_class_is_trained_on():
    labels, groups = torch.tensor([0, 1, 0, 0]), torch.tensor([0, 0, 2, 3])
    is_test = select_test_mask(labels, torch.arange(4), LoadOptions(), groups)
    assert is_test.tolist() == [False, False, True, False]


def test_hold_out_validation_one_class_is_rejected():
    data = load_data((torch.rand(20, 4), torch.ones(20)))
    with pytest.raises(InputError, match="has the class 1, so a constant model"):
        hold_out_validation(data, load_recipe("default", {}))


@pytest.mark.parametrize("split_seed", range(4))
def test_splits_group_that_is_most_of_a_class_is_only_trained_on(split_seed):
    copies = make_near_copies(1, 14)[0]
    others = np.random.default_rng(1).integers(1, 256, (186, 16, 16, 3), np.uint8)
    np.savez("dataset.npz", x=np.concatenate([copies, others]), y=np.arange(200) // 20)
    data = load_data("dataset.npz", LoadOptions(DataSettings(split_seed=split_seed)))
    train_indices, _ = hold_out_validation(data, load_recipe("default", {"seed": split_seed}))
    assert get_levels(data.train[train_indices]).count(0) == 14
    assert len(data.test.labels.unique()) == 10
