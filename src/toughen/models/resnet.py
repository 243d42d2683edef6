"""Post-activation residual networks (He et al., 2016), sized for small images."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from toughen.models.classifier import Classifier, make_conv

_make_relu = partial(nn.ReLU, inplace=True)


class BasicBlock(nn.Module):
    """Two 3 x 3 convolutions and a shortcut, with the activation after their sum."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, activation: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            make_conv(in_channels, out_channels, stride=stride),
            nn.BatchNorm2d(out_channels),
            activation(),
            make_conv(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or in_channels != out_channels:
            self.shortcut = nn.Sequential(
                make_conv(in_channels, out_channels, kernel_size=1, stride=stride),
                nn.BatchNorm2d(out_channels),
            )
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.residual(x).add_(self.shortcut(x)))


def build_resnet18(in_channels: int, num_classes: int) -> Classifier:
    """Build ResNet-18 with a 3 x 3 stem."""
    body = [make_conv(in_channels, 64), nn.BatchNorm2d(64), _make_relu()]
    for previous_width, width, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        body += [
            BasicBlock(previous_width, width, stride=stride, activation=_make_relu),
            BasicBlock(width, width, stride=1, activation=_make_relu),
        ]
    return Classifier(in_channels, body, 512, num_classes)


def build_small_resnet(in_channels: int, num_classes: int, width: int = 64) -> Classifier:
    """Build a strided stem and three blocks, with about a tenth of the FLOPs of ResNet-18."""
    body = [
        make_conv(in_channels, width, kernel_size=4, stride=2),
        nn.BatchNorm2d(width),
        nn.SiLU(),
        BasicBlock(width, width, stride=1, activation=nn.SiLU),
        BasicBlock(width, 2 * width, stride=2, activation=nn.SiLU),
        BasicBlock(2 * width, 4 * width, stride=2, activation=nn.SiLU),
    ]
    return Classifier(in_channels, body, 4 * width, num_classes)
