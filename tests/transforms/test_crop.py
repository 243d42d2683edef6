import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from toughen.transforms.crop import Crop


@given(st.integers(0, 3), st.booleans(), st.integers(2, 6), st.integers(2, 6))
def test_crop_sample_produces_exactly_the_valid_crops(padding, flip, height, width):
    image = torch.arange(1, 1 + 2 * height * width, dtype=torch.uint8).view(2, height, width)
    padded, offsets = F.pad(image, [padding] * 4), range(2 * padding + 1)
    crops = [padded[:, i : i + height, j : j + width] for i in offsets for j in offsets]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops if flip]).unique(dim=0)
    images = image.expand(2000, -1, -1, -1)
    crop = Crop.sample(images, padding, flip)
    actual = crop.extract(crop.pad(images))
    assert torch.equal(actual.unique(dim=0), expected)
    assert torch.equal(crop.extract(crop.insert(crop.pad(images * 0), actual)), actual)
