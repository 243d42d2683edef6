import json

import pytest
import torch
from scipy.stats import binomtest

from toughen import Threat, evaluate
from toughen.evaluation.result import compute_wilson_interval

THREAT = Threat("linf", 0.1)


@pytest.mark.parametrize(("correct_count", "samples"), [(0, 10), (10, 10), (3, 7), (451, 1000)])
def test_wilson_interval_for_any_count_matches_scipy(correct_count, samples):
    expected = binomtest(correct_count, samples).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / samples, samples) == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_result_with_examples_is_consistent_with_them(robust_model, evaluation_batch):
    x, y = evaluation_batch
    original = x.clone()
    result = evaluate(robust_model, evaluation_batch, THREAT, keep_examples=True)
    assert torch.equal(x, original)
    assert torch.equal(robust_model(result.examples).argmax(1) == y, result.robust)
    assert torch.equal(robust_model(x).argmax(1) == y, result.clean)
    assert torch.equal(result.examples[result.robust], x[result.robust])
    assert 0 < result.robust_accuracy < result.clean_accuracy
    after = list(result.accuracy_after.values())
    assert after == sorted(after, reverse=True) and after[-1] == result.robust_accuracy
    for name, class_result in result.per_class.items():
        expected = result.robust[y == robust_model.class_names.index(name)].float().mean()
        assert class_result.robust_accuracy == pytest.approx(float(expected))
    assert json.loads(json.dumps(result.summary()))["worst_class"] in result.per_class
