"""How much memory a step needs, found by running the real one on tensors that have shapes and no data."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from corpus.rows import Row
from training.batches import stack_rows
from training.learner import Blueprint, Learner, Plan, empty_model, optimizer_state, with_optimizers
from training.step import apply_update, forward_backward


@dataclass(frozen=True)
class Memory:
    """Bytes of live tensors on one device."""

    parameters: int  # a count, not bytes
    weights: int
    gradients: int
    optimizer: int
    peak: int

    @property
    def activations(self) -> int:
        """Everything else at the peak, temporaries and communication buffers included."""
        return self.peak - self.weights - self.gradients - self.optimizer


class _Tracker(TorchDispatchMode):
    """Follows the bytes of every storage made while it is active."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen = {id(tensor.untyped_storage()) for tensor in existing}

    def _release(self, key: int, size: int) -> None:
        self._seen.discard(key)
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(output, Tensor) and id(storage := output.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
        return result


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _act_like_fsdp(learner: Learner, ranks: int, accumulates: bool) -> int:
    """Cut each block's gradients down to a shard as they arrive. Returns the bytes FSDP holds besides."""
    shards: dict[Tensor, Tensor] = {}

    def keep_shard(weight: Tensor) -> None:
        weight.grad = None
        if not accumulates:
            shards[weight] = weight.new_empty(weight.numel() // ranks)

    layers = learner.model.model.layers
    for weight in layers.parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(keep_shard)
    block = _bytes(layers[0].parameters())
    block_gradients = _bytes(weight for weight in layers[0].parameters() if weight.requires_grad)
    outside_blocks = _bytes(learner.model.parameters()) - _bytes(layers.parameters())
    # Gathered weights (those outside the blocks, this block's, the next's) and gradients in transit.
    return outside_blocks + 2 * block + 2 * block_gradients


def trace_memory(blueprint: Blueprint, plan: Plan, ranks: int) -> Memory:
    kind, length = plan.device.type, blueprint.recipe.max_seq_len
    accumulates = plan.batch_size * ranks < blueprint.recipe.total_batch_size
    parts = ranks if plan.sharded else 1
    # Fake CPU tensors: CUDA autocast needs a card, and meta tensors take unfused attention.
    plan = replace(plan, device=torch.device("cpu"))
    ids = np.zeros(length, np.int64)
    with FakeTensorMode():
        learner = with_optimizers(empty_model(blueprint, plan), blueprint, plan)
        weights, state = list(learner.model.parameters()), list(optimizer_state(learner).values())
        gradients = _bytes(learner.trained.values()) // parts
        batch = stack_rows([Row(ids, ids, ids if blueprint.packed else None)] * plan.batch_size)

        for weight in learner.trained.values():
            weight.grad = torch.zeros_like(weight)
        held = [weight.grad for weight in learner.trained.values() if weight.grad is not None]
        with _Tracker(weights + state + held) as update:
            apply_update(learner, rate=1.0, gradient_factor=1.0)

        if plan.sharded or not accumulates:
            learner.model.zero_grad()
        gathered = _act_like_fsdp(learner, ranks, accumulates) if plan.sharded else 0
        with _Tracker(weights + state + held) as passes:
            forward_backward(learner, [batch], 1.0, kind)

    buckets = gradients if ranks > 1 and not plan.sharded else 0  # DDP's copy of the gradients
    busiest = max(gradients + update.peak, (gradients if accumulates else 0) + gathered + passes.peak)
    own_weights, own_state = _bytes(weights) // parts, _bytes(state) // parts
    parameters = sum(weight.numel() for weight in weights)
    return Memory(parameters, own_weights, gradients, own_state, own_weights + own_state + buckets + busiest)
