"""Collectives that also work without a process group. Every rank must make the same sequence of calls."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_initialized() -> bool:
    """Return whether the default process group exists."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group."""
    return dist.get_rank() if is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if is_initialized() else 1


def is_main_process() -> bool:
    """Return whether this is rank 0. Unlike `get_rank`, it is valid before the process group is initialized."""
    return os.environ.get("RANK", "0") == "0"


def get_device() -> torch.device:
    """Return the current CUDA device if there is one, otherwise the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def all_reduce_max(value: int) -> int:
    """Return the maximum of `value` over all ranks."""
    return int(all_reduce_max_(torch.tensor(int(value), device=get_device())))


def wait_for_all_ranks() -> None:
    """Block the Python thread until every rank has made this call, which NCCL's barrier does not guarantee."""
    all_reduce_max(0)


def all_reduce_sum_(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.SUM)
    return tensor


def all_reduce_max_(tensor: Tensor) -> Tensor:
    """Take the elementwise maximum of `tensor` over all ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def all_gather(tensor: Tensor) -> Tensor:
    """Concatenate every rank's `tensor` along dimension 0, in rank order.

    The gradient is multiplied by the world size, because DDP divides by it.
    """
    return _AllGather.apply(tensor) if get_world_size() > 1 else tensor


def get_local_shard(gathered: Tensor) -> Tensor:
    """Return this rank's part of a result of `all_gather`."""
    return gathered.chunk(get_world_size())[get_rank()]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        shards = [tensor.new_empty(tensor.shape) for _ in range(get_world_size())]
        dist.all_gather(shards, tensor.contiguous())
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        scaled_gradient = (gradient * get_world_size()).contiguous()
        return get_local_shard(all_reduce_sum_(scaled_gradient))
