"""The memory that an update needs. Weights and optimizer state are counted, and activations are a formula.

Shapes: C hidden size, K key-value size, F feed-forward size, T sequence length, V vocabulary.
"""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import torch

from runtime.state_dicts import flatten
from training.build import empty_model
from training.config import Plan, RunConfig
from training.devices import GIB
from training.lora import parameter_count
from training.loss import chunking
from training.optimizer import BATCH_ELEMENTS, build_optimizers, trained_weights
from training.step import optimizer_step


class Counted(NamedTuple):
    """Bytes of the whole model, however it is sharded."""

    parameters: int  # a count, not bytes
    weights: int
    gradients: int
    optimizer: int
    layer: int  # the weights of one
    alike: int  # the most trained values in the layers' matrices of one shape

    def on_one_rank(self, plan: Plan) -> int:
        total = self.weights + self.gradients + self.optimizer
        if plan.sharded:
            return total // plan.ranks
        return total + (self.gradients if plan.ranks > 1 else 0)  # DDP keeps a copy of the gradients


def count_memory(config: RunConfig, plan: Plan) -> Counted:
    """On a model that has shapes and no memory, so that a fork's weights and optimizer count too."""
    model = empty_model(config, plan)
    trained, optimizers = trained_weights(model), build_optimizers(model, config.recipe)
    if not all(optimizer.state for optimizer in optimizers):  # most allocate in their first step
        for weight in trained.values():
            weight.grad = torch.ones_like(weight)
        with suppress(Exception):  # it may need real values
            optimizer_step(optimizers, 0.0)
    shapes = Counter(weight.shape for weight in trained_weights(model.model.layers).values())
    states = [optimizer.state_dict() | {"param_groups": None} for optimizer in optimizers]
    return Counted(
        parameters=sum(map(parameter_count, model.parameters())),
        weights=sum(weight.nbytes for weight in model.parameters()),
        gradients=sum(weight.nbytes for weight in trained.values()),
        optimizer=sum(tensor.nbytes for tensor in flatten(states)[1].values()),
        layer=sum(weight.nbytes for weight in model.model.layers[0].parameters()),
        alike=max(shape.numel() * count for shape, count in shapes.items()),
    )


def planned_peak(config: RunConfig, plan: Plan, counted: Counted, packed: bool) -> int:
    """The higher of two moments: the loss of a micro-batch, and the optimizer's step."""
    shape, length, w = config.shape, config.recipe.max_seq_len, plan.dtype.itemsize
    c, k, f = shape.hidden_size, shape.num_key_value_heads * shape.head_dim, shape.intermediate_size
    layers, tokens = shape.num_hidden_layers, plan.batch_size * config.row_tokens
    trains_all, mixed = not config.lora_rank, plan.dtype != torch.float32

    # What one layer saves for the backward pass, for each token. Under AMP, each product casts its input.
    saved = (16 if trains_all else 8) * c + w * ((7 if mixed else 4) * c + 2 * k + 4 * f)
    if packed:  # keys and values for every head, and any mask
        saved += w * (2 * (c - k) + (0 if plan.varlen else length))
    if plan.device.type == "mps":  # which has no fused attention
        saved += 8 * shape.num_attention_heads * length
    layer = tokens * saved + (counted.layer // 2 if mixed and trains_all else 0)  # and its weights in 16 bits

    rows, slice_logits = chunking(plan.device)
    logits, table = min(rows, tokens) * shape.vocab_size, shape.vocab_size * c
    loss = 12 * c * tokens + w * logits + 12 * min(logits, slice_logits)
    loss += w * table if mixed and trains_all else 0  # the output layer in 16 bits
    backward = tokens * w * (c + 2 * f) + (layer if plan.recompute else 0)  # through one layer
    kept = layers * (4 * c * tokens if plan.recompute else layer)  # checkpointing keeps each layer's input

    passes = kept + max(loss, backward) + (4 * table if trains_all else 0)  # with the output layer's gradient
    if plan.batch_size * plan.ranks >= config.recipe.total_batch_size:
        # With no accumulation, the gradients appear only as activations are freed.
        passes = max(passes - counted.gradients // (plan.ranks if plan.sharded else 1), backward)
    if plan.sharded:  # gathered: the weights outside the layers, two layers, and their gradients in transit
        passes += counted.weights - layers * counted.layer + (4 if trains_all else 2) * counted.layer
    muon = min(counted.alike, BATCH_ELEMENTS) * (4 + 2.5 * w) if config.recipe.optimizer == "muon" else 0
    return counted.on_one_rank(plan) + int(max(passes, muon))


def in_gib(count: float) -> str:
    decimals = 1 if count >= 10 * GIB else 2 if count >= GIB else 3
    return f"{count / GIB:.{decimals}f} GiB"
