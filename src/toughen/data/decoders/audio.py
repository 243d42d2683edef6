"""Audio files, as mono waveforms at one sample rate, zero-padded to one length."""

import math
from dataclasses import replace
from statistics import median_low

import numpy as np
import torch

from toughen.data.decoders.base import Content, Decoder
from toughen.errors import import_optional
from toughen.settings.recipe import MAX_AUDIO_SECONDS, DataSettings

_MAX_DEFAULT_SAMPLE_RATE = 16_000
_MIN_AMPLITUDE = 1e-9


class AudioDecoder(Decoder):
    kind = "audio"
    suffixes = "wav wave flac ogg oga opus mp3 aif aiff au m4a aac wma"
    dtype = torch.float32

    def measure(self, content: Content) -> tuple[int, float]:
        """Return the sample rate and the duration in seconds."""
        with import_optional("soundfile", "audio").SoundFile(content) as file:
            return file.samplerate, file.frames / file.samplerate

    def _resolve_settings(self, max_image_size: int | None, preset: DataSettings | None) -> None:
        self.soundfile = import_optional("soundfile", "audio")
        self.soxr = import_optional("soxr", "audio")
        settings, clips = self.settings, list(self.measurements.elements())
        rates, durations = zip(*clips or [(_MAX_DEFAULT_SAMPLE_RATE, 0)], strict=True)
        self.sample_rate = settings.rate or min(median_low(rates), _MAX_DEFAULT_SAMPLE_RATE)
        longest = max((s for s in durations if s <= MAX_AUDIO_SECONDS), default=0)
        seconds = settings.seconds or max(longest, settings.min_seconds or 0)
        self.settings = replace(settings, rate=self.sample_rate)
        if settings.min_seconds is None and settings.decoder_version > 1:
            # Stored with the model, so that shorter clips are padded as they were in training.
            self.settings = replace(self.settings, min_seconds=seconds or None)
        self.shape = (max(1, math.ceil(round(seconds * self.sample_rate, 6))),)

    def decode(self, content: Content) -> np.ndarray:
        with self.soundfile.SoundFile(content) as file:
            sample_rate, seconds = file.samplerate, self.settings.seconds
            if not seconds and file.frames > MAX_AUDIO_SECONDS * sample_rate:
                raise ValueError(
                    f"it lasts {file.frames / sample_rate:.0f} s and the limit is "
                    f"{MAX_AUDIO_SECONDS} s; split it, "
                    "or set data.seconds to use the start of each clip"
                )
            frame_count = math.ceil(seconds * sample_rate) if seconds else -1
            waveform = file.read(frame_count, dtype="float32", always_2d=True).mean(1)
        if not (len(waveform) and np.isfinite(waveform).all()):
            raise ValueError("it is empty, or contains values that are not finite")
        if sample_rate != self.sample_rate:
            waveform = self.soxr.resample(waveform, sample_rate, self.sample_rate)
        waveform = waveform[: self.shape[0]]
        if self.settings.peak_normalize and waveform.any():
            waveform = waveform / np.abs(waveform).max()
        # The zeros at the end of a sample are its padding, so a clip must not end in one.
        waveform[-1] = waveform[-1] or _MIN_AMPLITUDE
        return np.pad(waveform.clip(-1, 1), (0, self.shape[0] - len(waveform)))
