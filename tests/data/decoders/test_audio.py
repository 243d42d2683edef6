from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from data_fixtures import (
    NO_TEST_SPLIT,
    make_tone,
    write_audio,
)

from toughen import InputError
from toughen.data import LoadOptions, load_data
from toughen.settings.recipe import DataSettings
from toughen.threat import compute_unpadded_lengths


def write_constant_audio(directory, sample_count):
    Path(directory, "a").mkdir(parents=True)
    soundfile.write(f"{directory}/a/0.wav", np.full(sample_count, 0.5), 8000)


def test_load_data_stored_settings_pad_to_the_training_length_and_cut_nothing():
    for directory, sample_count in (("original", 1001), ("shorter", 500), ("longer", 2000)):
        write_constant_audio(directory, sample_count)
    options = LoadOptions(load_data("original").settings)
    shapes = [load_data(name, options).shape for name in ("original", "shorter", "longer")]
    assert shapes == [(1001,), (1001,), (2000,)]


@pytest.mark.parametrize(
    ("name", "waveform", "rate", "subtype"),
    [
        ("quiet.WAV", make_tone(440, 0.2) / 10, 8000, "PCM_24"),
        ("a.flac", make_tone(440, 0.2), 8000, "PCM_16"),
        ("stereo.wav", np.stack([make_tone(440, 0.2, 44100)] * 2, 1) * [0.9, 0.3], 44100, "FLOAT"),
    ],
)
def test_load_data_every_audio_format_decodes_like_wav(name, waveform, rate, subtype):
    write_audio(f"dataset/a/{name}", waveform, rate, subtype=subtype)
    write_audio("dataset/b/clean.wav", make_tone(440, 0.2))
    write_audio("dataset/b/ends in silence.wav", np.pad(make_tone(440, 0.2), (0, 800)))
    inputs = load_data("dataset", NO_TEST_SPLIT).train.inputs
    assert compute_unpadded_lengths(inputs).tolist() == [1600, 1600, 2400]
    assert inputs.abs().amax(1).tolist() == [1, 1, 1]
    torch.testing.assert_close(inputs[0], inputs[1], atol=1e-3, rtol=0)


def test_load_data_long_and_corrupt_audio_files_are_named_in_error():
    write_audio("dataset/a/long.wav", make_tone(440, 31))
    write_audio("dataset/a/fine.wav", make_tone(440, 1))
    assert load_data("dataset", LoadOptions(DataSettings(seconds=0.5))).shape == (4000,)
    Path("dataset/a/text.wav").write_text("not audio")
    with pytest.raises(InputError, match=r"(?s)long\.wav: it lasts 31 s.*text\.wav"):
        load_data("dataset")
