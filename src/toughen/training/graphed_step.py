"""Replays a training update as a CUDA graph for as long as only its tensors change."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from toughen.methods import StatelessMethod
from toughen.runtime.cuda_graph import CudaGraphRunner
from toughen.training.step_config import StepConfig


class GraphedStep:
    """Wraps `update(config, fraction, *tensors)`. A step that cannot be captured runs eagerly."""

    def __init__(self, update: Callable[..., None], device: torch.device) -> None:
        self._update, self._device = update, device
        self._captured_config: StepConfig | None = None
        self._runner: CudaGraphRunner[None] | None = None

    def reset(self) -> None:
        """Free the graph. The next call captures a new one."""
        self._runner = None

    def __call__(self, config: StepConfig, fraction: float, *tensors: Tensor) -> None:
        method = config.method
        supports_capture = all(remedy.supports_graph_capture for remedy in config.remedies)
        if not (isinstance(method, StatelessMethod) and supports_capture):
            self.reset()
            self._update(config, fraction, *tensors)
            return

        def update(eps: Tensor, *arguments: Tensor) -> None:
            graphed_method = replace(method, threat=method.threat.with_eps_tensor(eps))
            self._update(replace(config, method=graphed_method), *arguments)

        config_without_eps = replace(config, method=method.with_eps(0))
        if self._runner is None or config_without_eps != self._captured_config:
            self._captured_config = config_without_eps
            self._runner = CudaGraphRunner(update, self._device)
        scalars = (method.threat.eps, fraction)
        self._runner(*(torch.full((), value, device=self._device) for value in scalars), *tensors)
