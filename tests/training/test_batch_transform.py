import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toughen.settings.recipe import AugmentSettings
from toughen.training.batch_transform import BatchTransform


def transform(x, y=None, bounds=(0, 1), strength=1.0, **settings):
    y = torch.zeros(len(x), dtype=torch.long) if y is None else y
    return BatchTransform(AugmentSettings(**settings), bounds, int(y.max()) + 1)(
        x, y, torch.tensor(strength)
    )[:2]


@given(
    shape=st.tuples(st.integers(1, 4), st.sampled_from([1, 3, 5]), *[st.integers(8, 13)] * 2),
    low=st.integers(-3, 2),
    is_uint8=st.booleans(),
)
def test_transform_all_augmentations_keep_shape_and_bounds(shape, low, is_uint8):
    x = torch.randint(256, shape, dtype=torch.uint8) if is_uint8 else low + 2 * torch.rand(shape)
    settings = {"crop": 3, "flip": True, "affine": 1, "color_jitter": 1, "erase": 1, "cutmix": 1}
    augmented, targets = transform(x, torch.arange(len(x)), (low, low + 2), **settings)
    assert augmented.shape == shape and low <= augmented.min() <= augmented.max() <= low + 2
    torch.testing.assert_close(targets.sum(1), torch.ones(len(x)))


def test_cutmix_targets_equal_each_source_pixel_fraction():
    y = torch.arange(400) % 2
    x, targets = transform(y.float().view(-1, 1, 1, 1).expand(-1, 3, 20, 30), y, cutmix=0.5)
    torch.testing.assert_close(targets[:, 1], x.mean((1, 2, 3)))
    assert (targets.amax(1) < 1).float().mean() == pytest.approx(0.5, abs=0.08)


def test_erase_replaces_expected_area_with_one_color():
    original = torch.rand(400, 1, 32, 24)
    x, targets = transform(original, erase=0.5)
    area = (x != original).float().mean((1, 2, 3))
    assert targets is None and (area > 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert area[area > 0].mean() == pytest.approx(0.12, abs=0.02)
    assert all(len(new[new != old].unique()) <= 1 for new, old in zip(x, original, strict=True))


def test_color_jitter_gray_image_scales_distance_from_black():
    x, _ = transform(torch.zeros(500, 3, 8, 8), bounds=(-1, 3), color_jitter=0.3)
    log_factors = (x[:, 0, 0, 0] + 1).log()
    assert log_factors.aminmax() == pytest.approx((-0.3, 0.3), abs=0.01)


def test_affine_non_square_image_rotates_within_limit_in_pixel_units():
    rows, columns = torch.meshgrid(torch.arange(61.0), torch.arange(181.0), indexing="ij")
    coordinates = torch.stack([rows, columns]).expand(200, -1, -1, -1)
    x, _ = transform(coordinates, bounds=(0, 200), affine=0.5)
    assert (x == coordinates).flatten(1).all(1).float().mean() == pytest.approx(0.5, abs=0.1)
    row_change, column_change = (x[:, :, 30, 140] - x[:, :, 30, 40]).unbind(1)
    largest_angle = math.degrees(torch.atan2(row_change, column_change).abs().max())
    assert largest_angle == pytest.approx(15, abs=1.5)


def test_transform_strength_scales_shifts_and_probabilities():
    torch.manual_seed(0)
    x = torch.zeros(2000, 1, 9, 9)
    x[:, :, 4, 4] = 1
    for strength, largest_shift in [(0.0, 1), (0.6, 2), (1.0, 3)]:
        positions = transform(x, strength=strength, crop=3)[0].nonzero()[:, 2:]
        assert (positions - 4).unique().tolist() == [*range(-largest_shift, largest_shift + 1)]
    x = torch.rand(2000, 1, 9, 9)
    is_erased = (transform(x, strength=0.5, erase=0.8)[0] != x).flatten(1).any(1)
    assert is_erased.float().mean() == pytest.approx(0.4, abs=0.04)


@pytest.mark.parametrize(("warmup_epochs", "expected"), [(0, [1, 1, 1]), (4, [0, 0.5, 1])])
def test_compute_strength_rises_over_warmup_epochs(warmup_epochs, expected):
    batch_transform = BatchTransform(AugmentSettings(warmup_epochs=warmup_epochs), (0, 1), 2)
    assert [batch_transform.compute_strength(epoch) for epoch in (0, 2, 9)] == expected


@pytest.mark.parametrize(
    ("initial_crop", "strength", "max_shift"), [(1, 0, 1), (2, 0, 2), (5, 0, 3), (2, 1, 3)]
)
def test_batch_transform_shift_rises_from_initial_crop_to_crop(initial_crop, strength, max_shift):
    settings = AugmentSettings(crop=3, initial_crop=initial_crop)
    x = torch.zeros(500, 1, 9, 9)
    x[:, :, 4, 4] = 1
    shifted, *_ = BatchTransform(settings, (0, 1), 2)(
        x, torch.zeros(500), torch.tensor(strength * 1.0)
    )
    assert (shifted.nonzero()[:, 2:] - 4).unique().tolist() == list(
        range(-max_shift, max_shift + 1)
    )
