import torch

from toughen import Threat, evaluate

THREAT = Threat("linf", 0.1)


def test_optimized_copy_with_different_outputs_is_discarded(evaluation_batch, robust_model):
    expected = evaluate(robust_model, evaluation_batch, THREAT, attacks="pgd-10").robust
    # Folding BatchNorm drops this hook; the first layer undoes it, so the model is the same.
    robust_model.features[1].register_forward_hook(lambda *call: -call[2])
    robust_model.features[2].register_forward_pre_hook(lambda _, inputs: -inputs[0])
    assert torch.equal(
        evaluate(robust_model, evaluation_batch, THREAT, attacks="pgd-10").robust, expected
    )
