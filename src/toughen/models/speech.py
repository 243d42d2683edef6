"""A log-mel front end and a GRU in one module, so that the attack is on the waveform."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from toughen.threat import compute_unpadded_lengths

_HOP_SECONDS = 0.016
_BAND_COUNT = 40
# About 60 dB below loud speech with peak 1. A lower floor makes the logarithm amplify faint noise.
_POWER_FLOOR = 1e-3
_FRAMES_PER_STEP = 2
# On a CPU the longest clips run as a separate group, so that the others need less padding.
_SHORT_CLIP_FRACTION = 0.85
_MIN_BATCH_SIZE_FOR_GROUPS = 24


def compute_mel_filters(sample_rate: int, bin_count: int, band_count: int) -> Tensor:
    """Return (bin_count, band_count) triangular filters of height 1 on the HTK mel scale."""
    mels = torch.linspace(0, math.log1p(sample_rate / 2 / 700), band_count + 2)
    edges = 700 * mels.expm1()
    frequencies = torch.linspace(0, sample_rate / 2, bin_count)[:, None]
    rising = (frequencies - edges[:-2]) / edges.diff()[:-1]
    falling = (edges[2:] - frequencies) / edges.diff()[1:]
    return torch.minimum(rising, falling).clamp_min(0)


class LogMel(nn.Module):
    """A log-mel spectrogram with Hann windows of 32 ms and a hop of 16 ms.

    It is computed with matrix products, which can be exported and differentiated.
    """

    fourier: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.hop_length = round(sample_rate * _HOP_SECONDS)
        windowed = torch.fft.rfft(torch.hann_window(2 * self.hop_length).diag())
        filters = compute_mel_filters(sample_rate, self.hop_length + 1, _BAND_COUNT).repeat(2, 1)
        fourier = torch.cat([windowed.real, windowed.imag], 1)
        self.register_buffer("fourier", fourier, persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, waveforms: Tensor, frame_count: int) -> Tensor:
        padding = (frame_count + 1) * self.hop_length - waveforms.shape[1]
        hops = F.pad(waveforms, (0, padding)).unflatten(1, (-1, self.hop_length))
        spectra = torch.cat([hops[:, :-1], hops[:, 1:]], 2) @ self.fourier
        return (spectra.square() @ self.filters + _POWER_FLOOR).log()


class SpeechGRU(nn.Module):
    """Classifies waveforms of shape (batch, samples). Trailing zeros of a clip are padding.

    The GRU is unidirectional and only the time steps inside a clip are averaged, so the logits
    do not depend on the amount of padding.

    Args:
        sample_rate: The sample rate in Hz.
        num_classes: The number of logits.
        width: The hidden size of the GRU.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, sample_rate: int, num_classes: int, width: int = 128) -> None:
        super().__init__()
        self.front = LogMel(sample_rate)
        self.register_buffer("mean", torch.zeros(_BAND_COUNT))
        self.register_buffer("std", torch.ones(_BAND_COUNT))
        self.embed = nn.Sequential(
            nn.Linear(_FRAMES_PER_STEP * _BAND_COUNT, width), nn.LayerNorm(width), nn.SiLU()
        )
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, num_classes)

    def fit_normalization(self, x: Tensor) -> None:
        """Set `mean` and `std` to the per-band statistics of the batch `x`, without padding."""
        valid_steps = []
        for batch in x.split(64):
            log_mel, is_valid = self._compute_log_mel(batch, compute_unpadded_lengths(batch))
            valid_steps.append(log_mel[is_valid])
        std, mean = torch.std_mean(torch.cat(valid_steps).flatten(0, 1), dim=0, correction=0)
        self.mean.copy_(mean)
        # A band that is always silent must not be amplified: it would carry only the perturbation.
        self.std.copy_(std.clamp_min(1))

    def forward(self, x: Tensor) -> Tensor:
        lengths = compute_unpadded_lengths(x).clamp_min(1)
        # Trimming the padding reads `lengths` on the host, which would stall a GPU.
        if x.device.type != "cpu" or torch.compiler.is_compiling():
            return self._classify(x, lengths)
        lengths, order = lengths.sort()
        split_indices = []
        if len(x) >= _MIN_BATCH_SIZE_FOR_GROUPS:
            split_indices.append(int(_SHORT_CLIP_FRACTION * len(x)))
        clips = x[:, : int(lengths[-1])].index_select(0, order)
        groups = zip(
            clips.tensor_split(split_indices), lengths.tensor_split(split_indices), strict=True
        )
        logits = [
            self._classify(group[:, : int(group_lengths[-1])], group_lengths)
            for group, group_lengths in groups
        ]
        return torch.cat(logits)[order.argsort()]

    def _classify(self, x: Tensor, lengths: Tensor) -> Tensor:
        # bfloat16 would round away a perturbation of typical size.
        with torch.autocast(x.device.type, enabled=False):
            log_mel, is_valid = self._compute_log_mel(x, lengths)
            states, _ = self.gru(self.embed(((log_mel - self.mean) / self.std).flatten(2)))
            weights = is_valid / is_valid.sum(1, keepdim=True)
            return self.head((states * weights[:, :, None]).sum(1))

    def _compute_log_mel(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return log-mel frames grouped by time step, and a mask of the steps inside each clip."""
        stride = _FRAMES_PER_STEP * self.front.hop_length
        x = x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])
        step_count = (x.shape[1] + stride - 1) // stride
        log_mel = self.front(x, step_count * _FRAMES_PER_STEP).unflatten(1, (step_count, -1))
        return log_mel, torch.arange(step_count, device=x.device) * stride < lengths[:, None]
