import time
from dataclasses import replace

import pytest
import torch
from toy_models import compute_exact_margins, make_linear_problem

from toughen import InputError, Threat
from toughen.attacks import PGD, Square
from toughen.attacks.losses import compute_margin
from toughen.data import Split
from toughen.evaluation.accumulator import ResultAccumulator
from toughen.evaluation.context import open_context
from toughen.evaluation.executor import BatchExecutor
from toughen.evaluation.runner import AttackRunner
from toughen.evaluation.samples import Samples
from toughen.evaluation.target_model import QueryResult
from toughen.settings.evaluation import EvaluationSettings

THREAT = Threat("linf", 0.05)


class BlackBoxModel:
    """The part of `TargetModel` that the runner uses, without gradients."""

    supports_gradients = has_low_precision = False
    eot_sample_count = 1

    def __init__(self, function):
        self.function = function

    def query(self, x, y, target, loss_function, **options):
        logits = self.function(x)
        return QueryResult(loss_function(logits, y, target), -compute_margin(logits, y, target))


@pytest.fixture
def problem():
    return make_linear_problem((6,), 2, 100)


@pytest.fixture
def context(problem):
    model, x, y = problem
    samples = Samples(Split(x, y), torch.arange(len(y)), THREAT.bounds, torch.device("cpu"))
    with open_context(model, samples, EvaluationSettings()) as context:
        yield context


def create_runner(context, **options):
    results = ResultAccumulator(context.clean.correctness)
    return AttackRunner(BatchExecutor(context), THREAT, results, **options)


def test_runner_with_black_box_model_runs_square(problem, context):
    runner = create_runner(replace(context, model=BlackBoxModel(problem[0])))
    assert runner.run("square", Square(300, pace=20)).success_count > 0
    assert torch.equal(runner.results.is_robust, compute_exact_margins(*problem, THREAT) > 0)


def test_runner_with_black_box_model_rejects_gradient_attack(problem, context):
    runner = create_runner(replace(context, model=BlackBoxModel(problem[0])))
    with pytest.raises(InputError, match="PGD requires gradients"):
        runner.run("pgd", PGD())


def test_runner_past_deadline_reduces_sample_count_to_minimum(context):
    runner = create_runner(context, deadline=time.monotonic())
    runner.run("first", PGD(1))
    assert runner.results.sample_count == 100  # the first attack measures the speed
    runner.run("second", PGD(1))
    assert runner.results.sample_count == 20
    assert not runner.results.is_robust[20:].any()
