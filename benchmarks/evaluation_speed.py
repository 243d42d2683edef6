"""Evaluation time compared with pyautoattack, torchattacks and ART, on the same model and samples.

    python benchmarks/evaluation_speed.py DATA_DIRECTORY [--peers ...]

Each implementation runs once in a new process, sequentially. The time covers the whole call,
including toughen's checks and model preparation, and excludes imports and the start of CUDA.
"""

import argparse
import sys
import time

from cases import CASES, build_parser, load_model, load_test_samples
from common import TargetChecker, call_in_new_process, save_results
from peer_attacks import PEER_ATTACKS, import_peer, measure_peer_robustness

import toughen
from toughen.runtime.hardware import choose_device, synchronize

# On a CPU, pyautoattack needs most of a minute for each robust sample of ResNet-18.
CPU_ENSEMBLE_SAMPLE_COUNTS = {"resnet2b": 500, "resnet18": 20}
CPU_PGD_SAMPLE_COUNTS = {"resnet2b": 1000, "resnet18": 128}
GPU_SAMPLE_COUNT, GPU_MAX_FAST_SECONDS = 10_000, 10
# The peers' attack that corresponds to each of toughen's, and the target speedup by device type.
COMPARISONS = {
    "fast": ("autoattack", {"cpu": 50, "cuda": 100}),
    "autoattack": ("autoattack", {"cpu": 4, "cuda": 5}),
    "pgd-50": ("pgd-50", {"cpu": 3, "cuda": 3}),
}
DEFAULT_PEERS = {"autoattack": "pyautoattack", "pgd-50": "torchattacks"}
Timing = dict[str, float]


def time_attack(case_name: str, library: str, attack: str, args: argparse.Namespace) -> Timing:
    model, threat = load_model(case_name, args).to(args.device), CASES[case_name].threat
    samples = load_test_samples(case_name, count_samples(case_name, attack, args), args)
    x, y = (values.to(args.device) for values in samples)
    import_peer(library)
    synchronize(args.device)
    start_time = time.perf_counter()
    if library == "toughen":
        is_robust = toughen.evaluate(model, (x, y), threat, attacks=attack, progress=False).robust
    else:
        is_robust = measure_peer_robustness(library, attack, model, x, y, threat)
    accuracy = 100 * float(is_robust.float().mean())
    return {"seconds": time.perf_counter() - start_time, "robust": accuracy, "samples": len(y)}


def count_samples(case_name: str, attack: str, args: argparse.Namespace) -> int:
    if args.device.type == "cuda":
        return GPU_SAMPLE_COUNT if attack == "fast" else args.samples or GPU_SAMPLE_COUNT
    counts = CPU_PGD_SAMPLE_COUNTS if attack == "pgd-50" else CPU_ENSEMBLE_SAMPLE_COUNTS
    return args.samples or counts[case_name]


def main() -> int:
    parser = build_parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CPU_ENSEMBLE_SAMPLE_COUNTS))
    parser.add_argument("--attacks", nargs="+", default=list(COMPARISONS))
    parser.add_argument("--peers", nargs="*", help="default: the one that each target names")
    parser.add_argument("--samples", type=int, help="on a GPU, `fast` always gets 10,000")
    parser.add_argument("--device", default="auto", type=choose_device)
    args, targets = parser.parse_args(), TargetChecker()
    timings: dict[str, Timing] = {}

    def measure_sample_seconds(case_name: str, library: str, attack: str) -> float:
        key = f"{case_name}, {library}, {attack}"
        if key not in timings:
            timings[key] = call_in_new_process(time_attack, case_name, library, attack, args)
            print(key, timings[key], flush=True)
            save_results("evaluation_speed", timings, args.device)
        return timings[key]["seconds"] / timings[key]["samples"]

    for case_name in args.cases:
        load_model(case_name, args)  # trains the model outside the timed processes
        for attack in args.attacks:
            sample_seconds = measure_sample_seconds(case_name, "toughen", attack)
            if attack == "fast" and args.device.type == "cuda":
                seconds = sample_seconds * GPU_SAMPLE_COUNT
                targets.check_at_most("seconds for fast", seconds, GPU_MAX_FAST_SECONDS)
            peer_attack, target_speedups = COMPARISONS[attack]
            default_peer = DEFAULT_PEERS[peer_attack]
            for peer in [default_peer] if args.peers is None else args.peers:
                if (peer, peer_attack) in PEER_ATTACKS:
                    speedup = measure_sample_seconds(case_name, peer, peer_attack) / sample_seconds
                    target = target_speedups[args.device.type] if peer == default_peer else 1
                    targets.check_at_least(f"{case_name}: {attack} over {peer}", speedup, target)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
