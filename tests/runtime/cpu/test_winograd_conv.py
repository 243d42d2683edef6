from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from toughen.runtime.cpu.winograd_conv import WinogradConv2d
from toughen.runtime.network import ExecutionOptions
from toughen.runtime.optimization import optimize_model


def optimize_without_bfloat16(conv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toughen.runtime.optimization.is_batch_last_faster", lambda: False)
        return optimize_model(deepcopy(conv), ExecutionOptions(channels_last=True))


def compute_output_and_derivatives(conv, x):
    x = x.clone().requires_grad_()
    output = conv(x)
    gradients = torch.autograd.grad(output.sin().sum(), [x, *conv.parameters()], create_graph=True)
    return [output, *gradients, *torch.autograd.grad(gradients[0].square().sum(), conv.weight)]


@given(st.sampled_from([1, 2]), st.tuples(st.integers(1, 9), st.integers(1, 9)), st.booleans())
def test_winograd_conv_any_input_size_matches_float64_conv2d(stride, input_size, has_bias):
    conv, x = nn.Conv2d(66, 72, 3, stride, 1, bias=has_bias), torch.randn(32, 66, *input_size)
    optimized = optimize_without_bfloat16(conv)
    assert type(optimized) is WinogradConv2d
    results = compute_output_and_derivatives(optimized, x)
    expected_results = compute_output_and_derivatives(conv.double(), x.double())
    for result, expected in zip(results, expected_results, strict=True):
        assert result.shape == expected.shape
        assert (result - expected).abs().max() < 2e-5 * expected.abs().max()


@pytest.mark.parametrize(("stride", "max_flop_fraction"), [(1, 0.3), (2, 0.85)])
def test_winograd_conv_small_feature_map_needs_fewer_operations(stride, max_flop_fraction):
    conv, flop_counts = nn.Conv2d(256, 256, 3, stride, 1), []
    for layer in (optimize_without_bfloat16(conv), conv):
        with FlopCounterMode(display=False) as counter:
            layer(torch.rand(128, 256, 4, 4))
        flop_counts.append(counter.get_total_flops())
    assert flop_counts[0] < max_flop_fraction * flop_counts[1]


def test_winograd_conv_keeps_samples_independent():
    conv, x = optimize_without_bfloat16(nn.Conv2d(64, 64, 3, 1, 1)), torch.rand(32, 64, 8, 7)
    expected = conv(x)[1:]
    x[0] = torch.nan
    assert torch.equal(conv(x)[1:], expected)


def test_winograd_conv_first_called_in_inference_mode_is_differentiable_later():
    conv, x = nn.Conv2d(64, 64, 3, 1, 1), torch.rand(32, 64, 7, 2)
    optimized = optimize_without_bfloat16(conv)
    with torch.inference_mode():
        optimized(x)
    for layer in (optimized, conv):
        layer(x).mean().backward()
    torch.testing.assert_close(optimized.weight.grad, conv.weight.grad)


def test_winograd_conv_under_autocast_equals_conv2d():
    conv, x = nn.Conv2d(64, 64, 3, 1, 1), torch.rand(32, 64, 4, 4)
    optimized = optimize_without_bfloat16(conv)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(optimized(x), conv.to(memory_format=torch.channels_last)(x))


@pytest.mark.parametrize(
    "changes",
    [{"groups": 2}, {"dilation": 2}, {"padding": 0}, {"stride": (1, 2)}, {"kernel_size": 1},
     {"padding_mode": "reflect"}, {"dtype": torch.float64}],
)  # fmt: skip
def test_optimize_model_other_geometry_is_not_winograd(changes):
    conv = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | changes)
    assert type(optimize_without_bfloat16(conv)) is not WinogradConv2d
