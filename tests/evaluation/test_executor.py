from pathlib import Path

import pytest
import torch

from toughen import Threat, evaluate
from toughen.evaluation.oracle import VerifyingOracle

THREAT = Threat("linf", 0.1)


def test_journal_after_interruption_resumes_to_same_result(
    robust_model, evaluation_batch, monkeypatch
):
    arguments = {"keep_examples": True, "journal": "journal"}
    batches, run, interrupt_at = [], VerifyingOracle.run_attack, None

    def record_batch(self, *columns):
        if len(batches) == interrupt_at:
            raise KeyboardInterrupt
        batches.append(columns[0])
        return run(self, *columns)

    monkeypatch.setattr(VerifyingOracle, "run_attack", record_batch)
    expected = evaluate(robust_model, evaluation_batch, THREAT, **arguments)
    all_batches, batches, interrupt_at = batches, [], 3
    with pytest.raises(KeyboardInterrupt):
        evaluate(robust_model, evaluation_batch, THREAT, **arguments)
    batches, interrupt_at = [], None
    evaluate(robust_model, evaluation_batch, Threat("linf", 0.05), **arguments)
    assert batches[0] == all_batches[0]  # a different evaluation starts from the beginning
    batches = []
    resumed = evaluate(robust_model, evaluation_batch, THREAT, **arguments)
    assert batches == all_batches[3:]
    assert torch.equal(resumed.examples, expected.examples)
    assert resumed.forward_passes == expected.forward_passes
    assert not list(Path("journal").iterdir())
