import pytest
import torch
from toy_models import Wrapped

from toughen import InputError, Threat, evaluate

THREAT = Threat("linf", 0.05)


def test_evaluate_rarely_randomized_model_warns(robust_model, evaluation_batch):
    model = Wrapped(robust_model, lambda x: x.roll(1, -1) if torch.rand(()) < 0.03 else x)
    assert "randomized" in " ".join(
        evaluate(model, evaluation_batch, THREAT, attacks="fgsm").warnings
    )


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda x: x - x.mean(0), "rest of the batch"),
        (lambda x: torch.from_numpy(x.numpy()), "detach the input"),
    ],
)
def test_evaluate_batch_dependent_or_numpy_model_raises_input_error(
    robust_model, evaluation_batch, before, message
):
    with pytest.raises(InputError, match=message):
        evaluate(Wrapped(robust_model, before), evaluation_batch, THREAT)
