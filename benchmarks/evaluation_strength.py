"""Robust accuracy from `autoattack` and `fast` compared with pyautoattack's, on the same samples.

    python benchmarks/evaluation_strength.py DATA_DIRECTORY [--cases ...]

pyautoattack takes hours in total, so its per-sample results and its CPU time are cached in
results/reference. Delete them whenever you delete results/models.
"""

import argparse
import json
import sys
import time
from statistics import mean
from typing import Any

import torch
from cases import CASES, build_parser, load_model, load_test_samples
from common import RESULTS_DIRECTORY, TargetChecker, save_results
from peer_attacks import mark_robust_samples, run_pyautoattack

import toughen
from toughen.runtime.allocator import retain_freed_memory

MAX_EXCESS_POINTS = {"autoattack": 0.3, "fast": 0.5}  # robust accuracy above the reference's
MIN_L1_FAST_SPEEDUP = 20
REFERENCE_SEED_COUNTS = {"resnet2b": 2, "mnist_cnn_a": 3, "100-classes": 2, "overfitted-atss": 2}


def run_reference(case_name: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Return whether each sample is robust to pyautoattack, and its CPU seconds."""
    path = RESULTS_DIRECTORY / "reference" / f"{case_name}-{args.samples}-{seed}.json"
    if not path.exists():
        model = load_model(case_name, args)
        x, y = load_test_samples(case_name, args.samples, args)
        start_time = time.process_time()
        with retain_freed_memory():
            x_adv = run_pyautoattack(model, x, y, CASES[case_name].threat, seed=seed)
        seconds, is_robust = (
            time.process_time() - start_time,
            mark_robust_samples(model, x, x_adv, y),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"robust": is_robust.tolist(), "seconds": seconds}))
    return json.loads(path.read_text())


def main() -> int:
    parser = build_parser(__doc__)
    default_cases = [name for name in CASES if name != "resnet18"]
    parser.add_argument("--cases", nargs="+", default=default_cases)
    parser.add_argument("--attacks", nargs="*", default=list(MAX_EXCESS_POINTS))
    parser.add_argument("--samples", type=int, default=1000)
    args, targets, results = parser.parse_args(), TargetChecker(), {}
    for name in args.cases:
        seeds, threat = range(REFERENCE_SEED_COUNTS.get(name, 1)), CASES[name].threat
        references = [run_reference(name, seed, args) for seed in seeds]
        accuracies = [100 * mean(reference["robust"]) for reference in references]
        case_results = results[name] = {"reference": accuracies}
        print(name, "pyautoattack by seed:", *(f"{value:.1f}" for value in accuracies), flush=True)
        model, samples = load_model(name, args), load_test_samples(name, args.samples, args)
        for attacks in args.attacks:
            start_time = time.process_time()
            result = toughen.evaluate(model, samples, threat, attacks=attacks, progress=False)
            speedup = references[0]["seconds"] / (time.process_time() - start_time)
            is_missed = result.robust & ~torch.tensor(references[0]["robust"])[result.indices]
            excess_points = 100 * result.robust_accuracy - accuracies[0]
            case_results[attacks] = result.summary()
            case_results[f"{attacks} excess"] = excess_points
            passes_per_sample = (result.forward_passes + result.backward_passes) // args.samples
            label = (
                f"{name}: {attacks} {result.robust_accuracy:.1%} of {result.clean_accuracy:.1%} "
                f"clean, {passes_per_sample} passes per sample, {is_missed.sum()} missed; excess"
            )
            targets.check_at_most(label, excess_points, MAX_EXCESS_POINTS[attacks])
            if attacks == "fast" and threat.norm == "l1":
                targets.check_at_least(f"{name}: speedup of fast", speedup, MIN_L1_FAST_SPEEDUP)
        save_results("evaluation_strength", results, torch.device("cpu"))
    for attacks in args.attacks:
        mean_excess = mean(case_results[f"{attacks} excess"] for case_results in results.values())
        targets.check_at_most(f"mean excess of {attacks}", mean_excess, 0.1)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
