import hashlib

import numpy as np
import pytest
import torch

from toughen.data import Split
from toughen.data.digests import hash_samples


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_hash_samples_half_precision_matches_uint8_and_stored_digests(dtype):
    levels, labels = torch.arange(256, dtype=torch.uint8)[None], torch.tensor([0])
    scaled = levels.to(dtype) / 255
    stored = np.frombuffer(hashlib.sha256(scaled.float().numpy()).digest()[:8], np.int64).item()
    expected = [[stored, hash_samples(Split(levels, labels)).item()]]
    assert hash_samples(Split(scaled, labels)).tolist() == expected
    assert hash_samples(Split(scaled.float(), labels)).tolist() == expected


def test_hash_samples_continuous_values_are_not_rounded():
    digests = hash_samples(Split(torch.tensor([[0.4001], [0.4002]]), torch.arange(2)))
    assert not np.isin(digests[0], digests[1]).any()
