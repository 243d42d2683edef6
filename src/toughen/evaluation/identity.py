"""The key under which an interrupted evaluation is resumed."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from toughen import __version__
from toughen.attacks import Attack
from toughen.evaluation.context import EvaluationContext
from toughen.parallel import process_group
from toughen.storage.files import compute_fingerprint

_PROBE_SAMPLE_COUNT = 16


def compute_journal_key(
    context: EvaluationContext,
    models: Sequence[nn.Module],
    attacks: Sequence[Attack],
    settings: object,
) -> str:
    """Fingerprint the code, weights, data and settings that determine the results of attacks.

    Source files cover edits that change only gradients. Logits cover code in other files.

    Args:
        context: Provides the samples and their logits.
        models: The model and any surrogate.
        attacks: The user's `Attack` objects.
        settings: Any other values that affect the results.
    """
    samples, target = context.samples, context.model
    modules = [module for model in models for module in model.modules()]
    weights = [value for model in models for value in model.state_dict().values()]
    inputs = [compute_fingerprint(chunk) for chunk in samples.split.iterate_chunks(samples.indices)]
    surrogate_logits = None
    if target.surrogate is not None:
        x = samples.load_batch(slice(_PROBE_SAMPLE_COUNT))[0]
        surrogate_logits = process_group.broadcast_object(target.surrogate(x).cpu())
    code = (__version__, str(torch.__version__), _hash_source_files([*modules, *attacks]))
    execution = (samples.device.type, context.attack_batch_size, target.has_low_precision)
    outputs = (context.clean.target_margins, surrogate_logits)
    return compute_fingerprint(
        code, settings, attacks, execution, inputs, samples.labels, *outputs, *weights
    )


def _hash_source_files(instances: Sequence[object]) -> list[str]:
    digests = set()
    for cls in {base for instance in instances for base in type(instance).__mro__}:
        with suppress(TypeError, OSError):  # built-in and interactive classes have no file
            digests.add(compute_fingerprint(Path(inspect.getfile(cls)).read_bytes()))
    return sorted(digests)
