import torch
from toy_models import Wrapped

from toughen import Threat, evaluate

THREAT = Threat("linf", 0.1)


def test_batcher_out_of_memory_reduces_batch_size(robust_model, evaluation_batch):
    def limit_memory(x):
        if len(x) > 5:
            raise torch.OutOfMemoryError
        return x

    expected = evaluate(robust_model, evaluation_batch, THREAT, attacks="fgsm")
    result = evaluate(Wrapped(robust_model, limit_memory), evaluation_batch, THREAT, attacks="fgsm")
    assert torch.equal(result.robust, expected.robust)
