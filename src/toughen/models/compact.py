"""Two families of networks, designed for the most robustness in a given training time."""

from torch import Tensor, nn
from torch.nn import functional as F

from toughen.models.classifier import Classifier, make_conv

COMPACT_WIDTHS = (24, 32, 48, 64, 96, 128)
DEEP_WIDTHS = (16, 32, 48, 64, 96, 128)
HEAD_GRID_SIZE = 2


class SpaceToDepth(nn.Module):
    """Moves each 2 x 2 patch into channels. A strided convolution has a slower input gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_unshuffle(F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)


class ResidualBlock(nn.Module):
    """Two convolutions and an identity shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers = [*_make_layers(channels, channels), *_make_layers(channels, channels)]
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class GridClassifier(Classifier):
    """A classifier whose head reads a 2 x 2 grid, since a feature's position is robust.

    The body ends with `8 * width` channels.
    """

    def __init__(
        self, in_channels: int, body: list[nn.Module], width: int, num_classes: int
    ) -> None:
        super().__init__(in_channels, body, 8 * width * HEAD_GRID_SIZE**2, num_classes)

    def pool_features(self, feature_maps: Tensor) -> Tensor:
        if feature_maps.shape[2:] != (HEAD_GRID_SIZE, HEAD_GRID_SIZE):
            feature_maps = F.adaptive_avg_pool2d(feature_maps, HEAD_GRID_SIZE)
        return feature_maps / HEAD_GRID_SIZE


class CompactNet(GridClassifier):
    """Six convolutions, the first at half the resolution and with `width` channels."""

    def __init__(self, in_channels: int, num_classes: int, width: int) -> None:
        body = [SpaceToDepth(), *_make_layers(4 * in_channels, width)]
        for channels in (2 * width, 4 * width):
            body += _make_layers(channels // 2, channels, stride=2)
            body += _make_layers(channels, channels)
        body += _make_layers(4 * width, 8 * width, stride=2)
        super().__init__(in_channels, body, width, num_classes)


class DeepNet(GridClassifier):
    """Eleven convolutions, the first three at full resolution and with `width` channels."""

    def __init__(self, in_channels: int, num_classes: int, width: int) -> None:
        body = _make_layers(in_channels, width)
        for channels in (width, 2 * width, 4 * width):
            body += [ResidualBlock(channels), *_make_layers(channels, 2 * channels, stride=2)]
        body += _make_layers(8 * width, 8 * width)
        super().__init__(in_channels, body, width, num_classes)


def _make_layers(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    convolution = make_conv(in_channels, out_channels, stride=stride)
    return [convolution, nn.BatchNorm2d(out_channels), nn.SiLU()]
