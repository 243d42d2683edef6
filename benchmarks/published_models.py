"""The alpha-beta-CROWN project's robust networks, reimplemented with the same state dict keys."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, stride=1, padding=1)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(in_channels, out_channels, 1, stride=stride))

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


def build_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        ResidualBlock(in_channels, out_channels, stride=2),
        ResidualBlock(out_channels, out_channels, stride=1),
    )


class CrownResNet(nn.Module):
    def __init__(self, stem_width: int, stage_count: int) -> None:
        super().__init__()
        mean, std = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)
        self.conv1 = nn.Conv2d(3, stem_width, 3, stride=2, padding=1)
        self.layer1 = build_stage(stem_width, 2 * stem_width)
        self.layer2 = (
            build_stage(2 * stem_width, 2 * stem_width) if stage_count == 2 else nn.Identity()
        )
        self.linear1 = nn.Linear(2 * stem_width * (16 >> stage_count) ** 2, 100)
        self.linear2 = nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1((x - self.mean) / self.std).relu()
        x = self.layer2(self.layer1(x))
        return self.linear2(self.linear1(x.flatten(1)).relu())


def build_mnist_cnn_a() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(1568, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )


MODEL_FACTORIES = {
    "resnet2b": lambda: CrownResNet(stem_width=8, stage_count=1),
    "resnet4b": lambda: CrownResNet(stem_width=16, stage_count=2),
    "mnist_cnn_a": build_mnist_cnn_a,
}


def load_published_model(name: str, directory: Path) -> nn.Module:
    """Return the model `name` in eval mode, with the weights in `directory`."""
    model = MODEL_FACTORIES[name]()
    model.load_state_dict(load_file(directory / f"{name}.safetensors"))
    return model.eval()
