"""`fast` on ordinary models: its accuracy, its passes, and how often it reports masking.

    python benchmarks/false_alarms.py [--models cnn ...] [--seeds 20]

Run it on two commits to compare their cost. The models are cached in results/false_alarms.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from common import RESULTS_DIRECTORY, TargetChecker
from torch import Tensor, nn
from torch.nn import functional as F

from toughen import Threat, evaluate
from toughen.data import load_data

CACHE_DIRECTORY = RESULTS_DIRECTORY / "false_alarms"
FEATURE_SCALES = torch.tensor([1000.0, 30, 1, 1, 1, 1, 1, 0.5])
Problem = tuple[nn.Module, Tensor, Tensor, Threat]


class RowTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Linear(112, 32), nn.Parameter(torch.zeros(7, 32))
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embedding(x.reshape(-1, 7, 112)) + self.positions
        return self.head(self.encoder(tokens).mean(1))


class RowGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(112, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.reshape(-1, 7, 112))[0][:, -1])


class Normalized(nn.Module):
    def __init__(self, model: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model, self.mean, self.std = model, nn.Buffer(mean), nn.Buffer(std)

    def forward(self, x: Tensor) -> Tensor:
        return self.model((x - self.mean) / self.std)


def load_or_train(name: str, model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    path = CACHE_DIRECTORY / f"{name}.pt"
    if not path.exists():
        optimizer = torch.optim.Adam(model.parameters(), 4e-3)
        for indices in torch.randint(len(y), (300, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def create_image_problem(name: str, model: nn.Module) -> Problem:
    data = load_data("sample")
    model = load_or_train(name, model, data.train.inputs / 255, data.train.labels)
    return model, data.test.inputs / 255, data.test.labels, Threat("linf", 0.03)


def create_cnn_problem() -> Problem:
    body = (nn.Conv2d(1, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())
    head = (nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 10))
    return create_image_problem("cnn", nn.Sequential(*body, *head))


def create_mlp_problem() -> Problem:
    features = torch.randn(2000, 8)
    y = (features[:, 1] * features[:, 2] + features[:, 3] + features[:, 0] > 0).long()
    x = (features + 5) * FEATURE_SCALES
    layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    model = Normalized(layers, 5 * FEATURE_SCALES, FEATURE_SCALES)
    threat = Threat("linf", 0.1, bounds=(-torch.inf, torch.inf))
    return load_or_train("mlp", model, x[1000:], y[1000:]), x[:1000], y[:1000], threat


def create_resnet_problem(directory: Path) -> Problem:
    """Label the images in `directory` with the predictions of an ImageNet ResNet-18."""
    import timm

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = Normalized(timm.create_model("resnet18.a1_in1k", pretrained=True), mean, std).eval()
    x = load_data(directory).test.inputs[:500] / 255
    with torch.no_grad():
        return model, x, model(x).argmax(1), Threat("l2", 0.05)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    problems: dict[str, Callable[[], Problem]] = {
        "cnn": create_cnn_problem,
        "transformer": lambda: create_image_problem("transformer", RowTransformer()),
        "gru": lambda: create_image_problem("gru", RowGRU()),
        "mlp": create_mlp_problem,
        "resnet": lambda: create_resnet_problem(args.images),
    }
    parser.add_argument("--models", nargs="+", default=list(problems))
    parser.add_argument("--images", type=Path, help="a dataset of RGB images, for resnet")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    args, targets = parser.parse_args(), TargetChecker()
    for name in args.models:
        torch.manual_seed(0)
        model, x, y, threat = problems[name]()
        options = {"limit": args.samples, "device": args.device, "progress": False}
        results = [evaluate(model, (x, y), threat, seed=s, **options) for s in range(args.seeds)]
        accuracy = statistics.mean(result.robust_accuracy for result in results)
        passes = [(r.forward_passes + r.backward_passes) // r.samples for r in results]
        print(f"{name}: robust {accuracy:.2%}, {statistics.mean(passes):.1f} passes {passes}")
        for warning in {warning for result in results for warning in result.warnings}:
            print(f"  {warning}")
        targets.check_at_most(f"{name}: false alarms", sum(not r.reliable for r in results), 0)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
