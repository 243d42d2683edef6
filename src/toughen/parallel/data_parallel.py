"""Data parallelism in which every rank holds the whole batch and runs the model on one shard.

Batch statistics, thresholds, random draws and per-sample state outside the model are then those
of a single process, so no method needs to know about ranks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from toughen.parallel import process_group


def get_shard_size(batch_size: int) -> int:
    """Return the number of samples that each rank processes, including padding."""
    return math.ceil(batch_size / process_group.get_world_size())


class ShardedModel(nn.Module):
    """Runs `network` on this rank's shard of a batch, and gathers the outputs of all ranks."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        reducer = DistributedDataParallel(_LossIdentity(network), find_unused_parameters=True)
        self._reduce = reducer.__call__  # as a submodule, it would list the parameters twice

    def forward(self, x: Tensor) -> Tensor:
        # Equal shards keep the ranks' generators synchronized. Padding samples get no gradient.
        batch_size = len(x)
        padded_size = get_shard_size(batch_size) * process_group.get_world_size()
        if padded_size != batch_size:
            x = x[torch.arange(padded_size, device=x.device) % batch_size]
        return _AllGather.apply(self.network(_SelectShard.apply(x)))[:batch_size]

    def prepare_backward(self, loss: Tensor) -> Tensor:
        """Return a loss whose backward pass leaves the whole batch's gradient on every rank."""
        # DistributedDataParallel averages the ranks' gradients, and their sum is needed.
        return self._reduce(loss * process_group.get_world_size())

    def average_buffers(self) -> None:
        """Average floating-point buffers across ranks, since BatchNorm sees only one shard."""
        buffers = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
        if not buffers:
            return
        values_by_rank = _AllGather.apply(torch.cat([buffer.flatten() for buffer in buffers])[None])
        # Average the differences from rank 0, so that constant buffers are not rounded.
        differences = (values_by_rank - values_by_rank[0]).nan_to_num(0)
        means = _unflatten_like(values_by_rank[0] + differences.mean(0), buffers)
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.copy_(mean)


def all_reduce_gradients(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Sum weight gradients across ranks.

    Args:
        gradients: The result of `torch.autograd.grad`, which covers only this rank's shard.

    Returns:
        The gradients of the whole batch.
    """
    if process_group.get_world_size() == 1:
        return gradients
    flattened = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flattened)
    return _unflatten_like(flattened, gradients)


def _unflatten_like(flattened: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    chunks = flattened.split([tensor.numel() for tensor in tensors])
    return tuple(chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True))


class _LossIdentity(nn.Module):
    """Registers the parameters of `network`, and returns the loss unchanged.

    DistributedDataParallel expects one forward pass per backward pass, and attacks make many. It
    therefore wraps this module, which is called once per step, instead of the network.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(network.parameters())

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class _SelectShard(torch.autograd.Function):
    """This and `_AllGather` are each other's backward pass, so higher-order gradients work."""

    @staticmethod
    def forward(ctx: Any, batch: Tensor) -> Tensor:
        return batch.chunk(dist.get_world_size())[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _AllGather.apply(gradient)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        batch = shard.new_empty(dist.get_world_size() * len(shard), *shard.shape[1:])
        dist.all_gather(list(batch.chunk(dist.get_world_size())), shard.contiguous())
        return batch

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SelectShard.apply(gradient)
