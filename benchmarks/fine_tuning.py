"""Fine-tune a pretrained ResNet-18 on 5,000 CIFAR-10 images in class directories, with the CLI.

    python benchmarks/fine_tuning.py CIFAR10_DIRECTORY [FLAGS_OF_TRAIN ...]

The directories define no splits, so toughen holds out a tenth as the test split. The weights are
downloaded from the Hugging Face Hub.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
from common import TargetChecker, run_toughen
from peer_attacks import compare_with_pyautoattack
from PIL import Image
from torch import Tensor

import toughen
from toughen.data import load_data

IMAGE_COUNT = 5000


def write_class_directories(source: Path, output_directory: Path) -> None:
    data = load_data(source)
    for index in range(IMAGE_COUNT):
        path = output_directory / data.classes[data.train.labels[index]] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.train.inputs[index].permute(1, 2, 0).numpy()).save(path)


def run_and_print(*arguments: object) -> None:
    output, seconds = run_toughen(*arguments)
    print(f"{output}toughen {arguments[0]} took {seconds:.0f} s", flush=True)


def count_onnx_mismatches(run: toughen.Run, x: Tensor) -> int:
    """Return the number of predictions that differ between the model and its ONNX export."""
    session = onnxruntime.InferenceSession(run.path / "export" / "model.onnx")
    mismatch_count = 0
    for batch in x.split(50):
        with torch.no_grad():
            expected = run.model(batch).argmax(1).numpy()
        predictions = session.run(None, {"inputs": batch.numpy()})[0].argmax(1)
        mismatch_count += int((predictions != expected).sum())
    return mismatch_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--reference-samples", type=int, default=0, help="for pyautoattack")
    args, extra_flags = parser.parse_known_args()
    with TemporaryDirectory() as directory:
        image_directory, run_directory = Path(directory, "images"), Path(directory, "run")
        write_class_directories(args.data, image_directory)
        flags = ["--data", image_directory, "--model", "timm/resnet18.a1_in1k", "--eps", "4/255"]
        run_and_print("train", *flags, *extra_flags, "--out", run_directory)
        run_and_print("export", run_directory, "--format", "onnx")
        run, x = toughen.Run(run_directory), load_data(image_directory).test.inputs / 255
        result, mismatch_count = run.test, count_onnx_mismatches(run, x)
        if args.reference_samples:
            test = load_data(image_directory).test
            compare_with_pyautoattack(run.model, test, run.threat, args.reference_samples)
    targets = TargetChecker()
    targets.check_at_least("clean accuracy", 100 * result["clean_accuracy"], 62)
    targets.check_at_least("robust accuracy", 100 * result["robust_accuracy"], 31.8)
    targets.check_at_most(f"ONNX mismatches in {len(x)} predictions", mismatch_count, 0)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
