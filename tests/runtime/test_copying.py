import torch
from torch import nn

from toughen.runtime.copying import cast_to_float32, copy_model


def test_copy_model_patched_forward_uses_copied_weights():
    model, x = nn.Linear(2, 2), torch.ones(2)
    original_forward = model.forward
    model.forward = lambda x: 2 * original_forward(x)
    copy_model(model)(x).sum().backward()
    assert model.weight.grad is None


def test_copy_model_stored_activation_is_detached():
    model = nn.Linear(2, 2)
    model.activations = {"output": model(torch.ones(2))}
    copied = copy_model(model).activations["output"]
    assert copied.is_leaf and copied.equal(model.activations["output"])


def test_copy_model_hook_on_external_list_still_appends_to_it():
    model, outputs = nn.Linear(2, 2), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    copy_model(model)(torch.ones(2))
    assert len(outputs) == 1


def test_cast_to_float32_complex_buffer_keeps_imaginary_part():
    model = nn.Linear(2, 2).double()
    model.register_buffer("phase", torch.tensor(1 + 2j, dtype=torch.complex128))
    cast_to_float32(model, "cpu")
    assert model.weight.dtype == torch.float32
    assert model.phase.dtype == torch.complex64 and model.phase.item() == 1 + 2j
