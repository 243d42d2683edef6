import torch

from toughen.attacks.losses import compute_log_odds


def test_log_odds_with_large_logits_matches_cross_entropy_without_saturating():
    logits, y = torch.randn(6, 5, dtype=torch.float64, requires_grad=True), torch.arange(6) % 5
    cross_entropy = torch.nn.functional.cross_entropy(logits, y, reduction="none")
    torch.testing.assert_close(
        torch.nn.functional.softplus(compute_log_odds(logits, y, y)), cross_entropy
    )
    [gradient] = torch.autograd.grad(compute_log_odds(logits * 1e6, y, y).sum(), logits)
    assert (gradient.abs().sum(1) > 1).all()
