from io import BytesIO

import numpy as np
import pytest
import torch
from data_fixtures import make_near_copies
from PIL import Image

from toughen.data import Split
from toughen.data.duplicates import find_duplicate_groups, find_holdout_groups


def find_groups(inputs, labels=None):
    labels = torch.arange(len(inputs)) if labels is None else labels
    return find_duplicate_groups([Split(inputs, labels)]).tolist()


def recompress(images):
    def decode(image):
        Image.fromarray(image[0].numpy()).save(file := BytesIO(), "JPEG", quality=85)
        return np.array(Image.open(file))

    return torch.from_numpy(np.stack([decode(image) for image in images]))[:, None]


@pytest.mark.parametrize("edit", [recompress, lambda x: x.flip(-1), lambda x: x // 2 + 40])
def test_find_duplicate_groups_edited_copies_join_their_originals(sample, edit):
    originals = sample.train.inputs[:50]
    assert find_groups(torch.cat([originals, edit(originals)])) == [*range(50)] * 2


def test_find_duplicate_groups_more_copies_than_neighbors_form_one_group():
    images, originals = make_near_copies(10, 30)
    assert find_groups(torch.from_numpy(images).permute(0, 3, 1, 2)) == (30 * originals).tolist()


@pytest.mark.parametrize("shape", [(1, 4000), (3, 4, 16, 16)])
def test_find_duplicate_groups_audio_and_video_copies_are_grouped(shape):
    clips = torch.randn(20, *shape)
    copies = 0.5 * clips + 0.005 * torch.randn_like(clips)
    assert find_groups(torch.cat([clips, copies])) == [*range(20)] * 2


def test_find_duplicate_groups_short_rows_match_only_exactly():
    assert find_groups(torch.tensor([[1.0, 2], [1, 2.001], [1, 2]])) == [0, 1, 0]


def test_find_holdout_groups_group_that_is_a_whole_class_is_dissolved():
    images, originals = make_near_copies(2, 20)
    split = Split(torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(originals))
    assert find_duplicate_groups([split]).tolist() == (20 * originals).tolist()
    assert find_holdout_groups(split).tolist() == [*range(40)]


def test_find_duplicate_groups_background_of_several_classes_is_not_a_group():
    inputs = torch.from_numpy(make_near_copies(1, 40)[0]).permute(0, 3, 1, 2)
    assert find_groups(inputs, torch.arange(40) % 2) == [*range(40)]


def test_find_duplicate_groups_signatures_are_computed_once_per_split(monkeypatch):
    split = Split(torch.rand(4, 1, 8, 8).repeat(2, 1, 1, 1), torch.arange(8))
    find_holdout_groups(split)
    monkeypatch.delattr("toughen.data.splits.compute_signatures")
    assert find_duplicate_groups([split]).tolist() == [*range(4)] * 2
