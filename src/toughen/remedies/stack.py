"""A method's updates with remedies applied."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor, nn

from toughen.methods import Method, StatelessMethod
from toughen.methods.batch import Batch
from toughen.remedies.base import Remedy
from toughen.runtime.module_state import perturb_weights


def generate_updates(
    method: Method, remedies: Sequence[Remedy], model: nn.Module, batch: Batch
) -> Iterator[Tensor]:
    """Yield the losses of `method.updates`, modified by `remedies` in their order."""
    if not remedies:
        yield from method.updates(model, batch)
        return
    assert isinstance(method, StatelessMethod)
    # Remedies change the inputs and the weights, which invalidates the attack's forward pass.
    examples = batch.with_examples(method.perturb(model, batch.x, batch.y))
    for remedy in remedies:
        examples = remedy.transform_batch(method, model, examples)
    compute_losses = partial(method.get_objective(batch).compute_losses, model, examples)
    perturbations: dict[Tensor, Tensor] = {}
    for remedy in remedies:
        perturbations |= remedy.compute_weight_perturbation(model, examples, compute_losses)
    with perturb_weights(perturbations):
        for remedy in remedies:
            compute_losses = partial(remedy.reweight_losses, model, examples, compute_losses)
        yield compute_losses().mean()
