"""Stops glibc from returning the memory of every freed activation to the operating system."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_nesting_depth = 0


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Reuse freed memory inside the block, and release it at the end. Blocks may be nested.

    By default glibc maps each large tensor separately and unmaps it when it is freed, so every step
    incurs its page faults again. That makes elementwise layers on a CPU up to ten times slower.
    """
    global _nesting_depth
    if platform.libc_ver()[0] != "glibc" or _is_tuned_by_user():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _nesting_depth += 1
    try:
        yield
    finally:
        _nesting_depth -= 1
        if _nesting_depth == 0:
            # Any mallopt call disables glibc's dynamic thresholds, so set their upper limits.
            libc.mallopt(_M_MMAP_MAX, 65536)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            libc.malloc_trim(0)


def _is_tuned_by_user() -> bool:
    """glibc cannot report its parameters, so the user's values could not be restored."""
    variables = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return "glibc.malloc." in tunables or any(name in os.environ for name in variables)
