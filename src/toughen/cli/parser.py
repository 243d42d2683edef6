"""The argument parser. A flag that sets a setting uses that setting's description as its help."""

from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from typing import Any, NoReturn

from toughen import __version__
from toughen.cli.argument_types import parse_accuracy
from toughen.cli.help_examples import EXIT_STATUS_HELP, format_examples
from toughen.errors import InputError
from toughen.settings.evaluation import EvaluationSettings
from toughen.settings.recipe import Recipe

_DATA_HELP = (
    "sample, cifar10, cifar100, tiny-imagenet, mnist, "
    "fashion-mnist, a directory, or a CSV, .npz or Parquet file"
)
_RECIPE_HELP = Recipe.describe()


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An omitted flag is absent from the namespace, so that the recipe's value applies.
        super().__init__(
            argument_default=SUPPRESS,
            allow_abbrev=False,
            formatter_class=RawDescriptionHelpFormatter,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")

    def add_setting(
        self, key: str, metavar: Any, descriptions: dict[str, str] = _RECIPE_HELP
    ) -> None:
        flag = "--" + key.rpartition(".")[2].replace("_", "-")
        value_count = len(metavar) if isinstance(metavar, tuple) else None
        text = descriptions[key].replace("%", "%%")
        self.add_argument(flag, dest=key, metavar=metavar, nargs=value_count, help=text)

    def add_accuracy_argument(self, flag: str, description: str) -> None:
        text = description.replace("%", "%%")
        self.add_argument(flag, type=parse_accuracy, metavar="ACCURACY", help=text)

    def add_allow_import_argument(self, file_kind: str) -> None:
        self.add_argument(
            "--allow-import",
            nargs="+",
            action="extend",
            metavar="MODULE",
            help=f"modules whose package.module:Class the {file_kind} may import, which runs them",
        )

    def add_threat_arguments(self) -> None:
        self.add_setting("threat.norm", "NORM")
        self.add_setting("threat.eps", "EPS")
        self.add_setting("threat.bounds", ("LOW", "HIGH"))

    def add_table_arguments(self, destination_prefix: str = "") -> None:
        self.add_argument(
            "--label-column",
            dest=f"{destination_prefix}label_column",
            metavar="NAME",
            help=_RECIPE_HELP["data.label_column"],
        )
        self.add_argument(
            "--fixed-features",
            dest=f"{destination_prefix}fixed_features",
            nargs="*",
            action="extend",
            metavar="NAME",
            help=_RECIPE_HELP["data.fixed_features"],
        )


def build_parser() -> ArgumentParser:
    """Return the parser of all commands. It raises `InputError` for invalid arguments."""
    parser = _Parser(
        prog="toughen",
        description="Train robust classifiers, and measure how robust they are.",
        epilog=f"{format_examples('')}\n\n{EXIT_STATUS_HELP}",
    )
    parser.add_argument("--version", action="version", version=f"toughen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> _Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        epilog = format_examples(name)
        return commands.add_parser(name, help=summary, description=description, epilog=epilog)

    _add_train_arguments(add_command("train", "train a robust model, or harden a trained one"))
    _add_resume_arguments(add_command("resume", "resume a run from its last checkpoint"))
    _add_eval_arguments(add_command("eval", "measure clean and robust accuracy"))
    _add_study_arguments(add_command("study", "run a grid of trials and tabulate them"))
    _add_report_arguments(
        add_command("report", "write an HTML report of a run, evaluation or study, or a comparison")
    )
    _add_export_arguments(add_command("export", "export a run's model for deployment"))
    list_parser = add_command("list", "describe the methods, models, attacks and settings")
    list_parser.add_argument(
        "topic",
        nargs="?",
        help="methods, remedies, models, data, recipes, studies, attacks or settings",
    )
    return parser


def _add_train_arguments(parser: _Parser) -> None:
    parser.add_argument("--data", required=True, metavar="NAME|PATH", help=_DATA_HELP)
    parser.add_setting("model", "NAME")
    parser.add_argument("--weights", metavar="FILE", help="initial weights, for fine-tuning")
    _add_preprocessing_arguments(parser)
    parser.add_argument(
        "--extra-data", dest="extra_data.path", metavar="PATH", help=_RECIPE_HELP["extra_data.path"]
    )
    parser.add_argument(
        "--method",
        metavar="NAME",
        help="training method, or package.module:Class (default: atss; pgd for a table)",
    )
    parser.add_argument(
        "--remedy",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="regularizers against robust overfitting, by name or as package.module:Class",
    )
    parser.add_allow_import_argument("recipe")
    parser.add_argument(
        "--recipe",
        metavar="NAME|FILE",
        help="a built-in recipe or a TOML file (default: selected by the model)",
    )
    parser.add_argument(
        "--no-guard",
        dest="guard.enabled",
        action="store_false",
        help="disable the guard, which detects training failures and rolls back",
    )
    parser.add_threat_arguments()
    parser.add_table_arguments("data.")
    parser.add_setting("epochs", "N")
    parser.add_setting("minutes", "M")
    parser.add_accuracy_argument(
        "--max-clean-drop",
        "for fine-tuning: largest allowed fall in clean accuracy, such as 5% (percentage points); "
        "exit status 3 if no checkpoint meets it",
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="any setting, such as method.beta=0.02; see `toughen list settings`",
    )
    parser.add_setting("runtime.device", "DEVICE")
    parser.add_setting("seed", "S")
    parser.add_argument(
        "--tensorboard",
        dest="runtime.tensorboard",
        action="store_true",
        help=_RECIPE_HELP["runtime.tensorboard"],
    )
    parser.add_argument(
        "--out", metavar="DIR", help="a new run directory (default: one under runs/)"
    )


def _add_study_arguments(parser: _Parser) -> None:
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "study", metavar="NAME|FILE", help="a name in `toughen list studies`, or a TOML file"
    )
    parser.add_argument(
        "--reduced", action="store_true", help="use the study's reduced scale, for a CPU"
    )
    parser.add_argument(
        "--estimate",
        action="store_true",
        help="only validate the study and print its estimated cost",
    )
    parser.add_argument(
        "--data",
        metavar="[NAME=]PATH",
        help="replaces the study's dataset, or the one called NAME",
        **repeatable,
    )
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        help="overrides for every trial; also seeds and evaluation.*",
        **repeatable,
    )
    parser.add_argument(
        "--model", metavar="NAME", help="custom models that the study may import", **repeatable
    )
    parser.add_allow_import_argument("study")
    parser.add_argument(
        "--device",
        help="devices, each running one trial at a time (default: all GPUs)",
        **repeatable,
    )
    parser.add_argument("--shard", metavar="I/N", help="run only shard I of N, counting from 0")
    parser.add_argument("--out", metavar="DIR", help="the study directory (default: studies/NAME)")


def _add_report_arguments(parser: _Parser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a run, a study or an evaluation's JSON file; with --out, several are compared",
    )
    parser.add_argument(
        "--model", metavar="NAME", help="for the examples, if the model is custom or a pt2 file"
    )
    parser.add_argument(
        "--data", metavar="PATH", help="the path of the run's data, if it has moved"
    )
    parser.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help="samples attacked for the examples and eps curve; 0 omits them (default: up to 200)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="an empty directory (default: PATH/report; NAME-report for NAME.json)",
    )


def _add_resume_arguments(parser: _Parser) -> None:
    parser.add_argument("path", metavar="DIR", help="the run directory")
    parser.add_argument("--model", metavar="NAME", help="required if the run used a custom model")
    parser.add_argument(
        "--data", metavar="PATH", help="the path of the run's data, if it has moved"
    )
    parser.add_argument(
        "--extra-data", metavar="PATH", help="the path of the run's extra data, if it has moved"
    )
    parser.add_allow_import_argument("run")
    parser.add_argument("--device", help=_RECIPE_HELP["runtime.device"])


def _add_export_arguments(parser: _Parser) -> None:
    parser.add_argument("path", metavar="DIR", help="the run directory")
    parser.add_argument("--model", metavar="NAME", help="required if the run used a custom model")
    parser.add_argument(
        "--format",
        dest="formats",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="safetensors, pt2 (torch.export), onnx or hf (default: the original format of "
        "--model, or the first three)",
    )
    parser.add_argument("--checkpoint", dest="which", help="best (default) or last")
    parser.add_argument(
        "--out", metavar="DIR", help="an empty directory (default: the run's export/)"
    )


def _add_eval_arguments(parser: _Parser) -> None:
    descriptions = EvaluationSettings.describe()
    parser.add_argument("run", nargs="?", metavar="DIR", help="a run directory")
    parser.add_argument(
        "--checkpoint", metavar="WHICH", help="checkpoint of the run: best (default) or last"
    )
    parser.add_setting("model", "NAME")
    parser.add_argument("--weights", metavar="FILE", help="weights for --model, instead of a run")
    parser.add_argument("--data", metavar="NAME|PATH", help=f"{_DATA_HELP} (default: the run's)")
    parser.add_argument(
        "--split", metavar="NAME", help="evaluate another split of the data, such as validation"
    )
    parser.add_argument(
        "--whole",
        action="store_true",
        help="for data without splits: evaluate all samples, not only the held-out 10%%",
    )
    parser.add_threat_arguments()
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="any setting of the threat, such as threat.scale=mask.npy",
    )
    parser.add_table_arguments()
    _add_preprocessing_arguments(parser)
    parser.add_setting("attacks", "NAMES", descriptions)
    for key in ("restarts", "limit", "seed", "batch_size", "query_limit"):
        parser.add_setting(key, "N", descriptions)
    parser.add_setting("precision", "NAME", descriptions)
    parser.add_argument("--curve", nargs="+", metavar="EPS", help=descriptions["curve"])
    parser.add_argument("--min-radius", action="store_true", help=descriptions["min_radius"])
    parser.add_argument(
        "--target-class", metavar="NAME", help="also measure how often attacks reach this class"
    )
    parser.add_argument(
        "--transfer",
        metavar="FILE",
        help="also measure the accuracy on the --examples file of another model",
    )
    parser.add_argument("--allow-chance", action="store_true", help=descriptions["allow_chance"])
    parser.add_argument("--surrogate", metavar="NAME", help="a differentiable surrogate model")
    parser.add_argument(
        "--surrogate-weights",
        metavar="FILE",
        help="weights for --surrogate (default: as constructed)",
    )
    parser.add_argument(
        "--examples", metavar="FILE", help="save the adversarial examples as safetensors"
    )
    parser.add_argument("--device", help=_RECIPE_HELP["runtime.device"])
    parser.add_accuracy_argument(
        "--min-robust",
        "exit with status 3 if the robust accuracy is lower (0.4 or 40%) or unreliable",
    )
    parser.add_accuracy_argument("--min-clean", "like --min-robust, for the clean accuracy")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_preprocessing_arguments(parser: _Parser) -> None:
    parser.add_argument(
        "--mean",
        nargs="+",
        metavar="M",
        help="the model receives (input_scale * x - mean) / std; one value, or one per channel",
    )
    parser.add_argument("--std", nargs="+", metavar="S", help="see --mean (default: 1)")
    parser.add_argument(
        "--input-scale", metavar="K", help="255 for a model that accepts 0 to 255 (default: 1)"
    )
