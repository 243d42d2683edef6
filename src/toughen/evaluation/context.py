"""The immutable inputs of an evaluation, and the preparation of a user's module for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toughen.errors import InputError
from toughen.evaluation import model_checks
from toughen.evaluation.batching import Batcher, PassCounter, select_batch_size
from toughen.evaluation.model_protocol import (
    ModelAccess,
    create_reference_network,
    get_model_access,
    has_reference_mismatch,
)
from toughen.evaluation.module_adapter import ModuleAdapter
from toughen.evaluation.output_adapter import OutputAdapter
from toughen.evaluation.precision import use_ieee_float32
from toughen.evaluation.proxies import Proxy, find_proxies
from toughen.evaluation.query_history import depends_on_query_history
from toughen.evaluation.samples import CleanPredictions, Samples, predict_clean
from toughen.evaluation.target_model import TargetModel
from toughen.evaluation.verifier import Verifier
from toughen.models.loading import count_classes
from toughen.parallel import process_group
from toughen.runtime.allocator import retain_freed_memory
from toughen.runtime.copying import cast_to_float32, copy_model
from toughen.runtime.flops import measure_model_cost
from toughen.runtime.hardware import has_fast_bfloat16
from toughen.runtime.module_state import eval_mode, preserve_buffers
from toughen.runtime.network import MIN_FLOPS_FOR_LOW_PRECISION
from toughen.runtime.rng import fork_seeded_rng
from toughen.settings.evaluation import EvaluationSettings

EOT_SAMPLE_COUNT = 20  # forward passes that are averaged for a randomized model
_PROBE_SAMPLE_COUNT = 16
# The input values in one attack batch. An attack holds about ten tensors of this size.
_MAX_VALUES_PER_ATTACK_BATCH = {"cpu": 2**21, "cuda": 2**25}
_MAX_MODEL_BATCHES_PER_ATTACK_BATCH = 4
# These devices idle while the host reads a value, and are slow on a shape that they have not seen.
ASYNCHRONOUS_DEVICE_TYPES = {"cuda"}
ASYNCHRONOUS_VERIFICATION_INTERVAL = 4


@dataclass(frozen=True)
class EvaluationContext:
    """What all attacks of one evaluation share, at every eps."""

    samples: Samples
    clean: CleanPredictions
    model: TargetModel
    verifier: Verifier
    pass_counter: PassCounter  # incremented by `model` and `verifier`
    seed: int
    attack_batch_size: int  # the most rows in one `AttackState`, summed over ranks
    verification_interval: int  # see `VerifyingOracle`
    model_access: ModelAccess
    has_reference_mismatch: bool  # the attacked graph differs from the verified one
    query_limit: int  # for each sample of a black-box model
    find_proxies: Callable[[], Sequence[Proxy]]  # searches the model on the first call
    detect_statefulness: Callable[[], bool]  # calls `depends_on_query_history`

    @property
    def is_randomized(self) -> bool:
        """Whether the model's outputs vary between calls."""
        return self.verifier.eot_sample_count > 1


def get_device(model: nn.Module) -> torch.device:
    """Return the model's device, or the CPU if it has none that toughen supports."""
    devices = (tensor.device for tensor in _list_tensors(model))
    return next((d for d in devices if d.type in ("cpu", "cuda")), torch.device("cpu"))


@contextmanager
def open_context(
    model: nn.Module,
    samples: Samples,
    settings: EvaluationSettings,
    surrogate: nn.Module | None = None,
) -> Iterator[EvaluationContext]:
    """Check `model` and prepare it for attacks. Its state is restored on exit.

    Args:
        model: Maps a batch of inputs to logits or probabilities.
        samples: The samples to evaluate.
        settings: Provides the seed, the batch size and the search precision.
        surrogate: A differentiable approximation of `model`.

    Yields:
        The context, with random generators seeded and gradients disabled.

    Raises:
        InputError: The model cannot be evaluated, or does not match the labels or `surrogate`.
    """
    with ExitStack() as stack:
        stack.enter_context(fork_seeded_rng(samples.device, settings.seed, "evaluation"))
        stack.enter_context(retain_freed_memory())
        stack.enter_context(use_ieee_float32())
        stack.enter_context(torch.no_grad())
        x = samples.load_batch(slice(2))[0]
        model = stack.enter_context(_prepare_model(model, x))
        if surrogate is not None:
            surrogate = stack.enter_context(_prepare_model(surrogate, x))
        yield _create_context(model, samples, settings, surrogate)


def _list_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@contextmanager
def _prepare_model(model: nn.Module, x: Tensor) -> Iterator[nn.Module]:
    """Yield `model` in eval mode, or a copy if it is not float32 on the device of `x`."""
    tensors = _list_tensors(model)
    if any(map(is_lazy, tensors)):
        raise InputError("the model has uninitialized lazy parameters; load its weights first")
    dtypes = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    if dtypes - {torch.float32}:
        converted = cast_to_float32(copy_model(model), x.device)
        if not _accepts_input(converted, x):
            # A `forward` that casts to a fixed dtype, as in `x.half()`, needs the original dtypes.
            original = copy_model(model).to(x.device)
            converted = original if _accepts_input(original, x) else converted
        model = converted
    elif any(tensor.device != x.device or tensor.is_inference() for tensor in tensors):
        model = cast_to_float32(copy_model(model), x.device)
    with eval_mode(model), preserve_buffers(model):
        yield model


def _accepts_input(model: nn.Module, x: Tensor) -> bool:
    try:
        with eval_mode(model):
            count_classes(model, x)
    except InputError:
        return False
    return True


def _create_context(
    model: nn.Module, samples: Samples, settings: EvaluationSettings, surrogate: nn.Module | None
) -> EvaluationContext:
    x, y = samples.load_batch(slice(_PROBE_SAMPLE_COUNT))
    model_checks.check_running_statistics(model)
    num_classes = count_classes(model, x[:2])
    samples.split.check_labels(num_classes)
    cost = measure_model_cost(model, x[:2])
    default_batch_size = select_batch_size(cost, samples.device)
    batcher = Batcher(
        batch_size=settings.batch_size or default_batch_size,
        accepts_single_samples=model_checks.accepts_single_samples(model, x),
    )
    verifier = _create_verifier(model, batcher, x[:4])
    model_access = get_model_access(model)
    # Padding and late removal would spend a black box's queries.
    is_asynchronous = x.device.type in ASYNCHRONOUS_DEVICE_TYPES and model_access == "white-box"
    batcher.uses_fixed_sizes = is_asynchronous
    adapter = ModuleAdapter(
        float32_model=model,
        output_adapter=OutputAdapter.from_network(model, x, batcher),
        batcher=batcher,
        pass_counter=verifier.pass_counter,
        eot_sample_count=verifier.eot_sample_count,
        supports_gradients=model_access == "white-box",
    )
    if surrogate is not None:
        model_checks.check_surrogate_classes(surrogate, x[:2], num_classes)
        output_adapter = OutputAdapter.from_network(surrogate, x, batcher)
        adapter = replace(adapter, surrogate=partial(output_adapter.compute_logits, surrogate))
    clean = predict_clean(samples, verifier, adapter, num_classes)
    find_model_proxies = cache(partial(find_proxies, model, adapter, x, y, num_classes))
    if verifier.eot_sample_count == 1 and adapter.supports_gradients:
        is_faster = has_fast_bfloat16(samples.device) and cost.flops >= MIN_FLOPS_FOR_LOW_PRECISION
        allow_bfloat16 = is_faster and settings.precision == "auto"
        adapter = adapter.with_optimized_copies(model, x, y, allow_bfloat16=allow_bfloat16)
    return EvaluationContext(
        samples=samples,
        clean=clean,
        model=adapter,
        verifier=verifier,
        pass_counter=verifier.pass_counter,
        seed=settings.seed,
        attack_batch_size=_select_attack_batch_size(x, default_batch_size),
        verification_interval=ASYNCHRONOUS_VERIFICATION_INTERVAL if is_asynchronous else 1,
        model_access=model_access,
        has_reference_mismatch=verifier.eot_sample_count == 1 and has_reference_mismatch(model, x),
        query_limit=settings.query_limit,
        find_proxies=find_model_proxies if adapter.supports_gradients else tuple,
        detect_statefulness=partial(depends_on_query_history, model, verifier, x, y),
    )


def _create_verifier(model: nn.Module, batcher: Batcher, x: Tensor) -> Verifier:
    verifier = Verifier(create_reference_network(model), batcher, PassCounter())
    # Ranks must agree, because they run the same collective operations afterward.
    if any(process_group.all_gather_object(model_checks.is_randomized(verifier, x))):
        return replace(verifier, eot_sample_count=EOT_SAMPLE_COUNT)
    model_checks.check_batch_independence(verifier, x)
    return verifier


def _select_attack_batch_size(x: Tensor, model_batch_size: int) -> int:
    max_row_count = _MAX_VALUES_PER_ATTACK_BATCH[x.device.type] // x[0].numel()
    row_count = max(1, min(max_row_count, _MAX_MODEL_BATCHES_PER_ATTACK_BATCH * model_batch_size))
    return sum(process_group.all_gather_object(row_count))
