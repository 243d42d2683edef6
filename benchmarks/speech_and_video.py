"""`natural`, `atss` and `pgd` on spoken digits and videos of moving digits, evaluated by `fast`.

    python benchmarks/speech_and_video.py DATA_DIRECTORY [--datasets speech video]

Only the data, eps and the method are set. Times are CPU time, excluding the evaluation.
"""

import argparse
import csv
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import MNIST
from common import TargetChecker

import toughen
from toughen.data import DatasetSplits, load_data

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from moving_digits import write_video_dataset

# At 0.002, the naturally trained GRU's robust accuracy is far above the 10% that is required here.
DEFAULT_EPS = {"speech": 0.01, "video": 8 / 255}
MAX_TEST_RECORDING_INDEX = 4


def write_speech_manifest(data_directory: Path, output_directory: Path) -> Path:
    """The Free Spoken Digit Dataset names its files digit_speaker_index.wav."""
    manifest_path = output_directory / "digits.csv"
    with manifest_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for path in sorted((data_directory / "fsdd" / "recordings").resolve().glob("*.wav")):
            digit, _, recording_index = path.stem.split("_")
            split = "test" if int(recording_index) <= MAX_TEST_RECORDING_INDEX else "train"
            writer.writerow([path, digit, split])
    return manifest_path


def write_videos(data_directory: Path, output_directory: Path) -> Path:
    write_video_dataset(data_directory / MNIST, output_directory / "clips")
    return output_directory / "clips"


def train_and_evaluate(
    data: DatasetSplits, method: str, eps: float, run_directory: Path
) -> tuple[float, float]:
    """Print the run's results, and return its clean and robust accuracy in percent."""
    start_time = time.process_time()
    settings = {"threat.eps": eps, "closing.limit": 0}
    run = toughen.train(
        None, data, method=method, settings=settings, out=run_directory, progress=False
    )
    seconds = time.process_time() - start_time
    result = toughen.evaluate(run.model, data, run.threat, progress=False)
    clean, robust = 100 * result.clean_accuracy, 100 * result.robust_accuracy
    print(
        f"{run_directory.name}: {clean:.1f} clean, {robust:.1f} robust;",
        f"{len(run.history)} epochs in {seconds:.0f} s; {result.signal_to_noise} dB;",
        *(f"step {event['step']} {event['did']};" for event in run.guard_events),
        *result.warnings,
    )
    return clean, robust


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", default=list(DEFAULT_EPS), choices=DEFAULT_EPS)
    parser.add_argument("--methods", nargs="+", default=["natural", "atss", "pgd"])
    parser.add_argument("--eps", type=float)
    args, targets = parser.parse_args(), TargetChecker()
    for name in args.datasets:
        write_source = write_speech_manifest if name == "speech" else write_videos
        eps = args.eps or DEFAULT_EPS[name]
        with TemporaryDirectory() as directory:
            data = load_data(write_source(args.data, Path(directory)))
            for method in args.methods:
                run_directory = Path(directory, f"{name}-{method}")
                clean, robust = train_and_evaluate(data, method, eps, run_directory)
                if (name, method) == ("speech", "natural"):
                    targets.check_at_most("  robust, for eps to be large enough", robust, 10)
                if (name, method) == ("speech", "atss"):
                    targets.check_at_least("  clean", clean, 85)
                    targets.check_at_least("  robust", robust, 55)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
