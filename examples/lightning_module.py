"""Adversarial training in Lightning. It needs only the three numbered lines."""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import toughen
from toughen.data import load_data

threat = toughen.Threat("linf", eps=0.1)  # 1


class RobustClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(
            nn.Conv2d(1, 16, 4, stride=4), nn.SiLU(), nn.Flatten(), nn.Linear(784, 10)
        )
        self.method = toughen.methods.ATSS(threat)  # 2

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        return self.method.loss(self.model, x, y)  # 3

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


lightning.seed_everything(0)
data, module = load_data("sample"), RobustClassifier()
dataset = TensorDataset(data.train.inputs / 255, data.train.labels)
loader = DataLoader(dataset, batch_size=64, shuffle=True)
lightning.Trainer(max_epochs=3, devices=1, barebones=True).fit(module, loader)

# This loop does not detect catastrophic overfitting, so evaluate the model with a strong attack.
result = toughen.evaluate(module.model.eval(), data, threat, limit=200)
print(f"clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}")
