import pytest
import torch

from toughen import InputError
from toughen.data.splits import Split, to_input_units


def test_to_input_units_uint8_spans_the_bounds():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_input_units(levels, (0, 1)), levels / 255)
    assert torch.equal(to_input_units(levels, (0, 255)), levels.float())
    assert to_input_units(levels, (-1, 1))[[0, 255]].tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 8, 8), "; pass raw images.*mean=.*not in pixel units"),
        ((8, 8, 3), "; pass raw images"),
        ((192,), "set the data's bounds"),
    ],
)
def test_check_bounds_inputs_out_of_bounds_get_advice_for_their_shape(shape, expected):
    with pytest.raises(InputError, match=expected):
        Split(torch.randn(2, *shape), torch.arange(2)).check_bounds((0, 1))
