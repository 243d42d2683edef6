"""The `toughen` command."""

import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from toughen.cli.parser import build_parser
from toughen.errors import InputError, JobError, ThresholdError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program name (default: `sys.argv[1:]`).

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for invalid input, 3 for an unmet
        threshold, 130 if interrupted.
    """
    start_time = time.monotonic()
    # Job schedulers send SIGTERM, and so does torchrun when another rank has terminated.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    # `--model my_file:build` finds my_file.py here, but does not shadow installed packages.
    original_path, sys.path = sys.path, [*sys.path, str(Path.cwd())]
    try:
        arguments = vars(build_parser().parse_args(argv))
        # This imports torch, so it follows parsing, which handles --help.
        from toughen.cli.commands import run_command

        run_command(arguments, start_time)
    except (InputError, JobError, OSError) as error:
        print(f"toughen: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except ThresholdError as error:
        print(f"toughen: {error}", file=sys.stderr)
        return 3
    except KeyboardInterrupt:
        advice = (
            "resume training with `toughen resume DIR`, where DIR is the run's directory (add "
            "--model for a custom model), and other commands by repeating them"
        )
        print(f"toughen: interrupted; {advice}", file=sys.stderr)
        return 130
    finally:
        sys.path = original_path
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
