"""A model set up for training: placed, sharded, compiled, with its optimizers."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cli import notice
from model import Llama, ModelConfig, initial_weight
from training.distributed import copy_into, world_size
from training.lora import add_lora, initial_adapter
from training.loss import loss_and_gradient
from training.optimizer import build_optimizers
from training.recipe import Recipe
from training.weights import fill, read_weights

_FIRST_LOSS_SCALE = 2.0**16


@dataclass(frozen=True)
class Blueprint:
    """What is trained. This decides the result."""

    config: ModelConfig
    recipe: Recipe
    seed: int = 0
    source: Path | None = None  # the weights to start from; random ones if None
    packed: bool = False
    lora_rank: int | None = None


@dataclass(frozen=True)
class Plan:
    """How it is computed. This decides speed and memory."""

    device: torch.device
    dtype: torch.dtype
    batch_size: int
    recompute: bool = False
    compile: bool = False
    sharded: bool = False


@dataclass
class Learner:
    blueprint: Blueprint
    plan: Plan
    model: Llama
    forward: nn.Module  # the model, or its DDP wrapper
    trained: dict[str, nn.Parameter]
    optimizers: list[torch.optim.Optimizer]
    differentiate: Callable[..., Any] = loss_and_gradient
    loss_scale: float = 1.0  # other than 1 only in fp16
    steady_updates: int = 0  # since the loss scale last changed


def empty_model(blueprint: Blueprint, plan: Plan) -> Llama:
    model = Llama(blueprint.config)
    model.model.recompute = plan.recompute
    if blueprint.lora_rank:
        add_lora(model, blueprint.lora_rank, plan.dtype)
    return model


def with_optimizers(model: Llama, blueprint: Blueprint, plan: Plan) -> Learner:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizers = build_optimizers(trained, blueprint.recipe, plan.dtype)
    return Learner(blueprint, plan, model, model, trained, optimizers)


def build_learner(blueprint: Blueprint, plan: Plan) -> Learner:
    """Allocate everything. The weights have no values until `reset`, or a checkpoint, gives them some."""
    with torch.device("meta"):
        model = empty_model(blueprint, plan)
    if plan.sharded:
        from torch.distributed.fsdp import fully_shard  # slow to import

        mesh = torch.distributed.device_mesh.init_device_mesh(plan.device.type, (world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    model.to_empty(device=plan.device).tie_weights()
    learner = with_optimizers(model, blueprint, plan)
    if plan.device.type == "cuda":
        torch.cuda.set_device(plan.device)
        torch.set_float32_matmul_precision("high")  # TF32
    if world_size() > 1 and not plan.sharded:
        learner.forward = _replicated(model, plan)
    if plan.compile and _compiler_works(plan.device):
        torch._dynamo.config.suppress_errors = True  # what will not compile runs eagerly, with a warning
        for block in model.model.layers:
            block.compile()
        learner.differentiate = torch.compile(loss_and_gradient, dynamic=True)
    return learner


def _replicated(model: Llama, plan: Plan) -> nn.Module:
    wrapper = nn.parallel.DistributedDataParallel(
        model, init_sync=False
    )  # every rank fills in the same values
    # DDP regroups the gradients after its first pass, which changes the order of its sums. With that
    # pass spent here, the first update after a resume rounds as it would have without the break.
    with torch.autocast(plan.device.type, plan.dtype, enabled=plan.dtype != torch.float32):
        logits = wrapper(torch.zeros(1, 1, dtype=torch.long, device=plan.device))
    logits.sum().backward()
    model.zero_grad()
    return wrapper


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # no C compiler, no Triton, too old a card: each raises its own kind
        notice(
            f"torch.compile does not work here ({str(error).strip().splitlines()[0]}); training without it"
        )
        return False
    return True


def optimizer_state(learner: Learner) -> dict[str, Tensor]:
    return {
        f"{name}:{key}": tensor
        for optimizer in learner.optimizers
        for name, weight in learner.trained.items()
        for key, tensor in optimizer.state.get(weight, {}).items()
    }


def reset(learner: Learner) -> None:
    """Put the learner where the run starts, which is the same for any device and number of ranks."""
    blueprint, weights = learner.blueprint, dict[str, Tensor](learner.model.named_parameters())
    for name, weight in list(weights.items()):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{blueprint.seed} {name}".encode()))
        if ".lora_" in name:
            copy_into(weights.pop(name), initial_adapter(name, weight.shape, generator))
        elif blueprint.source is None:
            copy_into(weight, initial_weight(name, weight.shape, blueprint.config, generator))
    if blueprint.source is not None:
        fill(weights, read_weights(blueprint.source), blueprint.source)
    for tensor in optimizer_state(learner).values():
        tensor.zero_()
    learner.loss_scale = _FIRST_LOSS_SCALE if learner.plan.dtype == torch.float16 else 1.0
    learner.steady_updates = 0
