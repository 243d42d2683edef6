"""The selection of precision, memory format and compilation, and a module that applies them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from toughen.errors import InputError
from toughen.runtime.flops import ModelCost
from toughen.runtime.gpu.fused_batch_norm import has_fusable_layers
from toughen.runtime.hardware import can_compile, has_fast_bfloat16
from toughen.settings.recipe import RuntimeSettings

# Below this, converting to bfloat16 costs about what it saves.
MIN_FLOPS_FOR_LOW_PRECISION = 8e6
# Compilation takes about a minute. A CPU never amortizes that, since oneDNN dominates either way.
_MIN_MINUTES_FOR_COMPILATION = {"cpu": math.inf, "cuda": 4.0}
_NOMINAL_FLOPS_PER_MINUTE = {"cpu": 60 * 6e11, "cuda": 60 * 3e13}


@dataclass(frozen=True)
class ExecutionOptions:
    """The runtime optimizations of one run. They are stored, and reused when it resumes.

    Attributes:
        precision: The autocast dtype: "float32", "bfloat16" or "float16".
        channels_last: Whether images and weights use the channels-last memory format.
        compile: Whether the model runs through `torch.compile`.
        capture: Whether the training step is captured as a CUDA graph.
    """

    precision: str = "float32"
    channels_last: bool = False
    compile: bool = False
    capture: bool = False

    def to_record(self) -> dict[str, Any]:
        """Return the value of `fast_path` in run.json. Its keys are part of the file format."""
        return {
            "precision": self.precision,
            "channels_last": self.channels_last,
            "compile": self.compile,
            "capture": self.capture,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Read the output of `to_record`. Older runs have no `capture` key."""
        return cls(
            precision=record["precision"],
            channels_last=record["channels_last"],
            compile=record["compile"],
            capture=record.get("capture", False),
        )


def estimate_minutes(flops: float, device: torch.device) -> float:
    """Return a rough duration of `flops` on `device`, independent of the current load."""
    return flops / _NOMINAL_FLOPS_PER_MINUTE[device.type]


def choose_execution_options(
    model: nn.Module, x: Tensor, cost: ModelCost, settings: RuntimeSettings, minutes: float
) -> ExecutionOptions:
    """Resolve the `auto` values of `settings` to the fastest options. `capture` is left False.

    Args:
        model: The model to train.
        x: An example batch, on the training device.
        cost: The cost of `model` per sample.
        settings: The user's runtime settings.
        minutes: The estimated duration of the run.

    Raises:
        InputError: If `settings.compile` is True and no compiler is installed.
    """
    device = x.device
    precision: str = settings.precision
    if precision == "auto":
        precision = _choose_precision(model, cost, device)
    if settings.compile is True and not can_compile(device):
        raise InputError("compiling needs a C++ compiler; install one or set runtime.compile=false")
    if settings.compile == "auto":
        is_long = minutes >= _MIN_MINUTES_FOR_COMPILATION[device.type]
        is_fused = any(map(has_fusable_layers, model.modules()))
        use_compile = is_long and not is_fused and can_compile(device)
    else:
        use_compile = settings.compile
    return ExecutionOptions(
        precision=precision,
        channels_last=should_use_channels_last(model, x, precision),
        compile=use_compile,
    )


def _choose_precision(model: nn.Module, cost: ModelCost, device: torch.device) -> str:
    # Complex tensors have no bfloat16 form, and `GradScaler` cannot unscale their gradients.
    is_complex = any(tensor.is_complex() for tensor in (*model.parameters(), *model.buffers()))
    if is_complex or cost.flops < MIN_FLOPS_FOR_LOW_PRECISION:
        return "float32"
    if has_fast_bfloat16(device):
        return "bfloat16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7:
        return "float16"
    return "float32"


def should_use_channels_last(model: nn.Module, x: Tensor, precision: str) -> bool:
    """Return whether the channels-last format is valid and faster for `model` on the batch `x`."""
    # cuDNN's channels-last kernels are faster only on tensor cores.
    is_faster = x.device.type == "cpu" or precision != "float32"
    return is_faster and accepts_channels_last(model, x)


def accepts_channels_last(model: nn.Module, x: Tensor) -> bool:
    """Return whether `model` has 2D convolutions and runs on `x` in the channels-last format.

    A model that flattens its feature maps with `view` does not.
    """
    conv_weights = {
        name: weight.detach().to(memory_format=torch.channels_last)
        for name, weight in model.named_parameters()
        if weight.ndim == 4
    }
    if x.ndim != 4 or not conv_weights:
        return False
    try:
        with torch.no_grad():
            torch.func.functional_call(model, conv_weights, x.to(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def extract_logits(output: Any) -> Tensor:
    """Return the logits in a model's `output`: a tensor, or an object with a `logits` attribute.

    Raises:
        InputError: If `output` is neither.
    """
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise InputError(f"the model returns a {type(output).__name__}; return a tensor of logits")
    return logits


class OptimizedModel(nn.Module):
    """Runs a model under `ExecutionOptions`, with float32 inputs and logits.

    Args:
        model: The result of `optimize_model` for the same options.
        options: The precision, the memory format and whether to compile.
        batch_size: The only batch size that uses the compiled function.
    """

    def __init__(
        self, model: nn.Module, options: ExecutionOptions, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.batch_size = batch_size
        self.dtype: torch.dtype = getattr(torch, options.precision)
        self.channels_last = options.channels_last
        self.compiled = torch.compile(self._run_model, dynamic=False) if options.compile else None

    def forward(self, x: Tensor) -> Tensor:
        # Probes and remedies use other batch sizes, each of which would trigger a recompilation.
        if self.compiled and len(x) == self.batch_size:
            return self.compiled(x)
        return self._run_model(x)

    def _run_model(self, x: Tensor) -> Tensor:
        # On a CPU the first convolution converts the format, and normalization is faster before it.
        if self.channels_last and x.device.type != "cpu":
            x = x.to(memory_format=torch.channels_last)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return extract_logits(self.model(x)).float()
