import torch
from data_fixtures import (
    make_padded_clips,
)
from scipy.signal import ShortTimeFFT, get_window

from toughen.models.speech import LogMel, SpeechGRU, compute_mel_filters
from toughen.threat import compute_unpadded_lengths


def test_log_mel_matches_scipy_spectrogram():
    waveform = torch.randn(1, 1280)
    transform = ShortTimeFFT(get_window("hann", 256), hop=128, fs=8000)
    power = transform.spectrogram(waveform[0].double().numpy(), p0=1, p1=11).T
    filters = compute_mel_filters(8000, 129, 40)
    expected = (torch.from_numpy(power).float() @ filters + 1e-3).log()
    torch.testing.assert_close(LogMel(8000)(waveform, 10)[0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(filters.sum(1)[2:120], torch.ones(118))


def test_speech_gru_is_invariant_to_padding():
    model, x = SpeechGRU(8000, 3).eval(), make_padded_clips(30).requires_grad_()
    unpadded_logits = torch.cat(
        [model(clip[None, :end]) for clip, end in zip(x, compute_unpadded_lengths(x), strict=True)]
    )
    torch.testing.assert_close(model(x), unpadded_logits)
    (gradient,) = torch.autograd.grad(model(x)[:, 0].sum(), x)
    assert gradient[x != 0].any() and not gradient[x == 0].any()
