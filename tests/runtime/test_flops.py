import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from toughen import models
from toughen.runtime.flops import measure_model_cost

LENGTH, WIDTH, HIDDEN = 10, 16, 24


@pytest.mark.parametrize(
    "name", ["compact-48", "deep-16", "small", "resnet18", "vgg16", "wrn-28-10"]
)
def test_measure_model_cost_convolutional_network_sums_its_layers(name):
    expected = 0

    def add_layer_flops(layer, _, output):
        nonlocal expected
        expected += 2 * output.numel() * layer.weight[0].numel()

    with torch.device("meta"):
        model = models.build(name, (3, 32, 32), 10).eval()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(add_layer_flops)
        assert measure_model_cost(model, torch.empty(1, 3, 32, 32)).flops == expected


@pytest.mark.parametrize(("layer_type", "gate_count"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_measure_model_cost_recurrent_layer_matches_closed_form(layer_type, gate_count):
    layer = layer_type(WIDTH, HIDDEN, batch_first=True, bidirectional=True).eval()
    expected = 2 * 2 * LENGTH * gate_count * HIDDEN * (WIDTH + HIDDEN)
    assert measure_model_cost(layer, torch.rand(3, LENGTH, WIDTH)).flops == expected


def test_measure_model_cost_transformer_layer_matches_closed_form():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, batch_first=True).eval()
    projections, attention = 4 * LENGTH * WIDTH**2, 2 * LENGTH**2 * WIDTH
    expected = 2 * (projections + attention + 2 * LENGTH * WIDTH * HIDDEN)
    assert measure_model_cost(layer, torch.rand(3, LENGTH, WIDTH)).flops == expected


def test_measure_model_cost_other_thread_is_not_counted():
    class ThreadStarter(nn.Sequential):
        def forward(self, x):
            thread = threading.Thread(target=self[0], args=(x,))
            thread.start()
            thread.join()
            assert not nn.modules.module._global_forward_hooks
            return self[0](x)

    cost = measure_model_cost(ThreadStarter(nn.Linear(4, 3)), torch.rand(2, 4))
    assert (cost.flops, cost.activations) == (24, 7)


def test_measure_model_cost_compiled_model_in_inference_mode_is_counted():
    model = torch.compile(nn.Linear(4, 3), backend="eager")
    with torch.inference_mode():
        assert measure_model_cost(model, torch.rand(2, 4)).flops == 24


def test_evaluate_does_not_import_dynamo():
    code = """
import sys, torch, toughen
model, x = torch.nn.Linear(4, 3), torch.rand(20, 4)
toughen.evaluate(model, (x, model(x).argmax(1)), toughen.Threat(eps=0.01))
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
