from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from toy_models import TinyNet

from toughen import Threat
from toughen.methods import METHODS
from toughen.models.compact import CompactNet
from toughen.models.resnet import build_small_resnet
from toughen.runtime.hardware import has_fast_bfloat16
from toughen.runtime.inference import optimize_for_inference
from toughen.runtime.network import ExecutionOptions, OptimizedModel
from toughen.runtime.optimization import optimize_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def enable_batch_last_on_any_cpu(monkeypatch):
    monkeypatch.setattr(
        "toughen.runtime.cpu.batch_last_conv.has_fast_bfloat16", lambda device: True
    )


def build_optimized_model(model, options):
    return OptimizedModel(optimize_model(model, options), options)


def compute_output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    (output * weights).sum().backward()
    return output.detach(), x.grad


def build_hooked_compact_model(in_channels, num_classes):
    model = CompactNet(in_channels, num_classes, 8)
    model.body[5].register_forward_hook(
        lambda _, __, output: output * output.mean((2, 3), True).cos()
    )
    return model


@pytest.mark.parametrize(
    "build", [build_small_resnet, partial(CompactNet, width=8), build_hooked_compact_model]
)
@pytest.mark.parametrize("shape", [(1, 3, 32, 36), (6, 3, 16, 20), (3, 3, 61, 47), (4, 3, 5, 9)])
def test_optimize_model_any_input_size_keeps_outputs_and_gradients(build, shape):
    original, x = build(3, 10).double(), torch.rand(shape).double()
    optimized = build_optimized_model(
        deepcopy(original), ExecutionOptions(channels_last=True)
    ).model
    tolerances = {"atol": 1e-7, "rtol": 1e-7}
    torch.testing.assert_close(
        compute_output_and_gradient(optimized, x),
        compute_output_and_gradient(original, x),
        **tolerances,
    )
    gradients = [[weight.grad for weight in model.parameters()] for model in (optimized, original)]
    torch.testing.assert_close(*gradients, **tolerances)
    torch.testing.assert_close(optimized.state_dict(), original.state_dict(), **tolerances)


@pytest.mark.parametrize("input_size", [9, 32, 64])
def test_optimize_for_inference_compact_model_folds_batch_norm_and_keeps_outputs(input_size):
    model, x = CompactNet(3, 10, 8).eval(), torch.rand(3, 3, input_size, input_size)
    frozen = optimize_for_inference(model, x, "float32")
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in frozen.modules())
    torch.testing.assert_close(
        compute_output_and_gradient(frozen, x), compute_output_and_gradient(model, x)
    )


def test_optimize_for_inference_trained_model_folds_batch_norm_and_keeps_outputs(
    robust_model, evaluation_batch
):
    x = evaluation_batch[0]
    frozen = optimize_for_inference(robust_model, x, "float32")
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in frozen.modules())
    expected = compute_output_and_gradient(robust_model, x)
    torch.testing.assert_close(
        compute_output_and_gradient(frozen, x), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not has_fast_bfloat16(CPU), reason="no native bfloat16")
def test_optimize_model_bfloat16_keeps_float32_logits():
    options = ExecutionOptions(precision="bfloat16", channels_last=True)
    logits = build_optimized_model(TinyNet(), options)(torch.rand(4, 1, 28, 28))
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("build", [build_small_resnet, partial(CompactNet, width=8)])
def test_optimize_model_compiled_has_full_graphs_and_no_weight_gradients_in_attack(build):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    gradient_counts = []

    def record_gradient_count(graph, _):
        [output] = graph.graph.find_nodes(op="output")
        gradient_counts.append(sum(value is not None for value in output.args[0]))
        return make_boxed_func(graph.forward)

    network = build_optimized_model(build(3, 10), ExecutionOptions(channels_last=True))
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=record_gradient_count
    )
    network.compile(fullgraph=True, backend=backend)
    METHODS["atss"](Threat()).loss(network, torch.rand(4, 3, 16, 16), torch.arange(4)).backward()
    assert gradient_counts == [1, len(list(network.parameters()))]


@pytest.mark.parametrize("groups", [1, 4, 64])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("input_size", "kernel_size"), [(1, 3), (1, 5), (2, 3), (3, 3), (3, 5), (4, 5)]
)
def test_optimize_model_input_smaller_than_kernel_has_correct_bfloat16_weight_gradient(
    input_size, kernel_size, stride, groups
):
    float32_conv = nn.Conv2d(64, 64, kernel_size, stride, kernel_size // 2, groups=groups)
    options = ExecutionOptions(precision="bfloat16", channels_last=True)
    optimized = build_optimized_model(deepcopy(float32_conv), options)
    x = torch.randn(32, 64, input_size, input_size)
    for network in (float32_conv, optimized):
        torch.full((2**20,), torch.nan)  # exposes a kernel that reads uninitialized memory
        network(x).square().sum().backward()
    assert (
        torch.dist(optimized.model.weight.grad, float32_conv.weight.grad)
        < 0.03 * float32_conv.weight.grad.norm()
    )
