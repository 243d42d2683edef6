from copy import deepcopy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from toughen.runtime.cpu.phase_conv import PhaseGradientConv2d
from toughen.runtime.network import ExecutionOptions, OptimizedModel
from toughen.runtime.optimization import optimize_model


def compute_input_gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sin().sum(), x)[0]


@given(
    st.sampled_from([1, 3, 8]),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.tuples(st.integers(4, 11), st.integers(4, 11)),
)
def test_phase_conv_any_geometry_matches_conv2d(channels, kernel_size, padding, input_size):
    conv = nn.Conv2d(channels, 6, kernel_size, 2, padding).requires_grad_(False)
    optimized = optimize_model(deepcopy(conv), ExecutionOptions(channels_last=True))
    x = torch.randn(3, channels, *input_size)
    assert type(optimized) is PhaseGradientConv2d
    gradients = [compute_input_gradient(model, x) for model in (optimized, conv)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_phase_conv_bfloat16_approximates_conv2d():
    conv = nn.Conv2d(3, 6, 3, 2, 1).requires_grad_(False)
    options = ExecutionOptions(precision="bfloat16", channels_last=True)
    network = OptimizedModel(optimize_model(deepcopy(conv), options), options)
    x = torch.rand(2, 3, 8, 8)
    gradients = [compute_input_gradient(model, x) for model in (network, conv)]
    torch.testing.assert_close(*gradients, atol=0.03, rtol=0)


def test_optimize_model_trainable_conv_keeps_weight_gradient():
    conv = optimize_model(nn.Conv2d(3, 6, 3, 2), ExecutionOptions(channels_last=True))
    conv(torch.rand(2, 3, 8, 8)).sum().backward()
    assert conv.weight.grad.any()
