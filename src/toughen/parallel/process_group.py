"""The group of processes that torchrun starts for one job, and its collective operations.

Every rank runs the same code on the same values; only a model's passes are divided between ranks.
Outside `distributed`, the world size is 1, even if the caller has initialized a process group.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import distributed as dist

from toughen.errors import InputError, LostRankError, summarize_error

_rank: ContextVar[int] = ContextVar("rank", default=0)
_world_size: ContextVar[int] = ContextVar("world_size", default=1)


@contextmanager
def distributed() -> Iterator[None]:
    """Under torchrun, divide each `train`, `resume` and `evaluate` in the block between the ranks.

    Without torchrun it has no effect. It initializes a process group unless the caller has one.

    Raises:
        InputError: If this machine has GPUs, but fewer than ranks.
        LostRankError: If the connection to another rank is lost.
    """
    if get_world_size() > 1 or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    owns_group = not dist.is_initialized()
    if owns_group:
        _init_process_group()
    rank_token = _rank.set(dist.get_rank())
    world_size_token = _world_size.set(dist.get_world_size())
    try:
        yield
    except RuntimeError as error:
        # Gloo reports a closed connection as a plain RuntimeError, which names its source file.
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        raise LostRankError(
            f"rank {get_rank()} lost contact with another rank ({summarize_error(error)}); "
            "continue a run with `toughen resume RUN`, or repeat the command of an evaluation"
        ) from error
    finally:
        _rank.reset(rank_token)
        _world_size.reset(world_size_token)
    if owns_group:  # skipped after an error, since it could wait for ranks that have exited
        # A reference to the group keeps its threads alive, and they can abort the process at exit.
        gc.collect()
        dist.destroy_process_group()


def _init_process_group() -> None:
    # PyTorch's optimizers import this lazily, and its default arguments would then keep the group.
    import_module("torch.distributed.nn")
    has_gpu_per_rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    if has_gpu_per_rank:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    elif torch.cuda.is_available():
        raise InputError(
            f"this machine has {torch.cuda.device_count()} GPUs and more ranks than that; "
            "lower --nproc-per-node, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo")


def get_rank() -> int:
    """Return the index of this process in the job, or 0 outside `distributed`."""
    return _rank.get()


def get_world_size() -> int:
    """Return the number of processes in the job, or 1 outside `distributed`."""
    return _world_size.get()


def is_main_process() -> bool:
    """Return whether this is rank 0, which writes files and prints."""
    return get_rank() == 0


def broadcast_object[T](value: T) -> T:
    """Return rank 0's `value` on every rank.

    Use it for decisions that depend on wall-clock time or could differ by rounding.
    """
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, src=0)
    return objects[0]


def all_gather_object[T](value: T) -> list[T]:
    """Return the `value` of each rank, in rank order, on every rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def check_equal_across_ranks(**values: object) -> None:
    """Check that every rank passes equal keyword arguments.

    Raises:
        InputError: On every rank, with the name of the first argument that differs.
    """
    values_by_rank = all_gather_object(values)
    for rank, rank_values in enumerate(values_by_rank[1:], start=1):
        for name, expected in values_by_rank[0].items():
            if rank_values[name] != expected:
                raise InputError(
                    f"ranks 0 and {rank} differ in their {name}; pass the same to every rank"
                )


def run_on_main_process[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that only rank 0 calls it.

    The other ranks wait, and return the same result or raise the same `InputError` or `OSError`.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        result: Any = None
        try:
            if is_main_process():
                result = function(*args, **kwargs)
        except (InputError, OSError) as error:
            result = error
        result = broadcast_object(result)
        if isinstance(result, Exception):
            raise result
        return result

    return wrapper
