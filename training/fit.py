"""Choose a micro-batch that fits, or refuse before anything is allocated and say what would."""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from cli import UserError
from training.devices import GIB, free_memory, pick_device, pick_dtype
from training.distributed import from_all, world_size
from training.learner import Blueprint, Plan
from training.memory import Memory, trace_memory
from training.settings import TrainSettings

_USABLE = 20 / 24  # of a card, for live tensors; the rest goes to the driver, workspaces and fragmentation
_USEFUL_TOKENS = {"cpu": 2048, "cuda": 32768}  # a larger micro-batch is no faster
_SUGGESTED_LORA_RANK = 16


def _target(settings: TrainSettings) -> tuple[torch.device, torch.dtype, float]:
    """The device and precision to plan for, and the bytes that live tensors may take."""
    capacity = (settings.memory_gb or float("inf")) * GIB
    if settings.dry_run and settings.memory_gb and settings.device != "cpu":  # a card that need not be here
        dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
        return torch.device("cuda"), dtype, _USABLE * capacity
    device = pick_device(settings.device)
    return device, pick_dtype(settings.dtype, device), _USABLE * min(capacity, *from_all(free_memory(device)))


def fit(settings: TrainSettings, blueprint: Blueprint, recorded: int | None = None) -> tuple[Plan, list[str]]:
    """The plan, and the lines that describe it. A resumed run keeps its `recorded` micro-batch if it can."""
    device, dtype, budget = _target(settings)
    ranks, recipe = settings.world_size or world_size(), blueprint.recipe
    rows = -(-recipe.total_batch_size // ranks)  # per rank
    compiled = settings.compile == "on" or (settings.compile == "auto" and device.type == "cuda")
    base = Plan(device, dtype, 1, compile=compiled, sharded=settings.fsdp and ranks > 1)
    trace = functools.cache(trace_memory)

    def fits(plan: Plan, blueprint: Blueprint = blueprint, ranks: int = ranks) -> bool:
        return trace(blueprint, plan, ranks).peak <= budget

    def largest(sizes: list[int], recompute: bool) -> Plan | None:
        plans = [replace(base, batch_size=size, recompute=recompute) for size in sizes]
        if fits(plans[-1]):
            return plans[-1]
        if not fits(plans[0]):
            return None
        return plans[bisect.bisect_left(plans, True, 1, len(plans) - 1, key=lambda plan: not fits(plan)) - 1]

    most = recorded or max(1, _USEFUL_TOKENS[device.type] // recipe.max_seq_len)
    # Only sizes that split an update evenly: a larger one would take as many passes.
    useful = sorted(
        {-(-rows // passes) for passes in range(-(-rows // most), rows + 1)} | {min(recorded or 1, rows)}
    )
    sizes = useful
    if settings.batch_size:
        sizes = [settings.batch_size if settings.dry_run else min(settings.batch_size, rows)]
    notes = ["--fsdp has no effect on one rank"] if settings.fsdp and ranks == 1 else []
    if sizes[0] < (settings.batch_size or 0):
        notes.append(f"--batch_size is cut to {rows}, all that one update needs; see --total_batch_size")
    for recompute in {"auto": (False, True), "on": (True,), "off": (False,)}[settings.recompute]:
        if plan := largest(sizes, recompute):
            return plan, notes + _describe(trace(blueprint, plan, ranks), blueprint, plan, ranks, budget)

    plan = replace(base, batch_size=sizes[0], recompute=recompute)
    print(*_describe(trace(blueprint, plan, ranks), blueprint, plan, ranks, budget), sep="\n")
    fitting = largest(useful, False) or largest(useful, True)
    remedies = [_flags(fitting)] if fitting else list(_larger_remedies(blueprint, base, ranks, fits))
    if not fitting:
        remedies.append("a smaller model or --max_seq_len")
    raise UserError(f"this does not fit in {_size(budget)}. What would: {'; or '.join(remedies)}.")


def _larger_remedies(
    blueprint: Blueprint, base: Plan, ranks: int, fits: Callable[..., bool]
) -> Iterator[str]:
    least = replace(base, recompute=True)
    lora = replace(blueprint, lora_rank=_SUGGESTED_LORA_RANK)
    if blueprint.packed and not blueprint.lora_rank and fits(least, lora):
        yield f"LoRA, with --lora_rank {_SUGGESTED_LORA_RANK}"
    counts = [count for count in (2, 4, 8, 16, 32, 64) if count >= ranks]
    first = bisect.bisect_left(
        counts, True, key=lambda count: fits(replace(least, sharded=True), blueprint, count)
    )
    if first < len(counts):
        yield f"{counts[first]} such cards under torchrun, with --fsdp"


def _flags(plan: Plan) -> str:
    return f"--batch_size {plan.batch_size} --recompute {'on' if plan.recompute else 'off'}"


def _size(count: float) -> str:
    return f"{count / GIB:.{1 if count >= 10 * GIB else 2 if count >= GIB else 3}f} GiB"


def _describe(memory: Memory, blueprint: Blueprint, plan: Plan, ranks: int, budget: float) -> list[str]:
    config, recipe = blueprint.config, blueprint.recipe
    devices = (
        plan.device.type
        if ranks == 1
        else f"{ranks} x {plan.device.type}, {'FSDP' if plan.sharded else 'DDP'}"
    )
    return [
        f"model: {memory.parameters:,} parameters (dim {config.hidden_size}, "
        f"{config.num_hidden_layers} layers, vocabulary {config.vocab_size:,})",
        f"plan: {devices}, {str(plan.dtype).removeprefix('torch.')}, {recipe.optimizer}, "
        f"{recipe.total_batch_size} rows of {recipe.max_seq_len} per update, {_flags(plan)}",
        f"  weights {_size(memory.weights)}, gradients {_size(memory.gradients)}, "
        f"optimizer state {_size(memory.optimizer)}, activations {_size(memory.activations)}",
        f"peak memory: {_size(memory.peak)} (of {_size(budget)} usable)",
    ]
