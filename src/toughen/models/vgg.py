"""VGG with BatchNorm (Simonyan and Zisserman, 2015), sized for small images."""

from torch import nn

from toughen.models.classifier import Classifier


def build_vgg(in_channels: int, num_classes: int, stage_depths: tuple[int, ...]) -> Classifier:
    """Build a VGG network whose five stages have `stage_depths` convolutions."""
    body: list[nn.Module] = []
    previous_width = in_channels
    for width, depth in zip((64, 128, 256, 512, 512), stage_depths, strict=True):
        for _ in range(depth):
            body += [
                nn.Conv2d(previous_width, width, kernel_size=3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
            previous_width = width
        # `ceil_mode` lets images under 32 pixels pass through all five pooling layers.
        body.append(nn.MaxPool2d(2, ceil_mode=True))
    return Classifier(in_channels, body, previous_width, num_classes)
