import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_models import make_linear_problem

from toughen import InputError, Threat, evaluate
from toughen.attacks import APGD, FAB, PGD, Square
from toughen.attacks.base import AttackState
from toughen.threat import L2, NORMS


@given(st.lists(st.booleans(), min_size=1, max_size=20))
def test_remove_rows_with_any_mask_keeps_attributes_aligned(mask):
    y = torch.arange(len(mask))
    state = AttackState(y=y.clone(), x=y[:, None] * 10.0)
    state.x_adv = state.x
    state.remove_rows(torch.tensor(mask))
    assert sorted(state.y.tolist()) == [
        row for row, is_removed in enumerate(mask) if not is_removed
    ]
    assert torch.equal(state.x_adv[:, 0], state.y * 10.0) and torch.equal(state.x, state.x_adv)


@pytest.mark.parametrize("attack", [PGD(), APGD(), FAB(), Square()])
def test_attack_under_undeclared_norm_raises_input_error(attack, monkeypatch):
    class WeightedL2(L2):
        pass

    monkeypatch.setitem(NORMS, "l2", WeightedL2())
    model, x, y = make_linear_problem((6,), 2)
    with pytest.raises(InputError, match=f"{type(attack).__name__} does not support norm"):
        evaluate(model, (x, y), Threat("l2", 0.1), attacks=attack)
