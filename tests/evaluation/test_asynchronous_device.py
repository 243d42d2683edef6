"""The GPU's fixed batch sizes and deferred verification, run on the CPU."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from toy_models import compute_exact_margins, make_linear_problem

from toughen import Threat, evaluate
from toughen.attacks import APGD, PGD, RayS
from toughen.attacks.losses import compute_margin
from toughen.evaluation import context
from toughen.evaluation.batching import Batcher
from toughen.evaluation.oracle import VerifyingOracle

THREAT = Threat("linf", 0.1)
aten = torch.ops.aten


@pytest.fixture
def asynchronous_cpu(monkeypatch):
    monkeypatch.setattr(context, "ASYNCHRONOUS_DEVICE_TYPES", {"cpu"})


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def search_precision(request, monkeypatch):
    monkeypatch.setattr(context, "has_fast_bfloat16", lambda device: request.param)
    monkeypatch.setattr(context, "MIN_FLOPS_FOR_LOW_PRECISION", 0)


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators whose result or output shape the host needs from the device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        packet = operator.overloadpacket
        if packet in (aten.index, aten.index_put_):
            self.count += any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += packet in (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.isin)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("attack_class", [PGD, APGD, RayS])
def test_attack_synchronizes_at_most_every_other_iteration(
    asynchronous_cpu, search_precision, monkeypatch, attack_class
):
    run_attack, counter = VerifyingOracle.run_attack, SynchronizationCounter()

    def run_counted_attack(*args):
        with counter:
            return run_attack(*args)

    monkeypatch.setattr(VerifyingOracle, "run_attack", run_counted_attack)
    model, x, y = make_linear_problem((12,), 3)
    threat = Threat("linf", 0.01)
    is_far = compute_exact_margins(model, x, y, Threat("linf", 0.05)) > 0
    evaluate(model, (x[is_far], y[is_far]), threat, attacks=attack_class(100))
    assert 25 <= counter.count <= 50 + 5  # with those before the first and after the last one


def test_fast_calls_model_with_few_batch_sizes(asynchronous_cpu, robust_model, sample):
    batch_sizes = []
    robust_model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    evaluate(robust_model, sample, THREAT, limit=300, batch_size=256)
    # The checks of the model use at most 16 samples.
    assert {size for size in batch_sizes if size > 16} == {64, 256}
    assert sum(size < 16 for size in batch_sizes) < 0.1 * len(batch_sizes)


@given(st.integers(1, 3000), st.integers(1, 1100))
def test_batcher_with_fixed_sizes_preserves_rows_and_bounds_padding(row_count, batch_size):
    sizes = []

    def double_rows(rows):
        sizes.append(len(rows))
        return (2 * rows,)

    rows = torch.arange(row_count)
    assert torch.equal(
        Batcher(batch_size, uses_fixed_sizes=True).map(double_rows, rows)[0], 2 * rows
    )
    assert set(sizes) <= {batch_size // 4**power for power in range(4)}
    assert sum(sizes) < row_count + max(row_count, 64)


@pytest.mark.parametrize("attacks", ["fast", "pgd-10,apgd-t"])
@pytest.mark.parametrize("threat", [Threat("linf", 0.01), Threat("l2", 0.1)], ids=str)
def test_deferred_verification_matches_closed_form(
    asynchronous_cpu, search_precision, attacks, threat
):
    model, x, y = make_linear_problem((3, 6, 6), classes=10)
    result = evaluate(model, (x, y), threat, attacks=attacks)
    assert torch.equal(result.robust, compute_exact_margins(model, x, y, threat) > 0)


@dataclass(frozen=True)
class TransientAttack(PGD):
    """Evaluates one FGSM point between clean inputs, and then a point outside the threat."""

    def run(self, oracle, state):
        for step in (0, 1, 0, 0, 0):
            state.x_adv = state.x.clone()
            if step:
                state.x_adv = oracle.threat.take_step(state.x, state.x, state.gradient, step)
            oracle.evaluate_candidates(state, compute_margin)
            state.x_adv = 1 - state.x
            oracle.evaluate_candidates(state, compute_margin, compute_gradient=False)


def test_deferred_verification_keeps_success_between_verifications(
    monkeypatch, robust_model, evaluation_batch
):
    expected = evaluate(robust_model, evaluation_batch, THREAT, attacks=TransientAttack())
    monkeypatch.setattr(context, "ASYNCHRONOUS_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(context, "ASYNCHRONOUS_VERIFICATION_INTERVAL", 20)
    result = evaluate(robust_model, evaluation_batch, THREAT, attacks=TransientAttack())
    assert torch.equal(result.robust, expected.robust)
    assert result.robust_accuracy < result.clean_accuracy
