"""PreActResNet-18 (He et al., 2016) and wide residual networks (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from toughen.models.classifier import Classifier, make_conv


class PreActivationBlock(nn.Module):
    """A residual block whose projection reads the activated input.

    This is the variant that the literature on robust overfitting uses.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            make_conv(in_channels, out_channels, stride=stride),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            make_conv(out_channels, out_channels),
        )
        self.projection = None
        if stride != 1 or in_channels != out_channels:
            self.projection = make_conv(in_channels, out_channels, kernel_size=1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        shortcut = x if self.projection is None else self.projection(activated)
        return self.residual(activated).add_(shortcut)


def build_preact_resnet18(in_channels: int, num_classes: int) -> Classifier:
    """Build PreActResNet-18 with a 3 x 3 stem."""
    return _build_network(
        in_channels, num_classes, stem_width=64, widths=[64, 128, 256, 512], blocks_per_stage=2
    )


def build_wide_resnet(
    in_channels: int, num_classes: int, depth: int, widening_factor: int
) -> Classifier:
    """Build WRN-`depth`-`widening_factor`."""
    model = _build_network(
        in_channels,
        num_classes,
        stem_width=16,
        widths=[base_width * widening_factor for base_width in (16, 32, 64)],
        blocks_per_stage=(depth - 4) // 6,
    )
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    nn.init.zeros_(model.head.bias)
    return model


def _build_network(
    in_channels: int, num_classes: int, stem_width: int, widths: list[int], blocks_per_stage: int
) -> Classifier:
    body: list[nn.Module] = [make_conv(in_channels, stem_width)]
    previous_width = stem_width
    for stage_index, width in enumerate(widths):
        for block_index in range(blocks_per_stage):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            body.append(PreActivationBlock(previous_width, width, stride))
            previous_width = width
    body += [nn.BatchNorm2d(previous_width), nn.ReLU(inplace=True)]
    return Classifier(in_channels, body, previous_width, num_classes)
