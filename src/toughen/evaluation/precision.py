"""IEEE float32 arithmetic, independent of PyTorch's process-wide precision flags."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operators, and restore the caller's flags on exit.

    By default, cuDNN rounds the operands of convolutions to 10 bits. PyTorch has two APIs for
    such flags, and the getters of the legacy one raise if the two disagree, so both are set.
    """
    backends: Any = torch.backends
    matmuls = (backends.cuda.matmul, backends.mkldnn.matmul)
    operators = (backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.rnn)
    with ExitStack() as stack:
        if _is_legacy_cudnn_tf32_enabled():
            unchanged = dict.fromkeys(("enabled", "benchmark", "benchmark_limit", "deterministic"))
            flags = backends.cudnn.flags(allow_tf32=False, fp32_precision="ieee", **unchanged)
            stack.enter_context(flags)
        # Parents first: a flag that inherits its value is then never written, and keeps inheriting.
        for owner in (backends, backends.cudnn, backends.mkldnn, *operators, *matmuls):
            if owner.fp32_precision != "ieee":
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                owner.fp32_precision = "ieee"
        if (legacy_precision := torch.get_float32_matmul_precision()) != "highest":
            for owner in matmuls:  # the legacy setter overwrites these
                stack.callback(setattr, owner, "fp32_precision", "ieee")
            stack.callback(torch.set_float32_matmul_precision, legacy_precision)
            torch.set_float32_matmul_precision("highest")
        yield


def _is_legacy_cudnn_tf32_enabled() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the caller has set `fp32_precision`
        return False
