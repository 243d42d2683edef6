import subprocess
import sys
from pathlib import Path

import pytest
from cli_helpers import run_cli


def test_main_help_flag_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "toughen", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--minutes" in process.stdout and "torch" not in process.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data cifar-10", "did you mean 'cifar10'"),
        ("train --data some/directory", "there is no file or"),
        ("train --data sample --method attss", "did you mean 'atss'"),
        ("train --data sample --model resnet", "did you mean 'resnet18'"),
        ("train --data sample --recipe atss", "unknown recipe"),
        ("train --data sample --recipe none.toml", "cannot read the recipe"),
        ("train --data sample --eps 8", "write 8/255"),
        ("train --data sample --norm l2", "no default l2 eps"),
        ("train --data sample --epochs two", "epochs cannot be 'two'"),
        ("train --data sample --epochs 1 --minutes 1", "keep one"),
        ("train --data sample --set method.bta=1", "did you mean 'method.beta'"),
        ("train --data sample --set beta", "KEY=VALUE"),
        ("train --data sample --set closing.attacks=pgd", "unknown attack"),
        ("train --data sample --weights none.safetensors", "there is no file"),
        ("train --data sample --remedy rofg", "did you mean 'rofg-da'"),
        ("train --data sample --remedy awp --method free", "does not support remedies"),
        ("train --data sample --remedy awp mlcat-wp", "keep one"),
        ("train --data sample --remedy awp --set remedy.awp.gama=1", "'remedy.awp.gamma'"),
        ("train --data sample --method liet --norm l2 --eps 1", "supports the norms linf"),
        ("train", "required: --data"),
        ("resume .", "not a run"),
        ("eval", "nothing to evaluate"),
        ("eval . --attacks fast,fgsm", "pass it alone"),
        ("list method", "did you mean 'methods'"),
    ],
)
def test_main_invalid_input_prints_one_line_and_returns_2(command, message, capsys):
    assert run_cli(command) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
    assert not list(Path().iterdir())
