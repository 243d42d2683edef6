import pytest
import torch

from toughen import InputError
from toughen.runtime.hardware import can_compile, choose_device, has_fast_bfloat16, is_out_of_memory

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.", True),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_is_out_of_memory_allocator_message_is_recognized(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize("installed", ["g++", "clang++", "cl"])
@pytest.mark.parametrize(
    ("platform", "compiler"), [("linux", "g++"), ("darwin", "clang++"), ("win32", "cl")]
)
def test_can_compile_any_platform_needs_its_compiler(monkeypatch, platform, compiler, installed):
    with monkeypatch.context() as patch:
        patch.delenv("CXX", raising=False)
        patch.setattr("shutil.which", {installed: installed}.get)
        patch.setattr("sys.platform", platform)
        result = can_compile(CPU)
    assert result == (installed == compiler)


def test_has_fast_bfloat16_private_probe_missing_returns_false(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert has_fast_bfloat16(CPU) is False


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x"])
def test_choose_device_invalid_name_raises_input_error(name):
    with pytest.raises(InputError, match=name):
        choose_device(name)
