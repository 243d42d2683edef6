"""Per-sample correctness under named attacks, without the diagnostics of a full evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from toughen import attacks
from toughen.data import Split
from toughen.evaluation.accumulator import ResultAccumulator
from toughen.evaluation.context import get_device, open_context
from toughen.evaluation.executor import BatchExecutor
from toughen.evaluation.runner import AttackRunner
from toughen.evaluation.samples import Samples
from toughen.runtime.rng import generate_permutation
from toughen.settings.evaluation import EvaluationSettings
from toughen.threat import Threat


@dataclass(frozen=True)
class Correctness:
    """CPU tensors with one entry for each sample, all in the same shuffled order.

    Correctness is 0 or 1, or a fraction of forward passes for a randomized model.
    """

    labels: Tensor
    predictions: Tensor  # on clean inputs
    clean: Tensor
    by_attack: dict[str, Tensor]  # the worst case of that attack and those before it


def measure_correctness(
    model: nn.Module, split: Split, threat: Threat, attack_names: Sequence[str], seed: int
) -> Correctness:
    """Run attacks in order, each on the samples that the previous ones left correct.

    Args:
        model: Maps a batch of inputs to logits. It is left unchanged.
        split: The samples.
        threat: The allowed perturbations.
        attack_names: Names that `attacks.build` accepts.
        seed: The seed of the sample order and of the attacks.

    Returns:
        The clean predictions, and the correctness before and after each attack.

    Raises:
        InputError: An attack name is unknown, or the model cannot be evaluated.
    """
    indices = generate_permutation(len(split), seed)
    samples = Samples(split, indices, threat.bounds, get_device(model))
    with open_context(model, samples, EvaluationSettings(seed=seed)) as context:
        results = ResultAccumulator(context.clean.correctness)
        runner = AttackRunner(BatchExecutor(context), threat, results)
        for name in attack_names:
            runner.run(name, attacks.build(name))
    return Correctness(
        labels=samples.labels,
        predictions=context.clean.predictions,
        clean=context.clean.correctness,
        by_attack=results.correctness_by_stage,
    )
