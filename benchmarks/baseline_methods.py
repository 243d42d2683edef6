"""Every method as a typical research script implements it: eager float32, default memory format.

Each `train_*` function trains on one batch. It runs the passes that its paper specifies and no
others, so it is a fair baseline for speed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPS = 8 / 255


@dataclass
class TrainingContext:
    """The model, its optimizer, and the buffers that a method keeps between batches."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    sample_count: int
    num_classes: int
    buffers: dict[str, Tensor] = field(default_factory=dict)

    def minimize(self, loss: Tensor) -> None:
        """Take one optimizer step on `loss`."""
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def get_per_sample_buffer(self, name: str, like: Tensor) -> Tensor:
        """Return a buffer with one row, shaped like a row of `like`, for each training sample."""
        if name not in self.buffers:
            self.buffers[name] = like.new_zeros(self.sample_count, *like.shape[1:])
        return self.buffers[name]


def sample_noise(x: Tensor, radius: float = EPS) -> Tensor:
    return torch.empty_like(x).uniform_(-radius, radius)


def project(x_adv: Tensor, x: Tensor) -> Tensor:
    return (x + (x_adv - x).clamp(-EPS, EPS)).clamp(0, 1).detach()


def compute_gradient(model: nn.Module, x: Tensor, y: Tensor, create_graph: bool = False) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(x), y), x, create_graph=create_graph)[0]


def compute_kl_divergence(reference_logits: Tensor, logits: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), reference_logits.softmax(1), reduction="none").sum(1)


def run_pgd_steps(x_adv: Tensor, x: Tensor, compute_loss: Callable[[Tensor], Tensor]) -> Tensor:
    for _ in range(10):
        x_adv = x_adv.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(compute_loss(x_adv), x_adv)
        x_adv = project(x_adv + EPS / 4 * gradient.sign(), x)
    return x_adv


def compute_logit_pair(
    model: nn.Module, x_start: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the differentiable logits before and after one FGSM step, and its gradient."""
    start_logits = model(x_start.requires_grad_())
    (gradient,) = torch.autograd.grad(F.cross_entropy(start_logits, y), x_start, retain_graph=True)
    return start_logits, model(project(x_start + EPS * gradient.sign(), x)), gradient


def train_natural(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    context.minimize(F.cross_entropy(context.model(x), y))


def train_single_step(
    context: TrainingContext,
    x: Tensor,
    y: Tensor,
    indices: Tensor,
    *,
    noise_scale: float,
    step_scale: float,
    projects: bool,
) -> None:
    x_start = (x + sample_noise(x, noise_scale * EPS)).clamp(0, 1) if noise_scale else x
    x_adv = x_start + step_scale * EPS * compute_gradient(context.model, x_start, y).sign()
    x_adv = project(x_adv, x) if projects else x_adv.clamp(0, 1)
    context.minimize(F.cross_entropy(context.model(x_adv), y))


def train_atss(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    noise = sample_noise(x, 1)
    x_start = (x + EPS * noise).clamp(0, 1)
    direction = compute_gradient(context.model, x_start, y).sign()
    distance = (noise - direction).flatten(1).norm(dim=1)
    cosine = F.cosine_similarity(noise.flatten(1), direction.flatten(1))
    similarity = sum((values - values.mean()) / values.std() for values in (-distance, cosine))
    step_size = (1 - 0.04 * similarity).view(-1, *[1] * (x.ndim - 1)) * 1.25 * EPS
    x_adv = (x_start + step_size * direction).clamp(0, 1)
    context.minimize(F.cross_entropy(context.model(x_adv), y))


def train_free(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    delta = context.buffers.get("delta", torch.zeros_like(x))
    for _ in range(8):
        x_adv = (x + delta).requires_grad_()
        context.minimize(F.cross_entropy(context.model(x_adv), y))
        delta = project(x_adv + EPS * x_adv.grad.sign(), x) - x
    context.buffers["delta"] = delta


def train_gradalign(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    model = context.model
    clean_gradient = compute_gradient(model, x, y)
    noisy_gradient = compute_gradient(model, x + sample_noise(x), y, create_graph=True)
    cosine = F.cosine_similarity(clean_gradient.flatten(1), noisy_gradient.flatten(1), eps=1e-15)
    x_adv = (x + EPS * clean_gradient.sign()).clamp(0, 1)
    context.minimize(F.cross_entropy(model(x_adv), y) + 0.2 * (1 - cosine.mean()))


def train_atas(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    deltas = context.get_per_sample_buffer("deltas", x)
    squared_norms = context.get_per_sample_buffer("squared_norms", y.float())
    x_start = (x + deltas[indices]).clamp(0, 1)
    gradient = compute_gradient(context.model.eval(), x_start, y)
    squared_norms[indices] = (squared_norms[indices] + gradient.flatten(1).square().sum(1)) / 2
    step_scale = (2 / (1 + squared_norms[indices].sqrt() / 0.01)).clamp(0.5, 1.75)
    x_adv = project(x_start + step_scale.view(-1, 1, 1, 1) * EPS * gradient.sign(), x)
    deltas[indices] = x_adv - x
    context.minimize(F.cross_entropy(context.model.train()(x_adv), y))


def train_fgsm_mep(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    priors = context.get_per_sample_buffer("priors", x)
    momentum = context.get_per_sample_buffer("momentum", x)
    start_logits, logits, gradient = compute_logit_pair(context.model, x + priors[indices], x, y)
    momentum[indices] = gradient / gradient.abs().sum() + 0.3 * momentum[indices]
    priors[indices] = project(x + priors[indices] + EPS * momentum[indices].sign(), x) - x
    consistency = F.mse_loss(logits, start_logits)
    context.minimize(F.cross_entropy(logits, y, label_smoothing=0.44) + 10 * consistency)


def train_liet(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    model, buffers = context.model, context.buffers
    if "templates" not in buffers:
        gray_images = torch.full_like(x[: context.num_classes], 0.5)
        classes = torch.arange(context.num_classes, device=x.device)
        buffers["templates"] = EPS * compute_gradient(model.eval(), gray_images, classes).sign()
    delta = torch.where(torch.rand_like(x) < 0.3, sample_noise(x), buffers["templates"][y])
    start_logits, logits, _ = compute_logit_pair(model.train(), (x + delta).clamp(0, 1), x, y)
    mixture = (start_logits.softmax(1) + logits.softmax(1)).log()
    start_divergence = compute_kl_divergence(start_logits, mixture)
    js_divergence = (start_divergence + compute_kl_divergence(logits, mixture)).mean() / 2
    context.minimize(F.cross_entropy(logits, y, label_smoothing=0.67) + js_divergence)


def train_pgd(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    model, x_start = context.model, (x + sample_noise(x)).clamp(0, 1)
    x_adv = run_pgd_steps(x_start, x, lambda inputs: F.cross_entropy(model(inputs), y))
    context.minimize(F.cross_entropy(model(x_adv), y))


def train_trades(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    model, x_start = context.model.eval(), x + 0.001 * torch.randn_like(x)
    with torch.no_grad():
        reference_logits = model(x)
    x_adv = run_pgd_steps(
        x_start, x, lambda inputs: compute_kl_divergence(reference_logits, model(inputs)).sum()
    )
    clean_logits = model.train()(x)
    divergence = compute_kl_divergence(clean_logits, model(x_adv)).mean()
    context.minimize(F.cross_entropy(clean_logits, y) + 6 * divergence)


def train_mart(context: TrainingContext, x: Tensor, y: Tensor, indices: Tensor) -> None:
    model, x_start = context.model.eval(), x + 0.001 * torch.randn_like(x)
    x_adv = run_pgd_steps(x_start, x, lambda inputs: F.cross_entropy(model(inputs), y))
    clean_logits, logits = model.train()(x), model(x_adv)
    max_other_probability = logits.softmax(1).scatter(1, y[:, None], 0).amax(1)
    true_probability = clean_logits.softmax(1).gather(1, y[:, None])[:, 0]
    weighted_divergence = (1 - true_probability) * compute_kl_divergence(clean_logits, logits)
    regularizer = 5 * weighted_divergence - (1.0001 - max_other_probability).log()
    context.minimize(F.cross_entropy(logits, y) + regularizer.mean())


BASELINE_METHODS: dict[str, Callable[[TrainingContext, Tensor, Tensor, Tensor], None]] = {
    "natural": train_natural,
    "fgsm": partial(train_single_step, noise_scale=0, step_scale=1, projects=False),
    "fgsm-rs": partial(train_single_step, noise_scale=1, step_scale=1.25, projects=True),
    "n-fgsm": partial(train_single_step, noise_scale=2, step_scale=1, projects=False),
    "atss": train_atss,
    "atas": train_atas,
    "fgsm-mep": train_fgsm_mep,
    "liet": train_liet,
    "gradalign": train_gradalign,
    "free": train_free,
    "pgd": train_pgd,
    "trades": train_trades,
    "mart": train_mart,
}
