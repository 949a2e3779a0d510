"""The memory that an update needs. Weights and optimizer state are counted, and activations are a formula."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import torch

from runtime.state_dicts import flatten
from training.build import empty_model
from training.config import Plan, TrainConfig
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
    same_shape: int  # the most trained values in the layers' matrices of one shape, which Muon batches

    def on_one_rank(self, plan: Plan) -> int:
        total = self.weights + self.gradients + self.optimizer
        if plan.sharded:
            return total // plan.ranks
        return total + (self.gradients if plan.ranks > 1 else 0)  # DDP keeps a copy of the gradients


def count_memory(config: TrainConfig, plan: Plan) -> Counted:
    """On a model that has shapes and no memory, so that a fork's weights and optimizer count too."""
    model = empty_model(config, plan)
    trained = trained_weights(model)
    optimizers = build_optimizers(model, config.recipe)
    if not all(optimizer.state for optimizer in optimizers):  # most allocate in their first step
        for weight in trained.values():
            weight.grad = torch.ones_like(weight)
        with suppress(Exception):  # it may need real values
            optimizer_step(optimizers, 0.0)
    shapes = Counter(weight.shape for weight in trained_weights(model.model.layers).values())
    _, optimizer_tensors = flatten(
        [optimizer.state_dict() | {"param_groups": None} for optimizer in optimizers]
    )
    return Counted(
        parameters=sum(map(parameter_count, model.parameters())),
        weights=sum(weight.nbytes for weight in model.parameters()),
        gradients=sum(weight.nbytes for weight in trained.values()),
        optimizer=sum(tensor.nbytes for tensor in optimizer_tensors.values()),
        layer=sum(weight.nbytes for weight in model.model.layers[0].parameters()),
        same_shape=max(shape.numel() * count for shape, count in shapes.items()),
    )


def planned_peak(config: TrainConfig, plan: Plan, counted: Counted, packed: bool) -> int:
    """What is counted, and the higher of two moments: a micro-batch's passes, and the optimizer's step."""
    step = 0.0
    if config.recipe.optimizer == "muon":  # a batch of matrices in fp32, and Newton-Schulz's temporaries
        step = min(counted.same_shape, BATCH_ELEMENTS) * (4 + 2.5 * plan.dtype.itemsize)
    return counted.on_one_rank(plan) + int(max(_passes(config, plan, counted, packed), step))


def _passes(config: TrainConfig, plan: Plan, counted: Counted, packed: bool) -> int:
    """The most bytes that the forward and backward pass of a micro-batch add."""
    shape = config.shape
    layers = shape.num_hidden_layers
    tokens = plan.batch_size * config.recipe.row_tokens
    size = plan.dtype.itemsize
    trains_all = not config.lora_rank
    casts_weights = trains_all and plan.dtype != torch.float32  # AMP makes 16-bit copies; LoRA's base is one
    output_layer = shape.vocab_size * shape.hidden_size

    one_layer = tokens * _saved_by_a_layer(config, plan, packed)
    if casts_weights:
        one_layer += counted.layer // 2
    backward = tokens * size * (shape.hidden_size + 2 * shape.intermediate_size)  # through one layer
    if plan.recompute:  # only each layer's input is kept, and the backward pass runs the layer again
        kept = layers * tokens * 4 * shape.hidden_size
        backward += one_layer
    else:
        kept = layers * one_layer

    chunk_rows, slice_logits = chunking(plan.device)
    logits = min(chunk_rows, tokens) * shape.vocab_size  # one chunk of them
    loss = 12 * tokens * shape.hidden_size + size * logits + 12 * min(logits, slice_logits)  # 3 x fp32 each
    if casts_weights:
        loss += size * output_layer

    total = kept + max(loss, backward)
    if trains_all:
        total += 4 * output_layer  # its gradient, which the loss computes early
    if plan.batch_size * plan.ranks >= config.recipe.total_batch_size:
        # With no accumulation, the gradients appear only as activations are freed.
        gradients = counted.gradients // (plan.ranks if plan.sharded else 1)
        total = max(total - gradients, backward)
    if (
        plan.sharded
    ):  # FSDP gathers the weights outside the layers, two layers, and their gradients in transit
        total += counted.weights - layers * counted.layer
        total += (4 if trains_all else 2) * counted.layer
    return total


def _saved_by_a_layer(config: TrainConfig, plan: Plan, packed: bool) -> int:
    """Bytes for each token, which the backward pass needs."""
    shape = config.shape
    hidden = shape.hidden_size
    kv_size = shape.num_key_value_heads * shape.head_dim
    length = config.recipe.max_seq_len

    in_fp32 = (2 if config.lora_rank else 4) * hidden  # by the two norms
    in_dtype = 4 * hidden + 2 * kv_size + 4 * shape.intermediate_size
    if plan.dtype != torch.float32:  # under AMP, each product casts its input
        in_dtype += 3 * hidden
    if packed:  # keys and values for every head
        in_dtype += 2 * (hidden - kv_size)
    if packed and not plan.varlen:  # the mask
        in_dtype += length
    if plan.device.type == "mps":  # which has no fused attention
        in_fp32 += 2 * shape.num_attention_heads * length
    return 4 * in_fp32 + plan.dtype.itemsize * in_dtype


def in_gib(count: float) -> str:
    gib = count / GIB
    if gib >= 10:
        return f"{gib:.1f} GiB"
    return f"{gib:.2f} GiB" if gib >= 1 else f"{gib:.3f} GiB"
