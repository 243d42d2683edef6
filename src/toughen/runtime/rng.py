"""Random streams that depend only on a stream key: a seed, a purpose and a position in the job.

Each step or search reseeds the global generators of PyTorch, NumPy and Python, which a model may
also draw from. Resuming therefore needs only the step number, and no saved generator state.

A key is hashed through its `repr`, so changing a string in one changes the results, and the
splits of stored runs.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*stream_key: object) -> int:
    """Return a 56-bit hash of `stream_key` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(stream_key).encode(), digest_size=7).digest())


def seed_generators(device: torch.device, *stream_key: object) -> None:
    """Seed the global generators of Python, NumPy, the CPU and `device` from `stream_key`."""
    seed = derive_seed(*stream_key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def generate_permutation(size: int, *stream_key: object) -> torch.Tensor:
    """Return a permutation of `range(size)` for `stream_key`, without using a global generator."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(*stream_key)))


@contextmanager
def fork_seeded_rng(device: torch.device, *stream_key: object) -> Iterator[None]:
    """Seed the global generators from `stream_key` for the block, and then restore their states."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_generators(device, *stream_key)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_generator_states(device: torch.device) -> list[object]:
    """Return a comparable snapshot of the global generators, which any random draw changes."""
    numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
    cuda_state = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return [torch.get_rng_state().tolist(), cuda_state, random.getstate(), numpy_state]
