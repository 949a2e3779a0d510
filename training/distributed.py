"""Several processes under torchrun. With one process, everything here does the obvious thing."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cli import UserError
from training.devices import pick_device

_T = TypeVar("_T")
_HELD: ContextVar[ExitStack] = ContextVar("start-up belongs inside `with process_group(...)`")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """The span of a launch, on any number of ranks."""
    with ExitStack() as held, _connected(device_name):
        held.callback(_HELD.reset, _HELD.set(held))
        yield


def hold_until_exit(resource: AbstractContextManager[None]) -> None:
    """Such as a lock: it is taken now, and let go when `process_group` ends, however that ends."""
    _HELD.get().enter_context(resource)


@contextmanager
def _connected(device_name: str) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Flags and counts travel over gloo, so that agreeing on them never waits for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(f"rank {rank()} lost the others ({error}). Continue with --resume.") from error
    dist.destroy_process_group()  # not after an error: it would wait for ranks that may be stuck


def all_reduce(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def broadcast(tensor: Any, owner: int) -> Tensor:
    """The owner's tensor, in place."""
    if world_size() > 1:
        dist.broadcast(tensor, owner)
    return tensor


def all_gather(value: _T) -> list[_T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[..., _T], *arguments: Any) -> _T:
    """Do something on rank 0 alone. Every rank gets its result, or its error."""
    try:
        outcome: Any = action(*arguments) if rank() == 0 else None
    except (UserError, OSError) as error:
        outcome = error
    outcome = all_gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class SharedError(UserError):
    """Raised on all ranks at the same point, so that they can still act together."""


@contextmanager
def fail_together() -> Iterator[None]:
    """If reading fails on any rank inside this block, it fails on all."""
    if world_size() == 1:
        yield
        return
    message = ""
    try:
        yield
    except (UserError, OSError) as error:
        message = str(error)
    if all_reduce(torch.tensor(len(message))):
        raise SharedError(max(all_gather(message)))  # any message beats an empty one


def local(tensor: Any) -> Tensor:
    """This rank's rows of a tensor that FSDP has sharded; any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Any) -> Tensor:
    """All rows of a tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_rows(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that this rank holds of `like`."""
    if not hasattr(like, "to_local"):
        return full
    rows = math.ceil(len(full) / world_size())
    return full[rank() * rows : (rank() + 1) * rows]


@torch.no_grad()
def copy_into(target: Tensor, full: Tensor) -> None:
    local(target).copy_(own_rows(full, target))
