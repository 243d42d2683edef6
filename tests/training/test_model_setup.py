import pytest
import torch
from torch import nn

import toughen
from toughen import InputError, Threat
from toughen.data import load_data
from toughen.training.model_setup import TrainingSamples, fit_to_classes

GLOBAL_MODEL = nn.Sequential(nn.Linear(4, 2))


def train(model, **options):
    data = torch.rand(40, 4, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 2
    return toughen.train(model, data, Threat(eps=0.01), epochs=2, progress=False, **options)


def build_samples(x, y):
    data = load_data((x, y))
    return TrainingSamples(data, torch.arange(len(data.train)), (0, 1), torch.device("cpu"))


class TwoStages(nn.Module):
    def __init__(self, access):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.access = nn.Linear(4, 3), nn.Linear(3, 2), access
        self.compute_features = lambda x: self.body(x)
        self.features = {}
        self.body.register_forward_hook(lambda _, __, output: self.features.update(body=output))

    def forward(self, x):
        features = self.compute_features(x) if self.access == "lambda" else self.body(x)
        return self.head(self.features["body"] if self.access == "hook" else features)


@pytest.mark.parametrize("access", ["lambda", "hook"])
def test_train_closure_over_module_matches_direct_call(access):
    model = TwoStages(access)
    trained, expected = train(model).model, train(TwoStages("direct")).model
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    assert not trained.body.weight.equal(model.body.weight)
    assert model.body.weight.grad is None and not model.features


def test_train_forward_using_global_original_raises_input_error(monkeypatch):
    monkeypatch.setattr(GLOBAL_MODEL, "forward", lambda x: GLOBAL_MODEL[0](x))
    with pytest.raises(InputError, match=r"'0\.weight' of the original"):
        train(GLOBAL_MODEL)


def test_train_unregistered_layer_raises_input_error():
    class ListOfLayers(nn.Linear):
        def forward(self, x):
            return super().forward(self.layers[0](x))

    model = ListOfLayers(4, 2)
    model.layers = [nn.Linear(4, 4)]
    with pytest.raises(InputError, match="neither trained nor saved"):
        train(model)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_train_complex_weights_are_kept_and_trained(optimizer):
    class Filter(nn.Linear):
        def forward(self, x):
            return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.gain))

    model = Filter(4, 2)
    model.gain = nn.Parameter(torch.randn(3, dtype=torch.complex64))
    gain = train(model, settings={"optimizer.name": optimizer}).model.gain
    assert gain.dtype == torch.complex64
    assert gain.imag[1] not in (0, model.gain.imag[1])


def test_training_samples_periodic_labels_cover_every_class():
    samples = build_samples(torch.rand(400, 4), torch.arange(400) % 4)
    assert samples.select_stratified(100)[1].bincount().tolist() == [25] * 4


def test_fit_to_classes_random_scale_initialization_is_not_trained():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).eval()
    nn.init.normal_(model[1].weight, 1, 0.02)
    samples = build_samples(torch.rand(100, 4), torch.arange(100) % 2)
    assert not fit_to_classes(model, samples, has_weights=False).is_trained
