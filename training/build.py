"""Building the model: its starting weights, LoRA, int8, FSDP, DDP and torch.compile."""

import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cli import UserError, notice
from model import Llama
from saved_models.config_json import foreign_parts
from saved_models.tensors import NamedTensors, stored_buffers
from saved_models.weights import read_weights
from training.config import Objective, Plan, TrainConfig
from training.devices import autocast
from training.distributed import broadcast, copy_into, on_main, world_size
from training.init import allocate, generator, starting_values, without_weights
from training.int8 import use_int8
from training.lora import add_lora, check_end_token, find_adapters, initial_adapter, quantized
from training.loss import fused_gradient
from training.state import TrainState

_FIRST_LOSS_SCALE = 2.0**16


def empty_model(config: TrainConfig, plan: Plan) -> Llama:
    """Its weights have shapes, and no memory."""

    def build() -> Llama:
        model = Llama(config.trained_shape)
        model.autocast_dtype = plan.dtype
        model.model.recompute, model.model.varlen = plan.recompute, plan.varlen
        if plan.int8:
            use_int8(model.model.layers)
        if config.lora_rank:
            add_lora(model, config.lora_rank, plan.dtype, config.settings.quantize)
        return model

    return without_weights(build, config.settings.seed)


def build_model(config: TrainConfig, plan: Plan) -> Llama:
    """At its starting weights. Those that a checkpoint is about to replace are left without values."""
    if plan.device.type == "cuda":
        torch.cuda.set_device(plan.device)
        torch.set_float32_matmul_precision("high")  # TF32
    model = empty_model(config, plan)
    if plan.sharded:
        _shard(model, plan)
    allocate(model, plan.device)
    if config.checkpoint is None or config.lora_rank:
        give_starting_weights(model, config)
    if config.lora_rank and config.source and not config.checkpoint:
        check_end_token(model, config.tokenizer)
    return model


def give_starting_weights(model: Llama, config: TrainConfig) -> None:
    """They are the same for any device and number of ranks."""
    seed = config.settings.seed
    tensors = dict[str, Tensor](model.named_parameters()) | stored_buffers(model)
    for name, weight in find_adapters(tensors).items():
        copy_into(tensors.pop(name), initial_adapter(name, weight.shape, generator(seed, name)))
    if config.source:
        load_weights(model, read_weights(config.checked_source()), config.source)
        return
    values: dict[str, Tensor] = {}  # on rank 0 alone: a machine need hold only one whole model
    small_embeddings = config.recipe.starting_weights == "plain"
    on_main(lambda: values.update(starting_values(config.trained_shape, seed, small_embeddings)))
    values.update(list(quantized(model, values.items())))
    for name, tensor in tensors.items():
        value = values.pop(name).detach() if values else torch.empty(tensor.shape, dtype=tensor.dtype)
        copy_into(tensor, broadcast(value.to(tensor.dtype), 0))


def fill(targets: dict[str, Tensor], tensors: NamedTensors, source: Path) -> None:
    """Copy `tensors` into `targets`, in place. The two must match exactly."""
    missing = set(targets)
    for name, tensor in tensors:
        if name not in targets:
            raise UserError(f"{source} holds {name}, which model.py does not implement.")
        if tensor.shape != targets[name].shape:
            raise UserError(f"{source}: {name} is {tuple(tensor.shape)}, not {tuple(targets[name].shape)}.")
        copy_into(targets[name], tensor)
        missing.discard(name)
    if missing:
        raise UserError(f"{source} lacks {min(missing)}.")


def load_weights(model: Llama, tensors: NamedTensors, source: Path) -> None:
    """All but LoRA's adapters. A fork's buffer that `tensors` lacks keeps its value."""
    weights, buffers = dict[str, Tensor](model.named_parameters()), stored_buffers(model)
    base = {name: weights[name] for name in weights.keys() - find_adapters(weights).keys()}
    fill(base | buffers, itertools.chain(buffers.items(), quantized(model, tensors)), source)


def train_state(
    config: TrainConfig,
    plan: Plan,
    objective: Objective,
    model: Llama,
    optimizers: list[torch.optim.Optimizer],
) -> TrainState:
    """Make the model ready for updates: wrapped for DDP, and compiled."""
    forward = _replicated(model) if world_size() > 1 and not plan.sharded else model
    state = TrainState(config, config.recipe, plan, objective, model, forward, optimizers)
    if plan.dtype == torch.float16:
        state.loss_scale = _FIRST_LOSS_SCALE
    if plan.compile and _compiler_works(plan.device):
        torch._dynamo.config.suppress_errors = True  # what will not compile runs eagerly, with a warning
        if world_size() > 1 and hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
            # Ranks cannot redo an update, so let the backward pass fail early, where the above covers it.
            torch._functorch.config.force_non_lazy_backward_lowering = True
        for block in model.model.layers:
            block.compile(dynamic=False)
        state.loss_kernel = torch.compile(fused_gradient, dynamic=False)
    return state


def _shard(model: Llama, plan: Plan) -> None:
    """FSDP. The layers' matrices are gathered in the precision that autocast would give them anyway."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    mesh = torch.distributed.device_mesh.init_device_mesh(plan.device.type, (world_size(),))
    policy = MixedPrecisionPolicy(plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    leaves = (module for module in model.model.layers.modules() if not list(module.children()))
    # The norms must stay in fp32, so for the moment they hang on the root, and are sharded with it.
    model.norms = nn.ModuleList(leaf for leaf in leaves if {w.ndim for w in leaf.parameters()} == {1})
    for block in model.model.layers:
        ignored = set(model.norms.parameters())
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=ignored)
    root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=True)
    del model.norms
    if foreign_parts(model) and hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)  # such as an expert that one rank's tokens did not reach


class _Replicated(nn.parallel.DistributedDataParallel):
    """DDP that passes on the model's attributes, so that a step reads alike on any number of ranks."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


def _replicated(model: Llama) -> nn.Module:
    # No first sync, as every rank fills in the same values. A fork may leave weights unused, as experts are.
    fork = bool(foreign_parts(model))
    wrapper = _Replicated(model, init_sync=False, find_unused_parameters=fork)
    if not fork:
        # DDP regroups the gradients after its first pass, which changes the order of its sums. With that
        # pass spent here, the first update after a resume rounds as it would have without the break.
        with autocast(model):
            logits = wrapper(torch.zeros(1, 1, dtype=torch.long, device=model.lm_head.weight.device))
        logits.sum().backward()
        model.zero_grad()
    return wrapper


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # no C compiler, no Triton, too old a GPU: each raises its own kind
        cause = str(error).strip().splitlines()[0]
        if sys.platform == "win32" and device.type == "cuda":
            cause += "; pip install triton-windows may cure this, though we have not tested it"
        notice(f"torch.compile does not work here ({cause}); training without it")
        return False
    return True
