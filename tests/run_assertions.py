"""Assertions on stored runs."""

from pathlib import Path

import torch

import toughen
from toughen.storage.files import read_tensors


def assert_same_run(first_path, second_path):
    paths = (first_path, second_path)
    for name in ("best.safetensors", "last.safetensors"):
        first, second = (read_tensors(Path(path) / name)[0] for path in paths)
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    first, second = (toughen.Run(path).history for path in paths)
    for key in ("loss", "pgd_accuracy"):
        assert [epoch[key] for epoch in first] == [epoch[key] for epoch in second]
