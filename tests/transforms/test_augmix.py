import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from toughen.data.augmentations import AUGMENTATIONS
from toughen.transforms import augmix


def make_affine_transform(*coefficients):
    return lambda image: image.transform(image.size, Image.AFFINE, coefficients, Image.BILINEAR)


@pytest.mark.parametrize(
    ("index", "pillow", "tolerance"),
    [
        (0, ImageOps.autocontrast, 1),
        (1, ImageOps.equalize, 0),
        (2, lambda image: ImageOps.posterize(image, 3), 0),
        (3, lambda image: ImageOps.solarize(image, 256 - 71), 0),
        (4, lambda image: image.rotate(8, Image.BILINEAR), 1),
        (5, make_affine_transform(1, 0.084, 0, 0, 1, 0), 1),
        (6, make_affine_transform(1, 0, 0, 0.084, 1, 0), 1),
        (7, make_affine_transform(1, 0, 3, 0, 1, 0), 0),
        (8, make_affine_transform(1, 0, 0, 0, 1, 2), 0),
    ],
)
def test_augmix_operation_matches_pillow(monkeypatch, index, pillow, tolerance):
    monkeypatch.setattr(augmix, "_apply_random_signs", lambda amounts: amounts)
    pixels = torch.randint(30, 220, (1, 3, 30, 40)).float()
    actual = augmix.OPERATIONS[index](pixels, torch.tensor([2.8]))[0].permute(1, 2, 0).numpy()
    expected = np.asarray(pillow(Image.fromarray(pixels[0].permute(1, 2, 0).byte().numpy())))
    # At the border Pillow fills with black, whereas grid_sample interpolates toward it.
    assert np.abs(actual - expected)[5:-5, 5:-5].max() <= tolerance


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_identical_images_differ_and_stay_in_range(name):
    x = torch.rand(1, 3, 16, 12).expand(20, -1, -1, -1)
    augmented = AUGMENTATIONS[name](x)
    assert augmented.shape == x.shape and len(augmented.unique(dim=0)) > 15
    assert augmented.min() >= 0 and augmented.max() <= 1 + 1e-6
