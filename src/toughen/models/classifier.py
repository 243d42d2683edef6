"""The base class of the built-in convolutional networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Conv2d:
    """Return a convolution without bias, padded so that only `stride` reduces the size."""
    padding = (kernel_size - 1) // 2
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)


class Classifier(nn.Module):
    """Input normalization, a convolutional body, global average pooling and a linear head.

    Normalizing in the model, rather than in the data, keeps eps in the units of the raw input.
    The attribute names of this class and its subclasses are `state_dict` keys, so renaming one
    stops saved weights from loading.

    Args:
        in_channels: The number of input channels.
        body: The layers between the normalization and the pooling.
        feature_count: The number of values per sample that `pool_features` returns.
        num_classes: The number of logits.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, in_channels: int, body: list[nn.Module], feature_count: int, num_classes: int
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(in_channels, 1, 1))
        self.register_buffer("std", torch.ones(in_channels, 1, 1))
        self.body = nn.Sequential(*body)
        self.head = nn.Linear(feature_count, num_classes)

    def fit_normalization(self, x: Tensor) -> None:
        """Set `mean` and `std` to the per-channel statistics of the batch `x`."""
        std, mean = torch.std_mean(x, dim=(0, 2, 3), correction=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(torch.where(std > 0, std, 1).view_as(self.std))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.extract_features(x))

    def extract_features(self, x: Tensor) -> Tensor:
        """Return the input of the head for the batch `x`."""
        return self.pool_features(self.body((x - self.mean) / self.std)).flatten(1)

    def pool_features(self, feature_maps: Tensor, /) -> Tensor:
        """Reduce the output of the body to a size that does not depend on the image's."""
        # Unlike `mean` and adaptive pooling, this keeps the memory format in the backward pass.
        return F.avg_pool2d(feature_maps, feature_maps.shape[2:])
