"""Checks of a module's forward pass that precede all attacks."""

from torch import Tensor, nn

from toughen.errors import InputError
from toughen.evaluation.output_adapter import compute_logit_spread
from toughen.evaluation.verifier import Verifier
from toughen.models.loading import count_classes
from toughen.runtime.rng import get_generator_states

_REPEAT_COUNT = 2
_REPEAT_COUNT_IF_RNG_USED = 300
# Both are fractions of the logit spread. Some GPU kernels sum in a nondeterministic order.
_MAX_DETERMINISTIC_NOISE = 1e-4
_MAX_BATCH_EFFECT = 1e-2


def is_randomized(verifier: Verifier, x: Tensor) -> bool:
    """Return whether the outputs for `x` vary between calls.

    A model that advances a random generator is called more often, since the random numbers may
    only rarely affect its output.
    """
    initial_states = get_generator_states(x.device)
    first = verifier.compute_outputs(x)
    uses_rng = get_generator_states(x.device) != initial_states
    repeat_count = _REPEAT_COUNT_IF_RNG_USED if uses_rng else _REPEAT_COUNT
    tolerance = _MAX_DETERMINISTIC_NOISE * compute_logit_spread(first)
    return any(
        ((verifier.compute_outputs(x) - first).abs() > tolerance).any() for _ in range(repeat_count)
    )


def accepts_single_samples(model: nn.Module, x: Tensor) -> bool:
    """Return whether a batch of one works. `squeeze()` without `dim` removes its batch axis."""
    try:
        count_classes(model, x[:1])
    except (ValueError, IndexError):
        return False
    return True


def check_batch_independence(verifier: Verifier, x: Tensor) -> None:
    """Raise `InputError` if the outputs for `x[:2]` depend on the rest of the batch `x`."""
    full_outputs, subset_outputs = verifier.compute_outputs(x), verifier.compute_outputs(x[:2])
    rounding = 1e-6 * subset_outputs.nan_to_num(0, 0, 0).abs().max()
    tolerance = _MAX_BATCH_EFFECT * compute_logit_spread(subset_outputs) + rounding
    if ((full_outputs[:2] - subset_outputs).abs() > tolerance).any():
        raise InputError(
            "the model's output for a sample depends on the rest of the batch, as with batch "
            "statistics; make it per-sample, and trace or export it in eval mode"
        )


def check_running_statistics(model: nn.Module) -> None:
    """Raise `InputError` if a BatchNorm layer of `model` normalizes with batch statistics."""
    for name, layer in model.named_modules():
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (layer.training or layer.running_mean is None):
            raise InputError(
                f"layer {name} uses batch statistics even in eval mode, so a sample's prediction "
                "would depend on the rest of the batch; set track_running_stats=True"
            )


def check_surrogate_classes(surrogate: nn.Module, x: Tensor, num_classes: int) -> None:
    """Raise `InputError` unless `surrogate` has `num_classes` outputs."""
    surrogate_classes = count_classes(surrogate, x)
    if surrogate_classes != num_classes:
        raise InputError(
            f"the surrogate has {surrogate_classes} classes and the model has {num_classes}; "
            "pass a surrogate with the same classes"
        )
