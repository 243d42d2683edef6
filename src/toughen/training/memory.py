"""Estimates the largest batch whose activations fit in a device's memory."""

import math
import os
import sys
from pathlib import Path

import torch

from toughen.methods import Method
from toughen.methods.objectives import add_loss_terms
from toughen.runtime.flops import ModelCost
from toughen.settings.recipe import LossSettings

BYTES_PER_ACTIVATION = 4
PASSES_PER_GRAPH = 3  # a forward pass with its backward pass
DOUBLE_BACKWARD_GRAPH_COUNT = 3
USABLE_MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.75}  # the host also holds data and other programs
MIN_BATCH_SIZE = 2
ASSUMED_WINDOWS_MEMORY_BYTES = 16 * 2**30
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def estimate_sample_bytes(cost: ModelCost, method: Method, loss: LossSettings) -> int:
    """Return the peak size of one sample's activations in a training step.

    The objective keeps all of its autograd graphs until the backward pass. Attack steps and the
    teacher add nothing to the peak, since each frees its activations before the next pass.
    """
    graph_count = math.ceil(add_loss_terms(method.objective, loss).pass_count / PASSES_PER_GRAPH)
    if method.requires_double_backward:
        graph_count = max(graph_count, DOUBLE_BACKWARD_GRAPH_COUNT)
    return graph_count * cost.activations * BYTES_PER_ACTIVATION


def fit_batch_size(
    batch_size: int, sample_bytes: int, memory_bytes: int, device: torch.device
) -> int:
    """Return `batch_size`, halved until the batch fits in the usable part of `memory_bytes`."""
    usable_bytes = USABLE_MEMORY_FRACTION[device.type] * memory_bytes
    while batch_size * sample_bytes > usable_bytes and batch_size // 2 >= MIN_BATCH_SIZE:
        batch_size //= 2
    return batch_size


def get_memory_limit(device: torch.device) -> int:
    """Return the capacity of `device` in bytes. Unlike free memory, it is equal for every run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        return ASSUMED_WINDOWS_MEMORY_BYTES
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    if CGROUP_LIMIT_PATH.exists() and (text := CGROUP_LIMIT_PATH.read_text().strip()).isdecimal():
        limits.append(int(text))
    return min(limits)
