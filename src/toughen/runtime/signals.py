"""Defers Ctrl-C and SIGTERM until a checkpoint can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from toughen.parallel import process_group


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Defer the first SIGINT or SIGTERM to the end of the block. A second raises immediately.

    Only signals whose handler is `signal.default_int_handler` are deferred, so custom handlers
    stay in force. Nothing is deferred with several ranks, which would stop at different steps.

    Yields:
        An event that the first signal sets.

    Raises:
        KeyboardInterrupt: At the end of the block if the event is set, or on the second signal.
    """
    interrupted = threading.Event()
    deferred_signals = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and process_group.get_world_size() == 1:
        deferred_signals = [
            signal_number
            for signal_number in (signal.SIGINT, signal.SIGTERM)
            if signal.getsignal(signal_number) is signal.default_int_handler
        ]

    def handle_signal(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    for signal_number in deferred_signals:
        signal.signal(signal_number, handle_signal)
    try:
        yield interrupted
    finally:
        for signal_number in deferred_signals:
            signal.signal(signal_number, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
