"""Captures a function once as a CUDA graph, and replays it.

A step of a small network is hundreds of kernels, each of which runs faster than Python launches it.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from toughen.errors import InputError, summarize_error
from toughen.runtime.hardware import is_out_of_memory


class CudaGraphRunner[T]:
    """Runs `function` eagerly on the first call, captures it on the second, and then replays it.

    Python code runs in the first two calls only. Every value that varies must therefore be in the
    arguments, or in other tensors that are updated in place. Random draws advance the generator
    as they do in eager mode.

    Args:
        function: Takes tensors whose shapes do not change between calls.
        device: The GPU on which it runs.
        shares_with: A runner whose stream and memory pool to reuse. A call of either one then
            overwrites the results of both.
    """

    _result: T

    def __init__(
        self,
        function: Callable[..., T],
        device: torch.device,
        shares_with: "CudaGraphRunner[T] | None" = None,
    ) -> None:
        self._function = function
        self._device = device
        self._stream: torch.cuda.Stream = (
            shares_with._stream if shares_with else torch.cuda.Stream(device)
        )
        self._pool: Any = shares_with._pool if shares_with else torch.cuda.graph_pool_handle()
        self._static_arguments: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor) -> T:
        """Run the function on `arguments`. The next call overwrites the result.

        Raises:
            InputError: If it cannot be captured, for example because it reads a tensor's value.
        """
        with torch.cuda.device(self._device):
            if not self._static_arguments:
                self._static_arguments = [argument.clone() for argument in arguments]
                self._warm_up()
                return self._result
            for static_argument, argument in zip(self._static_arguments, arguments, strict=True):
                static_argument.copy_(argument)
            if self._graph is None:
                self._graph = self._capture_graph()
            self._graph.replay()
            return self._result

    def _warm_up(self) -> None:
        """Run eagerly, so that compilation, autotuning and optimizer state precede the capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._result = self._function(*self._static_arguments)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        try:
            # The outer context restores the caller's stream, which a failed capture does not.
            with torch.cuda.stream(self._stream), capture, _forbid_host_sync():
                self._result = self._function(*self._static_arguments)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"the step cannot be captured ({summarize_error(error)}); set runtime.capture=false"
            ) from error
        return graph


@contextmanager
def _forbid_host_sync() -> Iterator[None]:
    """A synchronization that reached CUDA during a capture would leave the generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
