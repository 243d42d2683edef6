import pytest
import torch
from torch import nn

from toughen.runtime.batch_norm_folding import fold_batch_norm


class ConvNorm(nn.Module):
    def __init__(self, compute, affine=True):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3, affine=affine)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.2, 3)
        self.compute = compute

    def forward(self, x):
        return self.compute(self.conv, self.norm, x)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    ("compute", "is_folded"),
    [
        (lambda conv, norm, x: norm(conv(x)) + x, True),
        (lambda conv, norm, x: norm(y := conv(x)) + y, False),
        (lambda conv, norm, x: torch.cat([norm(y := conv(x)), y]), False),
        (lambda conv, norm, x: norm(conv(x).relu_()), False),
        (lambda conv, norm, x: conv(norm(conv(x))), False),
        (lambda conv, norm, x: norm(norm(conv(x))), False),
        (lambda conv, norm, x: norm(conv(x)) if x.sum() > 0 else conv(x), False),
    ],
)
def test_fold_batch_norm_any_dataflow_keeps_outputs(compute, is_folded, affine):
    model, x = ConvNorm(compute, affine).eval(), torch.rand(2, 3, 4, 4)
    expected = model(x), model(-x)
    fold_batch_norm(model, x)
    assert isinstance(model.norm, nn.Identity) == is_folded
    torch.testing.assert_close((model(x), model(-x)), expected)
