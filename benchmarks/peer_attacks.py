"""Other libraries' attacks, with their default settings except for the batch size."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from toughen import Threat, evaluate
from toughen.data import Split

BATCH_SIZES = {"cpu": 250, "cuda": 1000}
_MODULE_NAMES = {"art": "art.attacks.evasion"}
# Maps (model, x, y, threat) to adversarial examples.
PeerAttack = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


def import_peer(library: str) -> None:
    """Import `library`, so that a later measurement excludes the import."""
    importlib.import_module(_MODULE_NAMES.get(library, library))


def run_pyautoattack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    attack_names: list[str] | None = None,
    seed: int = 0,
) -> Tensor:
    """Run the standard ensemble, or only `attack_names` with the standard budgets."""
    from pyautoattack import AutoAttack

    norm = threat.norm.capitalize()
    attack = AutoAttack(model, norm=norm, eps=threat.eps, seed=seed, device=x.device)
    # It would target more classes than a small model has.
    target_count = min(attack.fab.n_target_classes, _count_classes(model, x) - 1)
    attack.fab.n_target_classes = target_count
    attack.apgd_targeted.n_target_classes = min(attack.apgd_targeted.n_target_classes, target_count)
    attack.attacks_to_run = attack_names or attack.attacks_to_run
    return attack.run_standard_evaluation(x, y, batch_size=BATCH_SIZES[x.device.type])[0]


def run_torchattacks(name: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Run `fgsm`, `autoattack`, or PGD with the step count that ends `name`, under L-infinity."""
    import torchattacks

    if name == "fgsm":
        attack = torchattacks.FGSM(model, eps=threat.eps)
    elif name == "autoattack":
        class_count = _count_classes(model, x)
        attack = torchattacks.AutoAttack(model, eps=threat.eps, n_classes=class_count, seed=0)
    else:
        steps = int(name.partition("-")[2])
        attack = torchattacks.PGD(model, eps=threat.eps, alpha=threat.eps / 4, steps=steps)
    size = BATCH_SIZES[x.device.type]
    return torch.cat(list(map(attack, x.split(size), y.split(size))))


def run_art(name: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Run ART's `autoattack`, or PGD with the step count that ends `name`, under L-infinity."""
    from art.attacks.evasion import AutoAttack, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        model,
        loss=nn.CrossEntropyLoss(),
        input_shape=x.shape[1:],
        nb_classes=_count_classes(model, x),
        clip_values=threat.bounds,
        device_type="gpu" if x.is_cuda else "cpu",
    )
    options = {"eps": threat.eps, "batch_size": BATCH_SIZES[x.device.type]}
    if name == "autoattack":
        attack = AutoAttack(classifier, eps_step=2 * threat.eps, **options)
    else:
        options |= {"max_iter": int(name.partition("-")[2]), "num_random_init": 1, "verbose": False}
        attack = ProjectedGradientDescent(classifier, eps_step=threat.eps / 4, **options)
    return torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)


@torch.no_grad()
def mark_robust_samples(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> Tensor:
    """Return whether `model` classifies both the clean and the adversarial input correctly."""
    batches = torch.cat([x, x_adv]).split(BATCH_SIZES[x.device.type])
    return (torch.cat([model(batch).argmax(1) for batch in batches]).view(2, -1) == y).all(0)


def measure_peer_robustness(
    library: str, attack: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat
) -> Tensor:
    """Return whether each sample remains robust under an entry of `PEER_ATTACKS`."""
    return mark_robust_samples(model, x, PEER_ATTACKS[library, attack](model, x, y, threat), y)


def compare_with_pyautoattack(
    model: nn.Module, split: Split, threat: Threat, sample_count: int, device: str = "cpu"
) -> None:
    """Print the accuracy of evenly spaced images under `fast`, and under APGD-CE and APGD-T."""
    samples = split[torch.arange(sample_count) * (len(split) // sample_count)].to(device)
    model, x, y = model.to(device).requires_grad_(False), samples.inputs / 255, samples.labels
    fast_accuracy = evaluate(model, (x, y), threat, progress=False).robust_accuracy
    model.to(memory_format=torch.channels_last)
    x_adv = run_pyautoattack(model, x, y, threat, ["apgd-ce", "apgd-t"])
    accuracy = mark_robust_samples(model, x, x_adv, y).float().mean()
    print(
        f"{sample_count} images: fast {fast_accuracy:.1%}, pyautoattack {accuracy:.1%}", flush=True
    )


@torch.no_grad()
def _count_classes(model: nn.Module, x: Tensor) -> int:
    return model(x[:2]).shape[1]


PEER_ATTACKS: dict[tuple[str, str], PeerAttack] = {
    ("pyautoattack", "autoattack"): run_pyautoattack,
    **{
        ("pyautoattack", name): partial(run_pyautoattack, attack_names=[name])
        for name in ("apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square")
    },
    **{
        ("torchattacks", name): partial(run_torchattacks, name)
        for name in ("fgsm", "pgd-10", "cw-20", "pgd-50", "autoattack")
    },
    **{("art", name): partial(run_art, name) for name in ("pgd-50", "autoattack")},
}
