"""Device selection, and the capabilities, speed and memory of the hardware."""

import os
import platform
import shutil
import sys
import time
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional as F

from toughen.errors import InputError
from toughen.parallel import process_group

_MAX_DATA_MEMORY_FRACTION = 0.25
_INDUCTOR_COMPILERS = {"darwin": "clang++", "win32": "cl"}
# These allocators raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",  # CPU, on Linux and macOS
    "DefaultCPUAllocator: not enough memory",  # CPU, on Windows
    "CUBLAS_STATUS_ALLOC_FAILED",
)


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve a device name.

    Args:
        name: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.

    Returns:
        The device. A CUDA device always has an index.

    Raises:
        InputError: If the device is unknown, is absent, or belongs to another rank.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(f"unknown device {str(name)!r}; choose from auto, cpu, cuda, cuda:N")
    if device_type == "cpu":
        return torch.device("cpu")
    if index and process_group.get_world_size() > 1 and int(index) != torch.cuda.current_device():
        raise InputError(f"each rank uses its own GPU, so not all can use {name}; use device cuda")
    gpu_count = torch.cuda.device_count()
    if int(index or 0) >= gpu_count:
        raise InputError(
            f"there is no device {name}: PyTorch finds {gpu_count} GPUs; use device cpu"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # The first probe queries the processor. The second queries oneDNN, which may be restricted to
    # older instructions. Both are private, so a PyTorch release without them uses float32.
    probes = (
        getattr(torch.cpu, "_is_avx512_bf16_supported", None),
        getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None),
    )
    return torch.backends.mkldnn.is_available() and all(probe and probe() for probe in probes)


def can_compile(device: torch.device) -> bool:
    """Return whether the tools that `torch.compile` needs for `device` are installed."""
    if device.type == "cuda":
        has_triton = find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 7
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # Triton's
        return bool(has_triton) and any(map(shutil.which, compilers))
    default_compiler = _INDUCTOR_COMPILERS.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default_compiler)) is not None


def synchronize(device: torch.device) -> None:
    """Wait for the work queued on `device`, so that a time measurement includes it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class StepSynchronizer:
    """Keeps the host at most one step ahead of a GPU, so that steps can be timed without stalls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_event: torch.cuda.Event | None = None

    def wait_for_previous_step(self) -> None:
        """Mark the end of the step just queued, and wait for the step before it to finish."""
        if self._device.type != "cuda":
            return
        previous_event = self._last_event
        self._last_event = torch.cuda.current_stream(self._device).record_event()
        if previous_event is not None:
            previous_event.synchronize()


@cache
def measure_conv_throughput(device: torch.device) -> float:
    """Return the peak FLOPs per second of `device` on a layer typical of the built-in networks."""
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    batch_size = (
        4096 if device.type == "cuda" else 128
    )  # large enough to amortize the kernel launch
    x = torch.ones(batch_size, 128, 8, 8, dtype=dtype, device=device)
    x = x.to(memory_format=torch.channels_last)
    weight = x.new_ones(128, 128, 3, 3).to(memory_format=torch.channels_last)
    durations = []
    for _ in range(20):
        start_time = time.perf_counter()
        output = F.conv2d(x, weight, padding=1)
        synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return 2 * output.numel() * weight[0].numel() / min(durations)


def fits_in_device_memory(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` is a GPU and `byte_count` is under 25% of its free memory."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return byte_count < _MAX_DATA_MEMORY_FRACTION * free_bytes


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak memory use of this process on `device`, or 0 if it is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Return the value of `hardware` in run.json. Its keys are part of the file format."""
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "ranks": process_group.get_world_size(),
    }
