"""Losses for `Llama.forward(..., loss=...)`, a chunk of logits at a time, so the full logits never exist.

Each gives an ordinary differentiable value, to be scaled, added to or combined from outside.
Shapes: N positions that have a target, n of them in a chunk, V vocabulary.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model import make_logits
from training.devices import autocast, has_bf16

Loss = Callable[[Tensor, Tensor], Tensor]  # of the hidden states and the output layer's weight

# By device: the rows in a chunk's matrix products, and the logits in each slice of it that an eager loss
# takes. On a CPU a slice should stay in cache. On a GPU the slices bound the fp32 copies.
CHUNKING = {"cpu": (512, 2**19), "cuda": (2048, 2**25)}
_FP16_SCALE = 2.0**14  # a logit's gradient is at most 1; unscaled, most would underflow in fp16
_KERNEL: ContextVar[Callable[..., Tensor] | None] = ContextVar("kernel", default=None)


def cross_entropy_sum(batch: Any) -> Loss:
    """Summed, not averaged: micro-batches hold different numbers of targets."""

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        hidden = hidden.flatten(0, 1)
        chunk_rows = min(chunking(hidden.device)[0], len(hidden))
        if len(batch.where) < len(hidden):
            hidden = hidden.index_select(0, batch.where)
        return _EarlyGradients.apply(hidden, weight, batch.targets, chunk_rows, torch.is_grad_enabled())

    return loss


def cross_entropy(model: Any, batch: Any) -> dict[str, Tensor]:
    """What validation scores, unless a script's Objective says otherwise."""
    with autocast(model):
        return {"loss": model(batch.inputs, batch.positions, loss=cross_entropy_sum(batch))}


def map_logits(batch: Any, function: Callable[..., Tensor], *per_target: Tensor) -> Loss:
    """`function(logits, targets, *per_target)` of each chunk of (n, V) fp32 logits, joined to (N, ...).

    For any other objective. It costs one more matrix product, as the backward pass makes each chunk again.
    """

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        def chunk(states: Tensor, *rest: Tensor) -> Tensor:
            return function(make_logits(F.linear(states, weight)).float(), *rest)

        states = hidden.flatten(0, 1).index_select(0, batch.where)  # (N, C)
        size = chunking(hidden.device)[0] // 2  # half as many rows, as autograd keeps copies of them
        splits = [tensor.split(size) for tensor in (states, batch.targets, *per_target)]
        results = [checkpoint(chunk, *parts, use_reentrant=False) for parts in zip(*splits, strict=True)]
        return torch.cat(results)

    return loss


def token_log_probs(batch: Any) -> Loss:
    """Each target's log-probability, (N,)."""
    return map_logits(batch, lambda logits, targets: -F.cross_entropy(logits, targets, reduction="none"))


def fused_gradient(logits: Tensor, targets: Tensor, vocab: int, scale: Tensor) -> Tensor:
    """Overwrite a padded chunk of logits with their gradient, and return each row's logsumexp.

    Compiled, this is one kernel that reads the chunk twice and writes it once.
    """
    column = torch.arange(logits.shape[1], device=logits.device)
    x = logits.float().masked_fill(column >= vocab, -torch.inf)
    top = x.amax(1, keepdim=True)
    odds = (x - top).exp()
    total = odds.sum(1, keepdim=True)
    one_hot = (column == targets[:, None]).float()
    logits.copy_((odds / total - one_hot) * scale)
    return top + total.log()


@contextmanager
def compiled_kernel(kernel: Callable[..., Tensor] | None) -> Iterator[None]:
    """Inside, `cross_entropy_sum` uses this compiled `fused_gradient`, or none. The result is the same."""
    token = _KERNEL.set(kernel)
    try:
        yield
    finally:
        _KERNEL.reset(token)


def chunking(device: torch.device) -> tuple[int, int]:
    return CHUNKING.get(device.type) or CHUNKING["cuda"]  # any other GPU takes CUDA's


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, summed in fp32 also for 16-bit factors, with no temporary of total's size."""
    has_no_mixed_product = a.dtype == torch.bfloat16 and not has_bf16(a.device)  # cuBLAS, before Ampere
    if a.dtype == total.dtype or has_no_mixed_product:
        total.addmm_(a.float(), b.float())
        return
    try:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    except (RuntimeError, TypeError):  # only CUDA has it, and not in every torch
        for part, rows in zip(total.split(4096), a.split(4096), strict=True):
            if a.is_cuda:
                part += torch.mm(rows, b, out_dtype=total.dtype)
            else:
                part += rows.float().mm(b.float())


def _plain_loss(products: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(make_logits(products).float(), targets, reduction="sum")


def _by_slices(chunk: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
    """A chunk's loss, eagerly. Given a `scale`, the chunk is overwritten with the gradient of scale x it."""
    slice_rows = max(1, chunking(chunk.device)[1] // chunk.shape[1])
    count = math.ceil(len(chunk) / slice_rows)
    losses = []
    for products, wanted in zip(chunk.tensor_split(count), targets.tensor_split(count), strict=True):
        if scale is None:
            loss = _plain_loss(products, wanted)
        else:
            loss, backward, *_ = torch.func.vjp(partial(_plain_loss, targets=wanted), products)
            products[:] = backward(scale)[0]
        losses.append(loss)
    return torch.stack(losses).sum()


def _by_kernel(
    kernel: Callable[..., Tensor], buffer: Tensor, targets: Tensor, vocab: int, scale: Tensor
) -> Tensor:
    """As `_by_slices`, for a chunk at the top of `buffer`. It takes all of that, so one shape is compiled."""
    count = len(targets)
    chosen = buffer[:count].gather(1, targets[:, None])  # before the kernel overwrites them
    padded_targets = F.pad(targets, (0, len(buffer) - count))
    logsumexp = kernel(buffer, padded_targets, vocab, scale)[:count]
    return (logsumexp - chosen).sum()


def _logits_are_the_products(like: Tensor) -> bool:
    """Whether `make_logits` hands back the very tensor that it is given, as it does until a fork edits it."""
    products = like.new_empty(0, 1)
    return make_logits(products) is products


class _EarlyGradients(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk_rows: int, training: bool
    ) -> Any:
        device_type = hidden.device.type
        dtype = hidden.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        kernel = _KERNEL.get() if _logits_are_the_products(hidden) else None  # it knows no soft-cap or scale

        needs_weight = training and ctx.needs_input_grad[1]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if training else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        ctx.scale = _FP16_SCALE if dtype == torch.float16 else 1.0
        scale = hidden.new_full((), ctx.scale, dtype=torch.float32)
        total = hidden.new_zeros((), dtype=torch.float32)

        vocab = len(weight)
        weight = weight.to(dtype)
        spare = -vocab % 16  # products run far faster when each row of logits starts on an aligned address
        if spare:
            weight = F.pad(weight, (0, 0, 0, spare))  # these logits are 0, and are left out of the loss
        buffer = weight.new_empty(chunk_rows, vocab + spare)
        with torch.autocast(device_type, enabled=False):
            for start in range(0, len(hidden), chunk_rows):
                rows = slice(start, start + chunk_rows)
                states = hidden[rows].to(dtype)
                chunk = torch.mm(states, weight.T, out=buffer[: len(states)])  # (n, V)
                if training and kernel:
                    total += _by_kernel(kernel, buffer, targets[rows], vocab, scale)
                else:
                    total += _by_slices(chunk[:, :vocab], targets[rows], scale if training else None)
                # In training, `chunk` now holds the logits' gradient.
                if grad_hidden is not None:
                    _add_product(grad_hidden[rows], chunk, weight)
                if grad_weight is not None:
                    _add_product(grad_weight, chunk[:, :vocab].T, states)
        ctx.gradients = grad_hidden, grad_weight
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.gradients is None:
            raise RuntimeError("cross_entropy_sum takes one backward pass. For more, use token_log_probs.")
        grad_hidden, grad_weight = ctx.gradients
        ctx.gradients = None  # they are scaled in place
        factor = upstream / ctx.scale
        grad_hidden.mul_(factor)
        if grad_weight is not None:
            grad_weight.mul_(factor)
        return grad_hidden, grad_weight, None, None, None
