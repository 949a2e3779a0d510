"""The real model's gradients on a few tokens, computed by different paths and compared weight by weight."""

import math
import re
import statistics
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.rows import Row
from training.batches import MicroBatch
from training.devices import autocast
from training.distributed import all_reduce, local
from training.int8 import switch_on_int8
from training.loss import compiled_kernel, cross_entropy_sum
from training.optimizer import trained_weights
from training.state import TrainState
from training.step import rehearsing

_TOKENS = 64
_SAMPLED = 2**17  # values of each gradient: a copy of them all would not fit beside a large model
_MOST_ERROR = 0.2  # relative, beyond what rounding is seen to do. A gradient that is missing gives 1.
_JITTER = 2.0**-8  # bf16's rounding


@dataclass(frozen=True)
class Paths:
    """With none switched on, the loss is `cross_entropy(model(x))` of each conversation alone."""

    chunked: bool = False  # the loss that never builds the full logits
    packed: bool = False  # the conversations in one sequence, if the data is packed
    whole_batch: bool = False  # at the start of a micro-batch of the shape that updates have
    compiled: bool = False  # needs `whole_batch`, or it would compile for a shape of its own
    int8: bool = False


class GradientCheck:
    """On the start of `row`, cut in two conversations if it is packed. All ranks must make the same calls."""

    def __init__(self, state: TrainState, row: Row) -> None:
        self._state = state
        micro_batch = np.vstack([row.inputs] * state.plan.batch_size)
        self._inputs = torch.from_numpy(micro_batch).to(state.plan.device)
        self._count = min(_TOKENS, self._inputs.shape[1])
        self._cut = 0 if row.positions is None else self._count // 2
        self._known: dict[tuple[Paths, int], dict[str, Tensor]] = {}

    def loss_error(self, fast: Paths, plain: Paths) -> float:
        """Relative. A new model's logits are too small to show a soft-cap, so here they are made large."""
        model = self._state.model
        enlarged = model.model.norm.register_forward_hook(lambda module, inputs, out: 128 * out)
        with enlarged, torch.no_grad(), rehearsing(self._state):
            found = {"loss": self._loss(fast).cpu()}
            expected = {"loss": self._loss(plain).cpu()}
        size = _norms(expected)["loss"]
        return _distances(found, expected)["loss"] / size if 0 < size < math.inf else 0.0

    def fault(self, fast: Paths, plain: Paths) -> str | None:
        """Names the first weight whose gradients differ by more than rounding explains."""
        expected = self._gradients(plain)
        sizes = _norms(expected)
        gaps = _distances(self._gradients(fast), expected)
        # A plain gradient that is not finite passes, and is left to the NaN guard.
        suspects = [name for name in gaps if gaps[name] > _MOST_ERROR * sizes[name]]
        if not suspects:
            return None
        rounding = self._rounding(plain)
        for name in suspects:
            if gaps[name] > _MOST_ERROR * sizes[name] + 2 * rounding[_kind(name)]:
                error = gaps[name] / sizes[name] if sizes[name] else math.inf
                return f"differs from model(x), by {error:.0%} in the gradient of {name}"
        return None

    def typical_error(self, fast: Paths, plain: Paths) -> float:
        """The median over the weights, relative."""
        sizes = _norms(self._gradients(plain))
        gaps = _distances(self._gradients(fast), self._gradients(plain))
        errors = [gaps[name] / size for name, size in sizes.items() if 0 < size < math.inf]
        return statistics.median(errors or [0.0])

    def _rounding(self, paths: Paths) -> dict[str, float]:
        """The most that each kind of weight's gradient moves, when the embeddings move by a rounding.

        That is next to nothing in most models, and far in some trained ones, or where tokens choose experts.
        """
        largest: dict[str, float] = defaultdict(float)
        for jitter in (1, 2):
            for name, gap in _distances(self._gradients(paths, jitter), self._gradients(paths)).items():
                largest[_kind(name)] = max(largest[_kind(name)], gap)
        return largest

    def _gradients(self, paths: Paths, jitter: int = 0) -> dict[str, Tensor]:
        """A sample of each. `jitter`, if not 0, seeds noise in the embeddings."""
        if (paths, jitter) in self._known:
            return self._known[paths, jitter]
        state = self._state
        model = state.model

        def embed(module: Any, inputs: Any, out: Tensor) -> Tensor:
            # A tied table gets two gradients. The one through its input is cut off here, as it could hide a
            # fault in the one through the output layer.
            if model.config.tie_word_embeddings:
                out = out.detach().requires_grad_(out.requires_grad)
            if not jitter:
                return out
            noise = _JITTER * torch.randn_like(out, dtype=torch.float32)
            return out * (1 + noise)

        with ExitStack() as stack:
            stack.enter_context(model.model.embed_tokens.register_forward_hook(embed))
            stack.enter_context(rehearsing(state, compiled=paths.compiled))  # and so without dropout
            stack.enter_context(compiled_kernel(state.loss_kernel))
            if paths.int8:
                switch_on_int8(model)
            self._loss(paths, seed=jitter).backward()
            samples = {name: _sample(weight) for name, weight in trained_weights(model).items()}
        self._known[paths, jitter] = samples
        return samples

    def _loss(self, paths: Paths, seed: int = 0) -> Tensor:
        torch.manual_seed(seed)  # for a model that is random even outside training. Each update seeds anew.
        with autocast(self._state.model):
            losses = [self._batch_loss(batch, paths.chunked) for batch in self._batches(paths)]
        return torch.stack(losses).sum()

    def _batch_loss(self, batch: MicroBatch, chunked: bool) -> Tensor:
        model = self._state.model
        if not chunked:
            return F.cross_entropy(model(batch.inputs)[0].float(), batch.targets, reduction="sum")
        losses = []  # as it is before a fork adds its own terms

        def keep(hidden: Tensor, weight: Tensor) -> Tensor:
            losses.append(cross_entropy_sum(batch)(hidden, weight))
            return losses[0]

        model(batch.inputs, batch.positions, loss=keep)
        return losses[0]

    def _batches(self, paths: Paths) -> list[MicroBatch]:
        """They have the same targets, whatever the paths."""
        count = self._count
        cut = self._cut
        inputs = self._inputs if paths.whole_batch else self._inputs[:1, :count]
        where = torch.arange(count, device=inputs.device)
        targets = self._inputs[0].roll(-1)[:count]
        if not cut:
            return [MicroBatch(inputs, None, where, targets)]
        if paths.packed:
            positions = torch.cat((torch.arange(cut), torch.arange(inputs.shape[1] - cut)))
            return [MicroBatch(inputs, positions.repeat(len(inputs), 1), where, targets)]
        first = MicroBatch(inputs[:, :cut], None, where[:cut], targets[:cut])
        second = MicroBatch(inputs[:, cut:], None, where[: count - cut], targets[cut:])
        return [first, second]


def _kind(name: str) -> str:
    """The same for a weight in every layer, and in every expert."""
    return re.sub(r"\d+\.", "", name)


def _sample(weight: Tensor) -> Tensor:
    size = local(weight).numel()
    stride = 2 * (size // (2 * _SAMPLED)) + 1  # odd, so that it does not keep to a few columns
    if weight.grad is None:
        return torch.zeros(math.ceil(size / stride))
    return local(weight.grad).flatten()[::stride].to("cpu", torch.float32, copy=True)


def _distances(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return _norms({name: found[name] - expected[name] for name in expected})


def _norms(tensors: dict[str, Tensor]) -> dict[str, float]:
    """Over all ranks, with infinity for NaN."""
    squares = torch.stack([tensor.double().square().sum() for tensor in tensors.values()])
    norms = all_reduce(squares).sqrt().nan_to_num(math.inf, math.inf)
    return dict(zip(tensors, norms.tolist(), strict=True))
