import logging
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import matplotlib as mpl
import numpy as np
import pytest
import torch
from torch import nn

import toughen
from toughen.runtime.isolation import isolate_call


def build_model():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def data():
    return torch.rand(40, 3, 4, 4), torch.arange(40) % 2


def snapshot_state():
    backends = torch.backends
    precisions = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    return {
        "python": random.getstate(),
        "numpy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch": torch.get_rng_state().tolist(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "precisions": [setting.fp32_precision for setting in precisions],
        "legacy_precision": torch.get_float32_matmul_precision(),
        "threads": torch.get_num_threads(),
        "warnings": list(warnings.filters),
        "matplotlib": dict(dict.items(mpl.rcParams)),
        "root_logger": (logging.root.level, list(logging.root.handlers)),
        "path": list(sys.path),
        "module_call": nn.Module.__call__,
    }


def enter_unusual_state(stack):
    for setting in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
    stack.callback(torch.set_float32_matmul_precision, "highest")
    torch.set_float32_matmul_precision("medium")
    stack.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float64)
    stack.callback(setattr, torch.backends.cudnn, "benchmark", False)
    torch.backends.cudnn.benchmark = True
    stack.enter_context(torch.inference_mode())
    stack.enter_context(torch.autocast("cpu"))
    stack.enter_context(torch.device("meta"))


def test_isolate_call_error_restores_state():
    with ExitStack() as stack:
        enter_unusual_state(stack)
        expected = snapshot_state()
        with pytest.raises(KeyError), isolate_call():
            warnings.simplefilter("error")
            raise KeyError(random.random(), np.random.rand(), torch.rand(()))
        assert snapshot_state() == expected


def test_isolate_call_fp32_precision_is_reset_and_still_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with isolate_call():
        assert torch.backends.mkldnn.matmul.fp32_precision != "tf32"
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    monkeypatch.undo()
    assert torch.backends.mkldnn.conv.fp32_precision == "none"


def test_public_api_unusual_caller_state_is_ignored_and_restored(data):
    model = build_model()

    def call_api(name):
        expected = snapshot_state()
        run = toughen.train(model, data, epochs=1, out=name, progress=False)
        assert snapshot_state() == expected
        trained = run.model
        result = toughen.evaluate(trained, data, attacks="pgd-2", progress=False)
        assert snapshot_state() == expected
        toughen.export(run.path, model, formats="safetensors")
        assert snapshot_state() == expected
        toughen.report(run.path, model=model)
        assert snapshot_state() == expected
        return trained.state_dict(), result.robust

    expected_results = call_api("default")
    with ExitStack() as stack:
        enter_unusual_state(stack)
        results = call_api("unusual")
    torch.testing.assert_close(results, expected_results, atol=0, rtol=0)


def test_first_api_access_keeps_python_random_state():
    code = (
        "import random, toughen; s = random.getstate(); toughen.train; exit(s != random.getstate())"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_train_concurrent_calls_give_sequential_results(data):
    model = build_model()

    def train(seed, name):
        run = toughen.train(model, data, epochs=2, seed=seed, out=name, progress=False)
        return run.load_model("last").state_dict()

    expected = list(map(train, (0, 1), "ab"))
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(train, (0, 1), "cd")), expected, atol=0, rtol=0)


def test_evaluate_model_on_other_thread_is_unaffected(data):
    other_model, outputs = build_model(), []
    expected = other_model(data[0])

    class ThreadStarter(nn.Sequential):
        def forward(self, x):
            outputs.append(None)
            thread = threading.Thread(target=run_other_model)
            thread.start()
            thread.join()
            return super().forward(x)

    def run_other_model():
        outputs[-1] = other_model(data[0])

    toughen.evaluate(ThreadStarter(*build_model()).eval(), data, attacks="fgsm", progress=False)
    assert outputs
    assert all(isinstance(output, torch.Tensor) and output.equal(expected) for output in outputs)
