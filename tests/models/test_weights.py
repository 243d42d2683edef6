import shutil
from argparse import Namespace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from toy_models import TinyNet

from toughen import InputError
from toughen.models import load_weights
from toughen.models.metadata import ModelMetadata, get_training_digests
from toughen.storage.files import read_tensors, write_tensors


def test_load_weights_with_numpy_1_scalar_loads():
    saved, model, path = nn.Linear(3, 2), nn.Linear(3, 2), Path("checkpoint.pt")
    content = {"state_dict": saved.state_dict(), "accuracy": np.float64(0.5)}
    torch.save(content, "numpy_2.pt")
    with ZipFile("numpy_2.pt") as source, ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core.multiarray" in path.read_bytes()
    load_weights(model, path)
    assert torch.equal(model.weight, saved.weight)


def test_load_weights_without_embedded_metadata_reads_run_directory(trained_run):
    path, model = shutil.copytree(trained_run.path, Path("run")) / "best.safetensors", TinyNet()
    write_tensors(path, read_tensors(path)[0], {"card": {"class_names": None}})
    load_weights(model, path)
    assert ModelMetadata.from_model(model).threat.eps == 0.1
    assert len(get_training_digests(model)) > 6000


def test_load_weights_from_copied_and_renamed_file_attaches_metadata(trained_run):
    model = TinyNet()
    load_weights(model, shutil.copy(trained_run.path / "best.safetensors", "weights.bin"))
    assert ModelMetadata.from_model(model).class_names[1] == "Trouser"
    assert ModelMetadata.from_model(model).threat.to_mapping() == trained_run.threat.to_mapping()
    expected = read_tensors(trained_run.path / "trained-on.safetensors")[0]["digests"]
    assert get_training_digests(model).tolist() == expected.tolist()


def test_load_weights_keeps_safe_globals_of_caller():
    model = nn.Linear(3, 2)
    torch.save(model.state_dict(), "weights.pt")
    with torch.serialization.safe_globals([Namespace]):
        load_weights(model, "weights.pt")
        assert Namespace in torch.serialization.get_safe_globals()


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: add_prefix("module.", weights),
        lambda weights: add_prefix("module._orig_mod.", weights),
        lambda weights: {k.replace("head.", "head._orig_mod."): v for k, v in weights.items()},
        lambda weights: {"state_dict": add_prefix("model.", weights), "epoch": 3},
        lambda weights: {"net": weights, "args": Namespace(lr=0.1), "best": np.float64(0.9)},
        lambda weights: {k: v for k, v in weights.items() if "num_batches" not in k},
    ],
)
def test_load_weights_wrapped_checkpoint_loads_every_tensor(wrap):
    source, model = TinyNet(), TinyNet()
    torch.save(wrap(source.state_dict()), "weights.pt")
    load_weights(model, "weights.pt")
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_load_weights_extra_tensor_is_named_in_error():
    torch.save(
        add_prefix("model.", TinyNet().state_dict()) | {"loss.weight": torch.ones(1)}, "w.pt"
    )
    with pytest.raises(InputError, match=r"loss\.weight is not in the model;"):
        load_weights(TinyNet(), "w.pt")


def test_load_weights_missing_tensor_leaves_model_unchanged():
    weights, model = TinyNet(num_classes=3).state_dict(), TinyNet()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    del weights["features.4.running_var"]
    save_file(add_prefix("module.", weights), "weights.safetensors")
    with pytest.raises(InputError, match=r"features\.4\.running_var is missing"):
        load_weights(model, "weights.safetensors")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_load_weights_nested_state_dict_with_wrapper_prefix_loads(prefix):
    source, model = TinyNet(), TinyNet()
    torch.save({"state_dict": {prefix + k: v for k, v in source.state_dict().items()}}, "w.pt")
    load_weights(model, "w.pt")
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_load_weights_partial_or_pickled_checkpoint_raises_input_error():
    save_file(dict(list(TinyNet().state_dict().items())[1:]), "part.safetensors")
    with pytest.raises(InputError, match=r"features\.0\.weight is missing"):
        load_weights(TinyNet(), "part.safetensors")
    torch.save(TinyNet(), "whole.pt")
    with pytest.raises(InputError, match="more than weights"):
        load_weights(TinyNet(), "whole.pt")
