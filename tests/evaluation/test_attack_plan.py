import pytest

from toughen import InputError, Threat, evaluate
from toughen.attacks import PGD
from toughen.evaluation.attack_plan import AttackPlan


def test_attack_list_with_restarts_attacks_only_robust_samples(robust_model, evaluation_batch):
    arguments = (robust_model, evaluation_batch, Threat("linf", 0.15))
    once, repeated = (evaluate(*arguments, attacks=PGD(1, 0.3), restarts=n) for n in (1, 20))
    assert not (repeated.robust & ~once.robust).any()
    assert 2 * once.backward_passes < repeated.backward_passes < 20 * once.backward_passes


@pytest.mark.parametrize(("attacks", "restarts"), [("fast,fgsm", 1), ("AutoAttack", 2)])
def test_attack_plan_with_extended_ensemble_raises_input_error(attacks, restarts):
    with pytest.raises(InputError, match="is an ensemble"):
        AttackPlan.from_arguments(attacks, restarts)
