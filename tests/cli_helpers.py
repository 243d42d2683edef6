import shlex

from toughen.cli import main

MODEL_FLAG = "--model toy_models:TinyNet"


def run_cli(command):
    """Run `toughen COMMAND` in this process, and return its exit status."""
    return main(shlex.split(command))
