"""Each method against a float64 reference implementation. ATSS is in test_atss.py."""

import pytest
import torch
from reference_implementations import (
    EPS,
    NUM_CLASSES,
    SAMPLE_COUNT,
    THREAT,
    assert_same_training,
    clip_to_ball,
    clip_to_bounds,
    compute_ce_gradient,
    compute_input_gradient,
    compute_kl,
    compute_pgd_delta,
    make_batch,
    make_problem,
    sample_uniform,
)
from torch.nn import functional as F

from toughen import Threat
from toughen.methods import ATAS, FGSMMEP, LIET, METHODS, Free, GradAlign
from toughen.methods.batch import Batch
from toughen.transforms.crop import Crop


def compute_natural_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def compute_fgsm_loss(model, x, y):
    return compute_natural_loss(
        model, x + clip_to_bounds(x, EPS * compute_ce_gradient(model, x, y).sign()), y
    )


def compute_fgsm_rs_loss(model, x, y):
    return compute_natural_loss(
        model, x + compute_pgd_delta(model, x, y, steps=1, step=1.25 * EPS), y
    )


def compute_n_fgsm_loss(model, x, y):
    noise = clip_to_bounds(x, sample_uniform(x, 2 * EPS))
    return compute_natural_loss(
        model,
        x + clip_to_bounds(x, noise + EPS * compute_ce_gradient(model, x + noise, y).sign()),
        y,
    )


def compute_pgd_loss(model, x, y):
    return compute_natural_loss(model, x + compute_pgd_delta(model, x, y), y)


def compute_gradalign_loss(model, x, y):
    first = compute_ce_gradient(model, x, y)
    noisy = (x + sample_uniform(x, EPS)).requires_grad_()
    [second] = torch.autograd.grad(compute_natural_loss(model, noisy, y), noisy, create_graph=True)
    cosines = [(a * b).sum() / (a.norm() * b.norm()) for a, b in zip(first, second, strict=True)]
    return compute_natural_loss(model, x + clip_to_bounds(x, EPS * first.sign()), y) + 0.2 * (
        1 - sum(cosines) / len(x)
    )


def compute_trades_loss(model, x, y):
    model.eval()
    clean, delta = model(x).softmax(1).detach(), 0.001 * torch.randn_like(x)
    for _ in range(10):
        gradient = compute_input_gradient(
            lambda u: compute_kl(clean, model(u).softmax(1)).sum(), x + delta
        )
        delta = clip_to_bounds(x, clip_to_ball(delta + EPS / 4 * gradient.sign()))
    logits = model.train()(x)
    return (
        F.cross_entropy(logits, y)
        + 6 * compute_kl(logits.softmax(1), model(x + delta).softmax(1)).mean()
    )


def compute_mart_loss(model, x, y):
    delta = compute_pgd_delta(model.eval(), x, y, delta=0.001 * torch.randn_like(x))
    p, q = model.train()(x).softmax(1), model(x + delta).softmax(1)
    total = 0
    for i, label in enumerate(y):
        max_other_probability = max(q[i, j] for j in range(NUM_CLASSES) if j != label)
        total += (
            -q[i, label].log()
            - (1.0001 - max_other_probability).log()
            + 5 * (1 - p[i, label]) * compute_kl(p, q)[i]
        )
    return total / len(y)


REFERENCE_LOSSES = {
    "natural": compute_natural_loss,
    "fgsm": compute_fgsm_loss,
    "fgsm-rs": compute_fgsm_rs_loss,
    "n-fgsm": compute_n_fgsm_loss,
    "pgd": compute_pgd_loss,
    "gradalign": compute_gradalign_loss,
    "trades": compute_trades_loss,
    "mart": compute_mart_loss,
}


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_updates_single_batch_match_reference(name):
    model, x, y = make_problem()
    method = METHODS[name](THREAT)
    assert_same_training(
        model,
        lambda m: method.updates(m, make_batch(x, y)),
        lambda m: [REFERENCE_LOSSES[name](m, x, y)],
    )


def test_gradalign_default_weight_matches_authors_values():
    weights = [GradAlign(Threat(eps=levels / 255)).objective.weight for levels in (2, 4, 8, 12, 16)]
    assert weights == pytest.approx([0.036, 0.063, 0.2, 0.632, 2], abs=5e-4)


def test_free_replays_match_reference():
    (model, x, y), method_state = make_problem(), {}
    batches = [x, x.flip(0)]

    def run_actual(model):
        for images in batches:
            yield from Free(THREAT, replays=3).updates(
                model, make_batch(images, y, method_state=method_state)
            )

    def run_reference(model):
        delta = torch.zeros_like(x)
        for images in batches:
            for _ in range(3):
                delta.requires_grad_()
                yield compute_natural_loss(model, images + delta, y)
                delta = clip_to_bounds(
                    images, clip_to_ball(delta + EPS * delta.grad.sign())
                ).detach()

    assert_same_training(model, run_actual, run_reference)


def test_atas_revisited_crops_match_reference():
    (model, x, y), method_state = make_problem(), {}
    visits = [(progress, Crop.sample(x, 1, flip=True)) for progress in (0.1, 0.2, 0.3, 0.4, 0.5)]

    def run_actual(model):
        for progress, crop in visits:
            batch = make_batch(
                crop.extract(crop.pad(x)),
                y,
                progress=progress,
                crop=crop,
                method_state=method_state,
            )
            yield from ATAS(THREAT).updates(model, batch)

    def run_reference(model):
        moving_average, padded_delta = torch.zeros(SAMPLE_COUNT, 1, 1, 1, dtype=x.dtype), None
        for progress, crop in visits:
            images, initial_delta = crop.extract(crop.pad(x)), sample_uniform(crop.pad(x), EPS)
            padded_delta = initial_delta if progress in (0.1, 0.4) else padded_delta
            start = (images + crop.extract(padded_delta)).clamp(0, 1)
            gradient, step = compute_ce_gradient(model.eval(), start, y) * SAMPLE_COUNT / 128, EPS
            if progress > 1 / 6:
                moving_average = 0.5 * moving_average + 0.5 * gradient.square().sum(
                    (1, 2, 3), keepdim=True
                )
                step = (16 / 255 / (1 + moving_average.sqrt() / 0.01)).clamp(4 / 255, 14 / 255)
            delta = clip_to_bounds(images, clip_to_ball(start + step * gradient.sign() - images))
            padded_delta = crop.insert(padded_delta, delta)
            yield compute_natural_loss(model.train(), images + delta, y)

    assert_same_training(model, run_actual, run_reference)


def test_fgsm_mep_several_epochs_match_reference():
    (model, x, y), method_state = make_problem(), {}
    targets = 0.6 * F.one_hot(y).double() + 0.4 / (NUM_CLASSES - 1) * (1 - F.one_hot(y).double())

    def run_actual(model):
        for epoch in range(5):
            batch = make_batch(x, y, epoch=epoch, method_state=method_state)
            yield from FGSMMEP(THREAT, reset_epochs=3).updates(model, batch)

    def run_reference(model):
        for epoch in range(5):
            initial_delta = EPS * torch.randn_like(x).sign()
            if epoch % 3 == 0:
                prior, momentum = initial_delta, 0
            start = (x + prior).requires_grad_()
            before = model(start)
            [g] = torch.autograd.grad(F.cross_entropy(before, targets), start, retain_graph=True)
            after = model(x + clip_to_bounds(x, clip_to_ball(prior + EPS * g.sign())))
            yield F.cross_entropy(after, targets) + 10 * (after - before).square().mean()
            momentum = g / g.abs().sum() + 0.3 * momentum
            prior = clip_to_bounds(x, clip_to_ball(prior + EPS * momentum.sign()))

    assert_same_training(model, run_actual, run_reference)


@pytest.mark.parametrize("eps", [EPS, 2 * EPS])
def test_liet_several_steps_match_reference(eps):
    (model, x, y), method_state = make_problem(), {}

    def run_actual(model):
        for step in range(3):
            batch = make_batch(x, y, step=step, progress=(step + 1) / 4, method_state=method_state)
            yield from LIET(Threat(eps=eps), refresh_steps=2).updates(model, batch)

    def make_targets(labels):
        true = F.one_hot(labels, NUM_CLASSES).double()
        weights = torch.empty_like(true).uniform_(1e-12, 1) * (1 - true)
        return 0.4 * true + 0.6 * weights / weights.sum(1, keepdim=True)

    def run_reference(model):
        for step in range(3):
            noise_probability, negated = (
                x.new_empty(()).uniform_(0.1, 0.5),
                x.new_empty(()).uniform_() < 0.5,
            )
            if step % 2 == 0:
                gray = torch.full_like(x[:NUM_CLASSES], 0.5)
                templates = (
                    eps
                    * compute_ce_gradient(model.eval(), gray, make_targets(y[:NUM_CLASSES])).sign()
                )
            noise = sample_uniform(x, eps if eps == EPS else 2 * eps)
            delta = torch.where(torch.rand_like(x) < noise_probability, noise, templates[y])
            start = (x + (-delta if negated else delta)).clamp(0, 1).requires_grad_()
            before = model.train()(start)
            [g] = torch.autograd.grad(
                F.cross_entropy(before, make_targets(y)), start, retain_graph=True
            )
            delta = start.detach() + eps * g.sign() - x
            after = model(x + clip_to_bounds(x, clip_to_ball(delta) if eps == EPS else delta))
            p, q = before.softmax(1), after.softmax(1)
            jensen_shannon = (compute_kl(p, (p + q) / 2) + compute_kl(q, (p + q) / 2)).mean() / 2
            yield F.cross_entropy(after, make_targets(y)) + 100 * (step + 1) / 4 * jensen_shannon

    assert_same_training(model, run_actual, run_reference)


@pytest.mark.parametrize(("method", "padding"), [(ATAS, 4), (FGSMMEP, 0)])
def test_method_state_cifar10_is_under_700_megabytes(method, padding):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))
        x, y = torch.empty(2, 3, 32, 32), torch.zeros(2, dtype=torch.long)
        batch = Batch(x, y, y, 50_000, 10, progress=0.5, crop=Crop.sample(x, padding, True))
        list(method(THREAT).updates(model, batch))
    assert 4e8 < sum(table.nbytes for table in batch.method_state.values()) < 7e8


@pytest.mark.parametrize("name", [name for name in METHODS if name != "liet"])
def test_updates_l2_with_label_smoothing_fit_the_batch(name):
    model, x, y = make_problem()
    method, method_state = METHODS[name](Threat("l2", 0.2), label_smoothing=0.1), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(40):
        for loss in method.updates(
            model, make_batch(x, y, progress=step / 40, method_state=method_state)
        ):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert torch.equal(model(x).argmax(1), y)
