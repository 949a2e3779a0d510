"""Building the model: its starting weights, LoRA, int8, FSDP, DDP and torch.compile."""

import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cli import UserError, notice
from model import Llama
from saved_models.config_json import foreign_parts, read_config
from saved_models.probe import check_code
from saved_models.tensors import NamedTensors, saved_tensors, stored_buffers
from saved_models.weights import read_weights
from training.config import Objective, Plan, TrainConfig
from training.devices import autocast
from training.distributed import broadcast, copy_into, on_main, rank, world_size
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
        model.model.recompute = plan.recompute
        model.model.varlen = plan.varlen
        if plan.int8:
            use_int8(model.model.layers)
        if config.lora_rank:
            add_lora(model, config.lora_rank, plan.dtype, config.settings.quantize)
        return model

    return without_weights(build, config.settings.seed)


def build_model(config: TrainConfig, plan: Plan) -> Llama:
    """At its starting weights. Those that a checkpoint is about to replace are left without values."""
    if saved := config.checkpoint or config.source:
        on_main(lambda: check_code(saved, read_config(saved), to_train=True))
    if plan.device.type == "cuda":
        torch.cuda.set_device(plan.device)
        torch.set_float32_matmul_precision("high")  # TF32
    model = empty_model(config, plan)
    if plan.sharded:
        _shard(model, plan)
    allocate(model, plan.device)
    if config.checkpoint is None or config.lora_rank:  # a LoRA checkpoint holds only the adapters
        give_starting_weights(model, config)
    if config.lora_rank and config.source and not config.checkpoint:
        check_end_token(model, config.tokenizer)
    return model


def give_starting_weights(model: Llama, config: TrainConfig) -> None:
    """They are the same for any device and number of ranks."""
    seed = config.settings.seed
    tensors = saved_tensors(model)
    for name, weight in find_adapters(tensors).items():
        copy_into(weight, initial_adapter(name, weight.shape, generator(seed, name)))
        del tensors[name]
    if config.source:
        load_weights(model, read_weights(config.checked_source()), config.source)
        return

    values: dict[str, Tensor] = {}

    def make_values() -> None:
        made = starting_values(config.trained_shape, seed, config.recipe.starting_weights)
        values.update(quantized(model, made.items()))

    on_main(make_values)  # on rank 0 alone: a machine need hold only one whole model
    for name, tensor in tensors.items():
        if rank() == 0:
            value = values.pop(name).detach().to(tensor.dtype)
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype)
        copy_into(tensor, broadcast(value, 0))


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
    targets = saved_tensors(model)
    for name in find_adapters(targets):
        del targets[name]
    present_buffers = stored_buffers(model).items()  # first, so that any in `tensors` overwrite them
    fill(targets, itertools.chain(present_buffers, quantized(model, tensors)), source)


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
        for block in model.model.layers:
            block.compile(dynamic=False)
        state.loss_kernel = torch.compile(fused_gradient, dynamic=False)
    return state


def _shard(model: Llama, plan: Plan) -> None:
    """FSDP. The layers' matrices are gathered in the precision that autocast would give them anyway."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    mesh = torch.distributed.device_mesh.init_device_mesh(plan.device.type, (world_size(),))
    policy = MixedPrecisionPolicy(plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The norms must stay in fp32, so for the moment they hang on the root, and are sharded with it.
    model.norms = nn.ModuleList(filter(_is_norm, model.model.layers.modules()))
    for block in model.model.layers:
        ignored = set(model.norms.parameters())
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=ignored)
    root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=True)
    del model.norms
    if foreign_parts(model) and hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)  # such as an expert that one rank's tokens did not reach


def _is_norm(module: nn.Module) -> bool:
    """Or any other leaf module whose weights are all vectors."""
    dimensions = {weight.ndim for weight in module.parameters()}
    return dimensions == {1} and not list(module.children())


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
        token = torch.zeros(1, 1, dtype=torch.long, device=model.lm_head.weight.device)
        with autocast(model):
            logits = wrapper(token)
        logits.sum().backward()
        model.zero_grad()
    return wrapper


def _compiler_works(device: torch.device) -> bool:
    """The one fallback. If the model itself fails to compile later, the run stops: see `with_retries`."""
    if rank() == 0:
        notice("trying torch.compile...")
    try:
        trial = torch.compile(lambda x: x.sin() + 1)
        trial(torch.ones(8, device=device))
    except Exception as error:  # no C compiler, no Triton, too old a GPU: each raises its own kind
        cause = str(error).strip().splitlines()[0]
        if sys.platform == "win32" and device.type == "cuda":
            cause += "; pip install triton-windows may cure this, though we have not tested it"
        notice(f"torch.compile does not work here ({cause}); training without it")
        return False
    return True
