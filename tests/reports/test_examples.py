import io
import wave
from base64 import b64decode

import torch

from toughen import Threat
from toughen.reports.examples import AdversarialPair, render_example


def test_render_example_padded_audio_is_wav_without_padding():
    clean = torch.tensor([0.5, -1, 0.25, 0, 0])
    pair = AdversarialPair(clean=clean, adversarial=0.9 * clean, label="yes", prediction="no")
    example = render_example(pair, Threat(eps=0.1, bounds=(-1, 1), padded=True), sample_rate=8000)
    url, _ = example.media[1]
    with wave.open(io.BytesIO(b64decode(url.partition(",")[2]))) as reader:
        waveform = torch.frombuffer(bytearray(reader.readframes(9)), dtype=torch.int16) / 32767
        assert reader.getframerate() == 8000
    torch.testing.assert_close(waveform, 0.9 * clean[:3], atol=1e-4, rtol=0)
