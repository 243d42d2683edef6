import pytest
import torch

from toughen import Threat
from toughen.data import Split
from toughen.evaluation.units import find_unit_error

IMAGES = torch.randint(
    256, (40, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
MEAN, STD = torch.tensor([[0.49, 0.48, 0.45], [0.25, 0.24, 0.26]]).view(2, 3, 1, 1)
CONTINUOUS = torch.randn(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def find_error(inputs, threat):
    return find_unit_error(Split(inputs, torch.zeros(len(inputs), dtype=torch.long)), threat)


@pytest.mark.parametrize(
    ("inputs", "threat", "expected"),
    [
        (IMAGES, Threat("linf", 8 / 255, (0, 255)), "is eps 8"),
        (IMAGES.flatten(1).float(), Threat("linf", 8 / 255, (0, 255)), "is eps 8"),
        (IMAGES[:, :, None].float(), Threat("linf", 8 / 255, ("-inf", "inf")), "is eps 8"),
        (IMAGES * 0.99 + CONTINUOUS.sigmoid(), Threat("linf", 8 / 255, (0, 255)), "is eps 8"),
        (IMAGES.float(), Threat("l2", 1.5, (0, 255)), "is eps 382.5"),
        (IMAGES / 255, Threat("linf", 8 / 255 / 255), "use eps 0.00196 or more"),
        (IMAGES / 255, Threat("l2", 1e-3), "use eps 0.00196 or more"),
        ((IMAGES / 255 - MEAN) / STD, Threat("linf", 8 / 255, (-3, 3)), "--mean and --std"),
        (((IMAGES / 255 - 0.5) / 0.25).flatten(1), Threat("l2", 0.5, (-2, 2)), "--mean and --std"),
    ],
)
def test_find_unit_error_with_wrong_units_names_the_remedy(inputs, threat, expected):
    assert expected in find_error(inputs, threat)


@pytest.mark.parametrize(
    ("inputs", "threat"),
    [
        (IMAGES, Threat("linf", 0)),
        (IMAGES, Threat("linf", "0.5/255")),
        (IMAGES, Threat("l2", 0.01)),
        (IMAGES, Threat("l2", 127.5, (0, 255))),
        (IMAGES / 127.5 - 1, Threat("linf", "16/255", (-1, 1))),
        (CONTINUOUS, Threat("linf", 1e-4, ("-inf", "inf"))),
        ((IMAGES > 127).float(), Threat("linf", 0.1)),
        (torch.cat([IMAGES / 255, CONTINUOUS.sigmoid()]), Threat("linf", 1e-4)),
    ],
)
def test_find_unit_error_with_valid_units_returns_none(inputs, threat):
    assert find_error(inputs, threat) is None


@pytest.mark.parametrize(
    ("size", "eps", "is_rejected"),
    [
        ((32, 32), 0.1, True),
        ((32, 48), 8 / 255, True),
        ((32, 32), 0.1 / 0.35, False),
        ((32, 32), 8 / 255 / 0.35, False),
        ((32, 48), 0.1, False),  # the shape of a spectrogram
    ],
)
def test_find_unit_error_resized_standardized_images_reject_pixel_eps(
    sample, size, eps, is_rejected
):
    resized = torch.nn.functional.interpolate(sample.test.inputs[:50] / 255, size, mode="bilinear")
    message = find_error((resized - 0.3) / 0.35, Threat("linf", eps, (-1, 2.1)))
    assert ("--mean and --std" in (message or "")) == is_rejected


@pytest.mark.parametrize(
    ("level_count", "shape"), [(5, (200, 64)), (5, (1000, 100)), (2, (1000, 2000)), (9, (300, 80))]
)
def test_find_unit_error_standardized_discrete_features_return_none(level_count, shape):
    features = torch.randint(level_count, shape).float()
    standardized = (features - features.mean(0)) / features.std(0)
    assert find_error(standardized, Threat("linf", 0.1, ("-inf", "inf"))) is None


def test_find_unit_error_sensor_windows_without_channel_axis_return_none():
    assert find_error(3.4 * torch.rand(40, 16, 16) - 1.7, Threat("linf", 0.1, (-2, 2))) is None


@pytest.mark.parametrize("shape", [(40, 192), (40, 1, 1024), (40, 1, 32, 32)])
def test_find_unit_error_standardized_measurements_return_none(shape):
    assert find_error(torch.randn(shape), Threat("linf", 0.1, (-8, 8))) is None
