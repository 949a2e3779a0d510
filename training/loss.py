"""The summed loss, a chunk of logits at a time. The full (tokens, vocabulary) tensor never exists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# By device: the rows in a chunk's matrix products, and the logits in each slice of it that the loss takes.
# On a CPU a slice should stay in cache. On a card the slices bound the fp32 copies.
CHUNKING = {"cpu": (512, 2**19), "cuda": (2048, 2**25)}


def _chunk_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of (N, V) fp32 logits. Add a term here; autograd derives its gradient."""
    # Summed, not averaged: micro-batches hold different numbers of targets.
    return F.cross_entropy(logits, targets, reduction="sum")


def loss_and_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the gradient of scale x loss."""
    loss, backward = torch.func.vjp(lambda x: _chunk_loss(x.float(), targets), logits)[:2]
    return loss, backward(scale)[0]


@dataclass(frozen=True)
class ChunkedLoss:
    """The `loss` argument of the model's forward pass, for one micro-batch.

    Its value is the plain sum. Its gradients are those of `scale` x sum: they are computed here, in the
    forward pass, and would underflow in fp16 if the scale came only later.
    """

    where: Tensor  # (N,) the flat positions that have a target; only these get logits
    targets: Tensor  # (N,)
    scale: Tensor
    dtype: torch.dtype
    chunk_rows: int
    slice_logits: int
    differentiate: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = loss_and_gradient

    def __call__(self, hidden: Tensor, weight: Tensor) -> Tensor:
        hidden = hidden.flatten(0, 1)
        if len(self.where) < len(hidden):
            hidden = hidden.index_select(0, self.where)
        return _EarlyGradients.apply(hidden.to(self.dtype), weight, self, torch.is_grad_enabled())


class _EarlyGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, job: ChunkedLoss, training: bool) -> Tensor:
        vocab = len(weight)
        grad_hidden = torch.empty_like(hidden) if training else None
        grad_weight = torch.zeros_like(weight) if training and ctx.needs_input_grad[1] else None
        weight = weight.to(job.dtype)
        spare = -vocab % 16  # products run far faster when each row of logits starts on an aligned address
        if job.dtype != torch.float32 and spare:  # tensor cores need that length too; these logits are 0
            weight = F.pad(weight, (0, 0, 0, spare))
        buffer = hidden.new_empty(min(len(hidden), job.chunk_rows), vocab + spare)[:, : len(weight)]
        total = hidden.new_zeros((), dtype=torch.float64)
        for start in range(0, len(hidden), job.chunk_rows):
            rows = slice(start, start + job.chunk_rows)
            chunk = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            slices = -(-len(chunk) // max(1, job.slice_logits // vocab))
            pairs = zip(
                chunk[:, :vocab].tensor_split(slices), job.targets[rows].tensor_split(slices), strict=True
            )
            for logits, targets in pairs:
                if training:  # each slice of logits is overwritten with its gradient
                    loss, logits[:] = job.differentiate(logits, targets, job.scale)
                else:
                    loss = _chunk_loss(logits.float(), targets)
                total += loss
            if grad_hidden is not None:
                torch.mm(chunk, weight, out=grad_hidden[rows])
            if grad_weight is not None and job.dtype == grad_weight.dtype:
                grad_weight.addmm_(chunk.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += (chunk.T @ hidden[rows])[:vocab]
        ctx.gradients = grad_hidden, grad_weight
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None
        return *(grad if grad is None else grad.mul_(upstream) for grad in gradients), None, None
