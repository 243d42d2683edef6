"""Accuracy on all of CIFAR-10's test set, compared with the results published for the same weights.

python benchmarks/published_results.py DATA_DIRECTORY
"""

import sys
from typing import NamedTuple

from cases import CIFAR10, build_parser
from common import TargetChecker
from published_models import load_published_model

from toughen import Threat, evaluate

TOLERANCE_POINTS = 0.1  # for rounding and for the attacks' randomness


class PublishedResult(NamedTuple):
    """Accuracies are in percent. `certified` is a lower bound, and `attacked` an upper bound."""

    model_name: str
    eps_levels: int  # eps times 255
    clean: float
    attacked: float
    certified: float | None = None


PUBLISHED_RESULTS = [
    PublishedResult("resnet2b", eps_levels=2, clean=69.25, attacked=54.82),
    PublishedResult("resnet2b", eps_levels=1, clean=69.25, attacked=62.24, certified=57.16),
    PublishedResult("resnet4b", eps_levels=2, clean=77.20, attacked=61.41),
]


def main() -> int:
    parser = build_parser(__doc__)
    parser.add_argument("--attacks", default="fast")
    args, targets = parser.parse_args(), TargetChecker()
    for published in PUBLISHED_RESULTS:
        model = load_published_model(published.model_name, args.data / "models")
        threat = Threat(eps=published.eps_levels / 255)
        result = evaluate(model, args.data / CIFAR10, threat, attacks=args.attacks, progress=False)
        clean, robust = 100 * result.clean_accuracy, 100 * result.robust_accuracy
        label = f"{published.model_name} at {published.eps_levels}/255 ({result.seconds:.0f} s)"
        clean_error = abs(clean - published.clean)
        targets.check_at_most(f"{label}, clean {clean:.2f}%, error", clean_error, TOLERANCE_POINTS)
        targets.check_at_most(f"{label}, robust", robust, published.attacked + TOLERANCE_POINTS)
        if published.certified is not None:
            lower_bound = published.certified - TOLERANCE_POINTS
            targets.check_at_least(f"{label}, robust", robust, lower_bound)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
