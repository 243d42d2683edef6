"""A convolutional network on each frame, and a GRU over the frames."""

import torch
from torch import Tensor, nn

from toughen.models.classifier import Classifier, make_conv


class VideoGRU(Classifier):
    """Classifies clips of shape (batch, channels, frames, height, width).

    Args:
        in_channels: The number of channels of a frame.
        num_classes: The number of logits.
        width: The output channels of the first convolution. Each later one doubles them.
    """

    def __init__(self, in_channels: int, num_classes: int, width: int = 32) -> None:
        body: list[nn.Module] = []
        previous_width = in_channels
        for out_channels, kernel_size in ((width, 4), (2 * width, 3), (4 * width, 3)):
            body += [
                make_conv(previous_width, out_channels, kernel_size, stride=2),
                nn.BatchNorm2d(out_channels),
                nn.SiLU(),
            ]
            previous_width = out_channels
        super().__init__(in_channels, body, previous_width, num_classes)
        self.gru = nn.GRU(previous_width, previous_width, batch_first=True)

    def fit_normalization(self, x: Tensor) -> None:
        super().fit_normalization(x.flatten(2, 3))

    def forward(self, x: Tensor) -> Tensor:
        frames = x.movedim(1, -1).flatten(0, 1).contiguous().movedim(-1, 1)  # channels last
        features = self.extract_features(frames).unflatten(0, (-1, x.shape[2]))
        with torch.autocast(x.device.type, enabled=False):
            hidden_states, _ = self.gru(features.float())
            return self.head(hidden_states.mean(1))
