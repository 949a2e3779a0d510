"""Choose the device, the precision and a micro-batch that fits; and print the plan for --dry_run."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import torch

from cli import UserError, say
from corpus.rows import Data
from model import HAS_VARLEN, ModelConfig
from runtime.logger import duration
from runtime.memory import Counted, count_memory, in_gib, planned_peak
from training.config import BUILT_IN_OPTIMIZERS, Plan, Recipe, RunConfig
from training.devices import GIB, allocated_memory, free_memory, unusable_gpu
from training.distributed import all_gather
from training.hardware import target_hardware, tokens_per_second
from training.recipe import layer_parameters, row_length
from training.settings import TrainSettings

_USABLE = 20 / 24  # of a GPU's memory, for live tensors. The driver and fragmentation need the rest.
_CHECKPOINTING = {"auto": (False, True), "on": (True,), "off": (False,)}  # to try, in this order
_MOST_CHECKPOINTS = 7  # the last three, the best, the last healthy, the one before the decay, and a new one
_LEAST_FED = 10  # tokens for each layer weight, that --hours must give a larger preset


def choose_plan(config: RunConfig, data: Data) -> Plan:
    """Only what is counted may refuse a run. If the formula is wrong, the update is redone with less."""
    settings, base = config.settings, _base_plan(config.settings, config.shape)
    _refuse_unsupported(config, base, data)
    counted, budget = count_memory(config, base), _memory_budget(settings)
    if counted.on_one_rank(base) > budget:
        remedies = "; or ".join(_remedies(config, base, budget))
        raise UserError(
            f"this does not fit in {in_gib(budget)}: weights, gradients and optimizer state alone take "
            f"{in_gib(counted.on_one_rank(base))}. What should: {remedies}."
        )
    per_rank = math.ceil(config.recipe.total_batch_size / base.ranks)
    packed, notes = data.train[0].positions is not None, []

    def peak(plan: Plan) -> int:
        return planned_peak(config, plan, counted, packed)

    # A resumed run keeps its micro-batch while that fits. Beyond `useful`, a larger one is no faster.
    useful = max(1, (2048 if base.device.type == "cpu" else 32768) // config.row_tokens)
    most = min(per_rank, config.record.get("micro_batch") or useful)
    sizes = [size for size in range(most, 0, -1) if size == math.ceil(per_rank / math.ceil(per_rank / size))]
    if config.record.get("micro_batch"):
        sizes.insert(0, most)
    else:  # equal micro-batches compile once, which is worth up to half the size
        sizes.sort(key=lambda size: size if per_rank % size == 0 else size / 2, reverse=True)
    if settings.batch_size:
        sizes = [settings.batch_size if settings.dry_run else min(settings.batch_size, per_rank)]
    tries = product(_CHECKPOINTING[settings.recompute], sizes)
    plans = [replace(base, batch_size=size, recompute=recompute) for recompute, size in tries]
    plan = next((plan for plan in plans if peak(plan) <= budget), min(plans, key=peak))

    if settings.fsdp and base.ranks == 1:
        notes.append("--fsdp has no effect on one rank")
    if per_rank < (settings.batch_size or 0):
        cut = "is planned as given, but a real run cuts it" if settings.dry_run else "is cut"
        notes.append(f"--batch_size {cut} to {per_rank}, all that one update needs; see --total_batch_size")
    if peak(plan) > budget:
        notes.append("this may not fit; a GPU that runs out of memory redoes the update with less")
    return replace(plan, summary=(*notes, *_describe(config, plan, counted, peak(plan), budget)))


def preset_for_hours(settings: TrainSettings, shapes: dict[str, ModelConfig]) -> tuple[str, str]:
    """The largest of `shapes`, given smallest first, that there is time to feed and that fits; and why."""
    reason, seconds = "a larger one needs more text", 3600 * (settings.hours or 0)
    smallest, *larger = shapes
    for name in reversed(larger):
        shape = shapes[name]
        length = row_length(settings, shape)
        # At its least memory: one sequence at a time, of a large batch, with gradient checkpointing.
        plan = replace(_base_plan(settings, shape), recompute=True)
        config = RunConfig(settings, shape, Recipe(length, 2**20, 1, settings.optimizer, 1.0))
        if seconds * tokens_per_second(settings, shape, length) < _LEAST_FED * layer_parameters(shape):
            reason = f"too little time to give {name} {_LEAST_FED} tokens for each weight of its layers"
        elif planned_peak(config, plan, count_memory(config, plan), packed=False) > _memory_budget(settings):
            reason = f"the next size, {name}, does not fit in memory"
        else:
            return name, reason
    return smallest, reason


def print_plan(config: RunConfig, plan: Plan, data: Data, scoring_passes: int = 0) -> None:
    """`scoring_passes` are forward passes over all the data, before the first update."""
    settings, counted = config.settings, count_memory(config, plan)
    updates = config.recipe.max_steps - config.first_step
    tokens, checkpoint = updates * config.update_tokens, counted.gradients + counted.optimizer
    # The forward pass is a third of the work. Gradient checkpointing repeats it, and scoring is not compiled.
    scoring = scoring_passes * len(data.train) * config.row_tokens / 2
    work = tokens * (4 / 3 if plan.recompute else 1) + scoring
    seconds = work / tokens_per_second(settings, config.shape, config.recipe.max_seq_len)
    hardware = target_hardware(settings)
    name = hardware.gpu.name if hardware.gpu else plan.device.type
    say(
        *data.summary,
        *plan.summary,
        f"length: {updates:,} updates, {tokens:,} tokens, peak learning rate {config.recipe.learning_rate:g}",
        f"validating every {settings.eval_interval:,} updates and saving every {settings.save_interval:,}",
        f"disk: {in_gib(checkpoint)} a checkpoint; "
        f"at most {in_gib(_MOST_CHECKPOINTS * checkpoint + 4 * counted.parameters)} in all",
        f"time: {duration(min(seconds, 3600 * (settings.hours or math.inf)))}, an estimate for "
        f"{plan.ranks} x {name} at {hardware.utilisation:.0%} of its peak",
    )


def _base_plan(settings: TrainSettings, shape: ModelConfig) -> Plan:
    hardware = target_hardware(settings)
    return Plan(
        hardware.device,
        hardware.dtype,
        batch_size=1,
        compile=settings.compile == "on" or (settings.compile == "auto" and hardware.device.type == "cuda"),
        sharded=settings.fsdp and hardware.ranks > 1,
        ranks=hardware.ranks,
        varlen=HAS_VARLEN and hardware.runs_flash(shape.head_dim),
        int8=settings.int8,
    )


def _memory_budget(settings: TrainSettings) -> float:
    """The bytes that a run's live tensors may take."""
    device, _, _, gpu = target_hardware(settings)
    if settings.dry_run and device.type == "cuda" and (settings.memory_gb or settings.gpu):
        return _USABLE * GIB * (settings.memory_gb or (gpu.memory_gib if gpu else 0))
    capacity = min(GIB * (settings.memory_gb or math.inf), free_memory(device))
    return min(all_gather(_USABLE * capacity - allocated_memory(device)))


def _refuse_unsupported(config: RunConfig, plan: Plan, data: Data) -> None:
    settings = config.settings
    fell_back = settings.device == "auto" and plan.device.type == "cpu"
    if fell_back and not (data.is_sample or settings.dry_run) and (fault := unusable_gpu(0)):
        raise UserError(f"{fault}. Or pass --device cpu, which is far slower.")
    if plan.sharded and config.recipe.optimizer not in BUILT_IN_OPTIMIZERS:
        raise UserError(
            f"--fsdp would give --optimizer {config.recipe.optimizer} only a shard of each weight, and we "
            "cannot know how to gather its state. Leave out --fsdp: DDP works with any optimizer."
        )
    if getattr(settings, "quantize", None) and (settings.fsdp or not config.lora_rank):
        raise UserError("--quantize needs --lora_rank, such as 16, and does not work with --fsdp.")
    has_no_int8 = plan.dtype == torch.float16 or plan.device.type == "mps"
    if plan.int8 and (config.lora_rank or plan.sharded or has_no_int8):
        raise UserError(
            "--int8 does not work with --lora_rank, --fsdp, float16 or --device mps. "
            "To go on without it, give the run's first command again, less --int8."
        )


def _remedies(config: RunConfig, plan: Plan, budget: float) -> Iterator[str]:
    room = 0.85 * budget  # the rest is for activations

    def needs(plan: Plan, **flags: object) -> int:
        settings = SimpleNamespace(**vars(config.settings) | flags)
        return count_memory(replace(config, settings=settings), plan).on_one_rank(plan)

    if hasattr(config.settings, "lora_rank"):
        rank, alone = config.lora_rank or 16, replace(plan, sharded=False)
        if needs(alone, lora_rank=rank, quantize=None) <= room:
            yield f"LoRA, with --lora_rank {rank}"
        elif needs(alone, lora_rank=rank, quantize="nf4") <= room:
            yield f"LoRA over 4-bit weights, with --lora_rank {rank} --quantize nf4"
    ranks = 2 ** math.ceil(math.log2(needs(replace(plan, ranks=1), quantize=None) / room))
    yield f"{max(2, ranks)} such GPUs under torchrun, with --fsdp"
    yield "a smaller model"


def _describe(config: RunConfig, plan: Plan, counted: Counted, peak: int, budget: float) -> list[str]:
    shape, recipe = config.shape, config.recipe
    devices = plan.device.type
    if plan.ranks > 1:
        devices = f"{plan.ranks} x {devices}, {'FSDP' if plan.sharded else 'DDP'}"
    precision = str(plan.dtype).removeprefix("torch.") + (" with int8 products" if plan.int8 else "")
    tying = "tied" if shape.tie_word_embeddings else "untied"
    recompute = "on" if plan.recompute else "off"
    each = f"{config.sequences_per_row} x " if config.sequences_per_row > 1 else ""
    weights, gradients, optimizer = (size // (plan.ranks if plan.sharded else 1) for size in counted[1:4])
    return [
        f"model: {counted.parameters:,} parameters (dim {shape.hidden_size}, "
        f"{shape.num_hidden_layers} layers, vocabulary {shape.vocab_size:,}, {tying} embeddings)",
        f"plan: {devices}, {precision}, {recipe.optimizer}, {each}{recipe.total_batch_size} sequences of "
        f"{recipe.max_seq_len} per update, --batch_size {plan.batch_size} --recompute {recompute}",
        f"  weights {in_gib(weights)}, gradients {in_gib(gradients)}, optimizer state {in_gib(optimizer)}, "
        f"activations {in_gib(peak - weights - gradients - optimizer)}",
        f"peak memory: {in_gib(peak)} (of {in_gib(budget)} usable)",
    ]
