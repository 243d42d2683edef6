"""Isolates a public API call from the caller's process-wide and thread-local state."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from toughen.runtime.rng import fork_seeded_rng

_CALL_LOCK = threading.RLock()
_REDUCED_PRECISIONS = ("tf32", "bf16")


@contextmanager
def isolate_call() -> Iterator[None]:
    """Run a block or a decorated function under PyTorch's defaults, then restore the caller's.

    Inside, the global generators of Python, NumPy and PyTorch have a fixed seed, gradients are
    enabled, inference mode, autocast and `cudnn.benchmark` are off, matrix products use float32,
    and new tensors are float32 on the CPU. Warning filters added inside are removed on exit.
    Settings that only restrict PyTorch, such as deterministic algorithms, stay in force.

    The generators are shared by all threads, so calls from several threads run one at a time.
    Calls may be nested.
    """
    with _CALL_LOCK, ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        # A device context slows every operator, so it is entered only where it is needed.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        _override_attribute(stack, torch.backends.cudnn, "benchmark", False)
        _reset_matmul_precision(stack)
        stack.enter_context(fork_seeded_rng(torch.device("cpu"), "call"))
        yield


def _reset_matmul_precision(stack: ExitStack) -> None:
    """Undo reduced precision set through `fp32_precision` or `set_float32_matmul_precision`."""
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    try:
        legacy_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller used `fp32_precision`, which the legacy getter rejects
        legacy_precision = "highest"
    # A setting reads as its parent's value while it is "none", so parents are reset first.
    for setting in (backends, backends.cudnn, mkldnn, mkldnn.conv, mkldnn.rnn):
        if setting.fp32_precision in _REDUCED_PRECISIONS:
            _override_attribute(stack, setting, "fp32_precision", "none")
    for setting in (backends.cuda.matmul, mkldnn.matmul):
        # The legacy setter writes both of these, so both must be restored after it.
        if setting.fp32_precision in _REDUCED_PRECISIONS or legacy_precision != "highest":
            _override_attribute(stack, setting, "fp32_precision", "none")
    if legacy_precision != "highest":
        stack.callback(torch.set_float32_matmul_precision, legacy_precision)
        torch.set_float32_matmul_precision("highest")


def _override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
