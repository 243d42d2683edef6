import subprocess
import sys

# PyTorch has no public way to reset these flags, so they are changed in a subprocess.
SCRIPT = """
import torch
from toughen import Threat, evaluate
from toughen.evaluation.precision import use_ieee_float32

backends = torch.backends
operators = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
operators += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]

def read_flags():
    return [operator.fp32_precision for operator in operators]

def read_state():
    state, root = [read_flags()], backends.fp32_precision
    for value in ("ieee", "tf32"):  # shows which flags inherit
        backends.fp32_precision = value
        state.append(read_flags())
    backends.fp32_precision = root
    return state

seen, model, x = set(), torch.nn.Linear(8, 4).eval(), torch.rand(20, 8)
y = model(x).argmax(1)
model.register_forward_hook(lambda *_: seen.update(read_flags()))
for statement in (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'none'; torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(statement)
    expected = read_state()
    with use_ieee_float32():
        assert set(read_flags()) == {"ieee"}, statement
        assert torch.get_float32_matmul_precision() == "highest", statement
    assert read_state() == expected, statement
    evaluate(model, (x, y), Threat(eps=0.01), attacks="fgsm", progress=False)
    assert read_state() == expected, statement
print(seen, torch.get_float32_matmul_precision())
"""


def test_evaluate_under_any_precision_flags_uses_ieee_and_restores_them():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.stdout == "{'ieee'} medium\n", process.stderr
