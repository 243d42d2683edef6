"""The CUDA path. `benchmarks/gpu` runs these first."""

import time
from copy import deepcopy

import pytest
import torch
from toy_models import TinyNet, Wrapped, compute_exact_margins, make_linear_problem

import toughen
from toughen import Threat
from toughen.evaluation.graphed_passes import GraphedPasses
from toughen.methods import METHODS, StatelessMethod
from toughen.runtime.gpu.aligned_conv import AlignedConv2d
from toughen.runtime.gpu.fused_batch_norm import FusedBatchNormSequential
from toughen.runtime.network import ExecutionOptions
from toughen.runtime.optimization import optimize_model
from toughen.settings.loading import RecipeRequest
from toughen.storage.run_directory import RunDirectory
from toughen.training.plan import plan_training
from toughen.training.session import TrainingSession

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize(
    "settings", [{}, {"runtime.precision": "float16"}, {"runtime.compile": True}], ids=str
)
def test_train_on_gpu_reaches_robust_accuracy(settings):
    run = toughen.train("small", "sample", epochs=3, settings=settings | {"closing.limit": 200})
    assert run.record["device"].startswith("cuda")
    assert run.test["robust_accuracy"] > 0.5


@pytest.fixture
def deterministic_kernels():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("channels", [1, 3, 12])
def test_aligned_conv_preserves_values_and_gradients(channels):
    layer = torch.nn.Conv2d(channels, 16, 3, 2, 1, padding_mode="reflect").double().cuda()
    x = torch.rand(4, channels, 9, 7, dtype=torch.float64, device="cuda", requires_grad=True)

    def compute_values_and_gradients():
        feature_maps = layer(x)
        return feature_maps, *torch.autograd.grad(feature_maps.square().sum(), (x, layer.weight))

    expected = compute_values_and_gradients()
    optimize_model(layer, ExecutionOptions(channels_last=True))
    assert type(layer) is AlignedConv2d
    torch.testing.assert_close(compute_values_and_gradients(), expected)


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (6, 40, 5, 7), (256, 96, 16, 16)])
@pytest.mark.parametrize("is_second_order", [False, True])
def test_fused_batch_norm_preserves_values_gradients_and_statistics(shape, is_second_order):
    torch.manual_seed(0)
    expected = torch.nn.Sequential(torch.nn.BatchNorm2d(shape[1]), torch.nn.SiLU()).cuda()
    for parameter in expected.parameters():
        torch.nn.init.normal_(parameter)
    fused = optimize_model(deepcopy(expected), ExecutionOptions(channels_last=True))
    x = (torch.randn(shape, device="cuda") + 30).requires_grad_()
    output_gradient = torch.randn_like(x)

    def compute_results(layers):
        inputs, output = (x, *layers.parameters()), layers(x)
        gradients = torch.autograd.grad(
            output, inputs, output_gradient, create_graph=is_second_order
        )
        if is_second_order:
            gradients = torch.autograd.grad(gradients[0].square().sum(), inputs)
        return output, *gradients, *layers.buffers(), layers.eval()(x)

    assert type(fused) is FusedBatchNormSequential
    for actual, reference in zip(compute_results(fused), compute_results(expected), strict=True):
        assert (actual - reference).float().norm() <= 1e-2 * reference.float().norm()


def create_session(data, settings, model=None):
    plan = plan_training(RecipeRequest("default", settings), data, model)
    return TrainingSession(plan, RunDirectory("unused"), time.monotonic())


def run_steps(session, step_count):
    for indices in torch.arange(step_count * 32, device="cuda").split(32):
        session.step.run(indices, session.budget.next_step_fraction)
        session.progress.step += 1


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in METHODS),
        {"threat.norm": "l2", "threat.eps": 1, "method": "pgd"},
        {"optimizer.name": "muon-adamw", "optimizer.lr": 1e-3, "optimizer.clip": 1},
        {f"augment.{name}": 0.5 for name in ("affine", "color_jitter", "erase", "cutmix")},
        {"loss.consistency": 4, "loss.clean_weight": 0.5, "loss.consistency_warmup": 0.5},
        {"loss.teacher_weight": 0.5},
        {"model": "deep-16"},
        *({"remedy": [name]} for name in ("awp", "rofg-as")),
    ],
    ids=str,
)
def test_graphed_step_matches_eager_step(sample, deterministic_kernels, monkeypatch, settings):
    # A radius in a tensor is rounded to float32 earlier, so use one that float32 holds exactly.
    settings = {"threat.eps": 1 / 8} | settings | {"steps": 16, "schedule.eps_ramp": 0.25}
    settings = {"model": "narrow", "batch_size": 32, "schedule.muon_decay_steps": 3} | settings
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    states = []
    for capture in (False, "auto"):
        session = create_session(sample, settings | {"runtime.capture": capture})
        run_steps(session, 16)
        states.append(session.step.optimizer.state_dict() | {"loss": session.step.epoch_loss})
    assert bool(replays) == isinstance(session.plan.method, StatelessMethod)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_graphed_step_after_rollback_matches_eager_step(sample, deterministic_kernels):
    states = []
    for capture in (False, True):
        settings = {"model": "narrow", "batch_size": 32, "runtime.capture": capture, "steps": 16}
        session = create_session(sample, settings | {"threat.eps": 1 / 8, "schedule.eps_ramp": 0})
        run_steps(session, 4)
        session.guard.save_snapshot()
        session.step.optimizer.model.head.weight.detach().fill_(torch.nan)
        run_steps(session, 4)
        session.guard.check_model(session.trainer)
        assert [event["kind"] for event in session.step.schedule.guard.events] == ["divergence"]
        run_steps(session, 4)
        states.append(session.step.optimizer.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_resume_on_gpu_matches_uninterrupted_run(deterministic_kernels):
    def interrupt(epoch):
        raise KeyboardInterrupt

    options = {"epochs": 2, "settings": {"closing.limit": 0}, "progress": False}
    uninterrupted = toughen.train("narrow", "sample", **options)
    with pytest.raises(KeyboardInterrupt):
        toughen.train("narrow", "sample", out="interrupted", callback=interrupt, **options)
    resumed = toughen.resume("interrupted", progress=False)
    assert uninterrupted.record["fast_path"]["capture"]
    torch.testing.assert_close(
        resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0
    )


def test_graph_capture_custom_model_requires_opt_in(sample):
    model = Wrapped(TinyNet(), before=lambda x: x / float(x.detach().max()))
    run_steps(create_session(sample, {}, model), 3)
    run_steps(create_session(sample, {"runtime.capture": True}, TinyNet()), 3)
    with pytest.raises(ValueError, match=r"runtime\.capture=false"):
        run_steps(create_session(sample, {"runtime.capture": True}, model), 3)
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("capture", [False, True])
def test_step_on_gpu_does_not_synchronize(sample, capture):
    session = create_session(sample, {"runtime.capture": capture})
    indices = torch.arange(32, device="cuda")
    run_steps(session, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        session.step.run(indices, session.budget.next_step_fraction)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert session.step.epoch_loss > 0


@pytest.mark.parametrize("attacks", ["fast", "autoattack"])
@pytest.mark.parametrize("threat", [Threat("linf", 0.01), Threat("l2", 0.1)], ids=str)
def test_evaluate_on_gpu_matches_closed_form(attacks, threat):
    model, x, y = make_linear_problem((3, 6, 6), classes=10)
    result = toughen.evaluate(model, (x, y), threat, attacks=attacks, device="cuda")
    assert torch.equal(result.robust, compute_exact_margins(model, x, y, threat) > 0)


@pytest.mark.parametrize("reads_a_value", [False, True])
def test_graphed_evaluation_matches_cpu(robust_model, sample, monkeypatch, reads_a_value):
    instances, initialize = [], GraphedPasses.__init__
    monkeypatch.setattr(
        GraphedPasses, "__init__", lambda *args: instances.append(args[0]) or initialize(*args)
    )
    model = robust_model
    if reads_a_value:
        model = Wrapped(robust_model, before=lambda x: x + 0 * float(x.detach().sum()))
    on_cpu, on_gpu = (
        toughen.evaluate(model, sample, Threat(eps=0.1), limit=300, device=device)
        for device in ("cpu", "cuda")
    )
    assert on_gpu.reliable and (on_gpu.robust != on_cpu.robust).sum() <= 1
    assert [graphs.is_enabled for graphs in instances] == [not reads_a_value]
