"""Adversarial training in a plain PyTorch loop. It needs only the three numbered lines."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import toughen
from toughen.data import load_data

torch.manual_seed(0)
data = load_data("sample")
dataset = TensorDataset(data.train.inputs / 255, data.train.labels)
loader = DataLoader(dataset, batch_size=64, shuffle=True)
model = nn.Sequential(nn.Conv2d(1, 16, 4, stride=4), nn.SiLU(), nn.Flatten(), nn.Linear(784, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

threat = toughen.Threat("linf", eps=0.1)  # 1
method = toughen.methods.ATSS(threat)  # 2
for _ in range(3):
    for x, y in loader:
        loss = method.loss(model, x, y)  # 3, in place of cross-entropy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

# This loop does not detect catastrophic overfitting, so evaluate the model with a strong attack.
result = toughen.evaluate(model.eval(), data, threat, limit=200)
print(f"clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}")
