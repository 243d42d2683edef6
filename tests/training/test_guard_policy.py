import pytest

from toughen import Threat
from toughen.methods import ATSS, PGD, TRADES, Natural
from toughen.training.guard_policy import GuardPolicy, get_longer_step_count
from toughen.training.probe import ProbeResult

THREAT = Threat("linf", 0.1)
OVERFITTED = ProbeResult(is_finite=True, is_constant=False, loss_increase_ratio=3.0)
CONSTANT = ProbeResult(is_finite=True, is_constant=True)


def test_policy_repeated_catastrophic_overfitting_lengthens_attack():
    guard, planned, steps = GuardPolicy(), ATSS(THREAT), []
    while get_longer_step_count(method := guard.select_perturbation(planned)):
        assert guard.diagnose_probe(OVERFITTED, method, 0.5).kind == "catastrophic overfitting"
        steps.append(guard.select_perturbation(planned).steps)
    assert steps == [3, 5, 10]
    assert method == PGD(THREAT)
    assert guard.select_perturbation(TRADES(THREAT, steps=2, beta=3)) == TRADES(THREAT, beta=3)
    assert get_longer_step_count(Natural(THREAT)) is None


def test_policy_rollback_restarts_warmup_from_snapshot_eps():
    guard = GuardPolicy(snapshot_eps_scale=0.5)
    guard.diagnose_probe(OVERFITTED, ATSS(THREAT), fraction=0.3, warmup_fraction=0.4)
    assert [guard.get_eps_scale(fraction) for fraction in (0.3, 0.4, 0.6)] == pytest.approx(
        [0.5, 0.75, 1]
    )


def test_policy_failure_to_learn_warms_up_eps_then_reduces_lr():
    guard, method = GuardPolicy(snapshot_eps_scale=0.4), PGD(THREAT)
    assert guard.diagnose_probe(CONSTANT, method, 0.1) is None
    guard.events.append(guard.diagnose_probe(CONSTANT, method, 0.2).to_record(0, 0))
    assert guard.events[0]["kind"] == "failure to learn"
    assert [guard.get_eps_scale(fraction) for fraction in (0.2, 0.4, 0.7)] == pytest.approx(
        [0.2, 0.6, 1]
    )
    assert guard.lr_scale == 1
    for _ in range(2):
        guard.diagnose_probe(CONSTANT, method, 0.3)
    assert guard.lr_scale < 1


def test_policy_fine_tuning_tolerates_early_nonlinearity():
    nonlinear, method = (
        ProbeResult(is_finite=True, is_constant=False, loss_increase_ratio=1.7),
        ATSS(THREAT),
    )
    assert GuardPolicy().diagnose_probe(nonlinear, method, 0.1)
    guard = GuardPolicy(is_fine_tuning=True)
    assert not guard.diagnose_probe(nonlinear, method, 0.1) and guard.accept_snapshot(
        nonlinear, 0.25, 0.1
    )
    assert guard.diagnose_probe(nonlinear, method, 0.8)


def test_policy_overfitting_remedy_limits_radius():
    guard = GuardPolicy(is_overfitting_remedy_enabled=True)
    radii = [eps * guard.get_remedies(Threat(eps=eps))[0].budget for eps in (0.04, 0.3, 0.6)]
    assert radii == pytest.approx([0.1, 0.4, 0.6])
