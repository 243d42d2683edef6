"""Run the benchmarks, each in its own process, and list those that miss a target or fail.

    python benchmarks/run.py DATA_DIRECTORY --quick    # a subset, in under 15 minutes on two cores
    python benchmarks/run.py DATA_DIRECTORY [NAME ...] # the documented sizes; all take over a day
    python benchmarks/run.py DATA_DIRECTORY --list     # prints the commands, to adapt or to run

docs/benchmarks.md describes the content of DATA_DIRECTORY. `benchmarks/gpu` covers a GPU.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path

from common import RESULTS_DIRECTORY

# A script and its arguments. Several entries may run the same script.
COMMANDS = {
    "time-to-robustness": "time_to_robustness.py {cifar} --seeds 0 1 2",
    "small-training-set": "time_to_robustness.py {cifar} --train-samples 5000 --seeds 0 1 2",
    "paper-recipes": "time_to_robustness.py {cifar} --budgets 0.2 1 --limit 1000 --confirm 0 "
    "--recipes atss-paper fgsm-rs-paper n-fgsm-paper",
    "baseline-comparison": "baseline_comparison.py",
    "optimizer-ablation": "recipe_ablation.py {cifar} optimizer",
    "regularization-ablation": "recipe_ablation.py {cifar} regularization",
    "recipe-transfer": "recipe_transfer.py {data} {data}/release",
    "cli-time": "cli_time.py {cifar}",
    "end-to-end": "end_to_end.py",
    "training-speed": "training_speed.py {cifar}",
    "winograd": "winograd.py {cifar}",
    "guard": "catastrophic_overfitting.py {data}",
    "robust-overfitting": "robust_overfitting.py {cifar}",
    "speech-and-video": "speech_and_video.py {data}",
    "data-speed": "data_speed.py {cifar}",
    "near-duplicates": "near_duplicates.py {cifar} {results}/groups.png",
    "evaluation-strength": "evaluation_strength.py {data}",
    "published-results": "published_results.py {data}",
    "evaluation-speed": "evaluation_speed.py {data}",
    "peers": "evaluation_speed.py {data} --cases resnet2b --samples 100 "
    "--peers pyautoattack torchattacks art",
    "defenses": "defenses.py",
    "false-alarms": "false_alarms.py --images {data}/tiny-imagenet-slice",
    "model-formats": "model_formats.py {data} --limit 200",
    "library-predictions": "library_predictions.py {data}/tiny-imagenet-slice --limit 60",
    "min-radius": "min_radius.py {data} --samples 300",
    "clean-drop": "clean_drop.py {cifar} --weights {results}/cnn.safetensors",
    "clean-drop-sweep": "clean_drop.py {cifar} --weights {results}/cnn.safetensors --sweep "
    "--seeds 0 --limits 0.02 0.05 0.1 --epochs 1",
    "fine-tuning-recipe": "fine_tuning_recipe.py {data} {results}/cnn.safetensors",
    "fine-tuning": "fine_tuning.py {cifar}",
    "extra-data": "extra_data.py {cifar} --model compact-24",
    "tables": "tables.py {data}/penguins.csv species --eps 0.5 --fixed-features year --seeds 1",
}
QUICK_COMMANDS = {
    "cli-time": "cli_time.py",
    "end-to-end": "end_to_end.py --only 'method atss' 'attack fgsm' 'attack pgd' 'attack fast' "
    "'data images' 'data npz' 'export safetensors' 'report run'",
    "evaluation-speed": "evaluation_speed.py {data} --cases resnet2b --samples 40",
    "defenses": "defenses.py --seeds 0 --classifiers natural --norms linf --no-peer "
    "--defenses 8-bit-rounding jpeg one-hot aaa",
    "false-alarms": "false_alarms.py --models cnn mlp --seeds 3",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=COMMANDS, metavar="NAME", help="default: all")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--list", action="store_true")
    args, failed_names = parser.parse_intermixed_args(), []
    commands = QUICK_COMMANDS if args.quick else COMMANDS
    if unknown_names := set(args.names) - set(commands):
        parser.error(f"--quick does not include {', '.join(sorted(unknown_names))}")
    paths = {"data": args.data, "cifar": args.data / "cifar-10-batches-bin"}
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for name in args.names or commands:
        words = shlex.split(commands[name])
        script, *arguments = (word.format(results=RESULTS_DIRECTORY, **paths) for word in words)
        command = [str(Path(__file__).with_name(script)), *arguments]
        print(f"{name}: python {shlex.join(command)}", flush=True)
        if not args.list:
            start_time = time.monotonic()
            if subprocess.run([sys.executable, *command]).returncode:
                failed_names.append(name)
            print(f"{name} took {time.monotonic() - start_time:.0f} s\n", flush=True)
    if failed_names:
        print(f"missed a target or failed: {', '.join(failed_names)}")
    return int(bool(failed_names))


if __name__ == "__main__":
    sys.exit(main())
