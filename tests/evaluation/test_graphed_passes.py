import pytest
import torch

from toughen import InputError
from toughen.evaluation import graphed_passes


class FakeRunner:
    """Like a CUDA graph, it writes every result into the same tensor."""

    def __init__(self, function, device, shares_with):
        self.function, self.result, self.call_count = function, None, 0

    def __call__(self, x):
        self.call_count += 1
        if self.result is None:
            self.result = torch.empty_like(x)
        self.replay(x)
        return (self.result,)

    def replay(self, x):
        self.result.copy_(self.function(x)[0])


class StaleRunner(FakeRunner):
    def replay(self, x):
        if self.call_count <= 2:
            super().replay(x)


class FailingRunner(FakeRunner):
    def replay(self, x):
        if self.call_count == 2:
            raise InputError("the step cannot be captured")
        super().replay(x)


@pytest.mark.parametrize("runner_class", [FakeRunner, StaleRunner, FailingRunner])
def test_graphed_passes_return_eager_results(monkeypatch, runner_class):
    monkeypatch.setattr(graphed_passes, "CudaGraphRunner", runner_class)
    graphs = graphed_passes.GraphedPasses(torch.device("cpu"))
    batches = [torch.rand(size) for size in (4, 16) * 10]
    results = [graphs.run("double", lambda x: (2 * x,), batch)[0] for batch in batches]
    torch.testing.assert_close(results, [2 * batch for batch in batches])
    assert graphs.is_enabled == (runner_class is FakeRunner)
