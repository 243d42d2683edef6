"""Input shapes and threats for testing attacks on linear models."""

from toy_models import compute_exact_margins

from toughen import Threat

SHAPES = [(30,), (1, 40), (7, 9), (1, 5, 11), (3, 6, 6), (4, 3, 4, 5)]


def find_median_threat(norm, model, x, y):
    low, high = 0.0, 0.9
    for _ in range(8):
        threat = Threat(norm, (low + high) / 2)
        is_mostly_robust = (compute_exact_margins(model, x, y, threat) > 0).float().mean() > 0.5
        low, high = (threat.eps, high) if is_mostly_robust else (low, threat.eps)
    return threat
