"""`min_radius` compared with `fast` at five radii, and with Foolbox's FMN at equal passes.

    python benchmarks/min_radius.py DATA_DIRECTORY

It requires `pip install foolbox`. Costs are counted in passes, and nothing is timed.
"""

import argparse
import sys
from dataclasses import replace

import foolbox
import torch
from cases import build_parser, load_model, load_test_samples
from common import TargetChecker, save_results
from torch import Tensor, nn

import toughen
from toughen import Result, Threat

EPS_SCALES = (0.5, 1, 1.5, 2, 3)
EPS_BY_CASE = {
    "resnet2b": {"linf": 2 / 255, "l2": 0.25, "l1": 2.0},
    "mnist_cnn_a": {"linf": 0.15, "l2": 1.0, "l1": 4.0},
}
FMN_BY_NORM = {
    "linf": foolbox.attacks.LInfFMNAttack,
    "l2": foolbox.attacks.L2FMNAttack,
    "l1": foolbox.attacks.L1FMNAttack,
}
# FMN is sensitive to its step size, so it gets the best of these.
FMN_STEP_SIZES = (0.1, 1.0, 10.0)


def count_passes(result: Result) -> float:
    return (result.forward_passes + result.backward_passes) / result.samples


def run_fmn(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, steps: int, step_size: float
) -> Tensor:
    """Return the radius that FMN finds for each sample, which must be correctly classified."""
    attack = FMN_BY_NORM[norm](steps=steps, max_stepsize=step_size)
    x_adv = attack.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y).detach()
    radii = Threat(norm).compute_norm(x_adv - x)
    return radii.masked_fill(model(x_adv).argmax(1) == y, torch.inf).double()


def compare(case: str, threat: Threat, args: argparse.Namespace, targets: TargetChecker) -> dict:
    model = load_model(case, args).requires_grad_(False)
    x, y = load_test_samples(case, args.samples, args)
    label = f"{case} {threat.norm}"
    result = toughen.evaluate(model, (x, y), threat, min_radius=True, progress=False)
    radii, passes = result.min_radius, count_passes(result)
    print(f"{label}: {passes:.0f} passes per sample, reliable={result.reliable}", flush=True)
    differences = {}
    for scale in args.eps_scales:
        eps = scale * threat.eps
        fast = toughen.evaluate(model, (x, y), replace(threat, eps=eps), progress=False)
        differences[eps] = 100 * (float((radii > eps).double().mean()) - fast.robust_accuracy)
        name = f"{label}: distance from fast ({fast.robust_accuracy:.1%}) at {eps:.4g}"
        targets.check_at_most(f"{name}, signed {differences[eps]:+.1f}", abs(differences[eps]), 0.5)
        if scale == 1:
            targets.check_at_most(f"{label}: passes over fast's", passes / count_passes(fast), 3)
    # FMN attacks only the correct samples, with the passes of both `fast` and the search.
    steps, is_correct = round(passes / result.clean_accuracy / 2), result.clean
    medians = {}
    for step_size in FMN_STEP_SIZES:
        fmn_radii = torch.zeros_like(radii)
        fmn_radii[is_correct] = run_fmn(
            model, x[is_correct], y[is_correct], threat.norm, steps, step_size
        )
        medians[step_size] = float(fmn_radii.median())
    median = float(radii.median())
    name = f"{label}: median {median:.5g} over FMN's {min(medians.values()):.5g} ({steps} steps)"
    targets.check_at_most(name, median / min(medians.values()), 1)
    return {"summary": result.summary(), "differences": differences, "fmn_medians": medians}


def main() -> int:
    parser = build_parser(__doc__)
    parser.add_argument("--case", choices=EPS_BY_CASE, default="resnet2b")
    parser.add_argument("--norms", nargs="+", default=list(FMN_BY_NORM))
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--eps-scales", nargs="*", type=float, default=EPS_SCALES)
    args, targets, results = parser.parse_args(), TargetChecker(), {}
    for norm in args.norms:
        threat = Threat(norm, EPS_BY_CASE[args.case][norm])
        results[norm] = compare(args.case, threat, args, targets)
    save_results(f"min_radius-{args.case}", results, torch.device("cpu"))
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
