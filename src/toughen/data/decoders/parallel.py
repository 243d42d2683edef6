"""Applying a function to every file of a dataset, with threads where they are faster."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

_FILES_PER_TASK = 32
_FILES_PER_TIMED_TASK = 4
_CONSECUTIVE_SLOW_TASKS = 4
_SLOW_SECONDS_PER_FILE = 1e-3


def map_files[C, R](function: Callable[[C], R], contents: Iterable[C]) -> Iterator[R | Exception]:
    """Yield each file's result or exception in order, with only a few tasks in memory."""

    def call(content: C) -> R | Exception:
        try:
            return function(content)
        except Exception as error:  # decoders raise every kind of error on corrupt files
            return error.with_traceback(None)

    remaining, slow_task_count = iter(contents), 0
    # Threads that read small files spend longer waiting for the GIL than they save.
    while task := list(islice(remaining, _FILES_PER_TIMED_TASK)):
        start_time = time.perf_counter()
        results = list(map(call, task))
        is_slow = time.perf_counter() - start_time > _SLOW_SECONDS_PER_FILE * len(task)
        yield from results
        slow_task_count = slow_task_count + 1 if is_slow else 0
        if slow_task_count == _CONSECUTIVE_SLOW_TASKS:
            break
    thread_count, pending = torch.get_num_threads(), deque[Future[list[R | Exception]]]()
    with ThreadPoolExecutor(thread_count) as pool:
        while task := list(islice(remaining, _FILES_PER_TASK)):
            pending.append(pool.submit(list, map(call, task)))
            if len(pending) > 2 * thread_count:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
