import pytest
import torch
from toy_models import TinyNet, make_linear_problem

from toughen import Threat
from toughen.methods import ATSS, FGSM, FGSMRS, METHODS, NFGSM, PGD, StatelessMethod

THREAT = Threat("linf", 8 / 255)


def compute_changed_levels(method):
    model, x, y = make_linear_problem((3, 32, 32), classes=10, samples=128)
    x = 0.25 + x / 2  # away from the bounds
    return (method.perturb(model, x, y) - x).abs() * 255


@pytest.mark.parametrize(
    ("method", "average"),
    [(FGSM(THREAT), 8), (FGSMRS(THREAT, step=1), 6), (FGSMRS(THREAT), 6.875)],
)
def test_fgsm_perturbation_sizes_match_paper_tables_2_and_3(method, average):
    change = compute_changed_levels(method)
    assert change.mean() == pytest.approx(average, abs=0.02)
    assert change.max() == pytest.approx(8, abs=1e-3)


def test_n_fgsm_perturbation_size_matches_paper_table_3():
    change = compute_changed_levels(NFGSM(THREAT))
    assert (change.mean(), change.max()) == pytest.approx((10, 24), abs=0.05)


def test_unprojected_atss_perturbation_exceeds_eps():
    change = compute_changed_levels(ATSS(THREAT))
    assert change.mean() == pytest.approx(10, abs=0.05)
    # A sample's largest change is 8 plus its step, and the steps average 10 with a spread of 0.8.
    largest = change.flatten(1).amax(1)
    assert largest.mean() == pytest.approx(18, abs=0.02)
    assert largest.std() == pytest.approx(0.8, abs=0.03)


def test_pgd_linear_model_reaches_worst_corner():
    model, x, y = make_linear_problem((20,), classes=2)
    toward_other = (model[1].weight[1 - y] - model[1].weight[y]).sign()
    expected = (x + THREAT.eps * toward_other).clamp(0, 1)
    torch.testing.assert_close(PGD(THREAT).perturb(model, x, y), expected)


@pytest.mark.parametrize("name", [n for n in METHODS if issubclass(METHODS[n], StatelessMethod)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("shape", [(12,), (2, 9), (3, 4, 5), (2, 3, 4, 4)])
def test_perturb_any_rank_increases_loss(name, norm, shape):
    model, x, y = make_linear_problem(shape, classes=3)
    method = METHODS[name](Threat(norm, 0.1))
    perturbed = method.perturb(model, x, y)
    assert perturbed.shape == x.shape and not perturbed.requires_grad
    assert perturbed.min() >= 0 and perturbed.max() <= 1
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    loss, clean = method.loss(model, x, y), torch.nn.functional.cross_entropy(model(x), y)
    assert loss.requires_grad
    assert loss.isclose(clean) if name == "natural" else loss > clean


@pytest.mark.parametrize(("mode", "batches_seen"), [("train", 1), ("eval", 0)])
def test_attack_mode_eval_leaves_batch_norm_statistics(mode, batches_seen):
    model = TinyNet().train()
    ATSS(THREAT, attack_mode=mode).perturb(model, torch.rand(4, 1, 28, 28), torch.arange(4))
    assert model.features[1].num_batches_tracked == batches_seen
    assert model.features[1].training
