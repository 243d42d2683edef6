import csv
import json
import shlex
from pathlib import Path

from toughen.cli import main

MODEL = "toy_models:TinyNet"
STUDY_TOML = f"""
title = "Remedies"
seeds = [0, 1]
evaluation = {{ attacks = ["fgsm", "pgd-2"], limit = 30 }}

[settings]
dataset = "toy.npz"
model = "{MODEL}"
threat.eps = 0.1
epochs = 4
batch_size = 32
guard.enabled = false
validation.size = 16

[arms.remedy]
none = {{}}
halfway.remedy.rofg-as.quantile = 0.5
late.remedy.awp.start = 0.8
"""


def run_study(arguments):
    """Run `toughen study ARGUMENTS` in this process, and return its exit status."""
    return main(["study", *shlex.split(arguments), "--model", MODEL])


def read_table(directory="studies/s", name="table"):
    """Return the rows of a table, without the time and memory columns, which vary."""
    with Path(directory, f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return [
            {key: value for key, value in row.items() if not key.startswith(("minutes", "GB"))}
            for row in csv.DictReader(file)
        ]


def list_run_paths(directory="studies/s"):
    rows = json.loads(Path(directory, "study.json").read_text())["rows"]
    return [[Path(directory, "runs", key) for key in row["runs"]] for row in rows]
