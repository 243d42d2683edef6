import pytest
import timm
import torch
from torch import nn

from toughen import models
from toughen.models.head import fit_head, replace_head
from toughen.models.pretrained import Pretrained, build_pretrained
from toughen.settings.recipe import DataSettings


def build_distilled_model():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    network = timm.models.VisionTransformerDistilled(num_classes=7, **sizes)
    return Pretrained(network, [0.5], [0.5], DataSettings(size=(8, 8))).eval()


@pytest.mark.parametrize("name", ["levit_128s", "repvit_m0_9"])
def test_replace_head_two_headed_timm_model_resizes_both_and_keeps_other_tensors(name):
    model = build_pretrained(f"timm/{name}", 5, download=False).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.running_mean.fill_(0.5)
    old_state = {key: value.clone() for key, value in model.state_dict().items()}
    replace_head(model, 1000, 5)
    state = model.state_dict()
    changed = [state[key] for key, value in old_state.items() if not torch.equal(state[key], value)]
    assert [len(value) for value in changed] == [5] * 4
    assert model.network.num_classes == 5 and model(torch.rand(1, 3, 8, 8)).shape == (1, 5)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_fit_head_distilled_model_fits_both_heads_and_reloads(is_wrapped):
    model, reloaded = (build_distilled_model() for _ in range(2))
    if not is_wrapped:
        model, reloaded = model.network, reloaded.network
    y = torch.arange(30) % 3
    x = torch.eye(3)[y, :, None, None].expand(-1, -1, 8, 8)
    fit_head(model, replace_head(model, 7, 3), [(x, y)])
    network = model.network if is_wrapped else model
    assert network.head.weight.any() and network.head_dist.weight.any()
    assert torch.equal(model(x).argmax(1), y)
    torch.save(model.state_dict(), "weights.pt")
    models.load_weights(reloaded, "weights.pt")
    assert torch.equal(reloaded(x), model(x))
