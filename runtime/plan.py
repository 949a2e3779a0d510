"""Choose the device, the precision and a micro-batch that fits; and print the plan for --dry_run."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import torch

from cli import UserError, say
from corpus.rows import Data, assumed_data, made_up_row
from model import HAS_VARLEN, ModelConfig
from runtime.hardware import target_hardware, tokens_per_second
from runtime.intervals import choose_intervals
from runtime.logger import duration
from runtime.memory import Counted, count_memory, in_gib, planned_peak
from runtime.run_config import RunConfig
from training.config import Plan, TrainConfig
from training.devices import GIB, allocated_memory, free_memory, unusable_gpu
from training.distributed import all_gather
from training.recipe import BUILT_IN_OPTIMIZERS, layer_parameters, pretraining_recipe, sequence_length
from training.settings import TrainSettings

_USABLE = 20 / 24  # of a GPU's memory, for live tensors. The driver and fragmentation need the rest.
_CHECKPOINTING = {"auto": (False, True), "on": (True,), "off": (False,)}  # to try, in this order
_MOST_CHECKPOINTS = 7  # the last three, the best, the last healthy, the one before the decay, and a new one
_LEAST_TOKENS = 10  # for each layer weight, that --hours must have time for to choose a preset
_WORTH_COMPILING = 120  # seconds of training; a shorter run would spend longer in the compiler than it saves
_LEAST_UPDATE_SECONDS = 0.02  # on a GPU, where a tiny model's time goes into launching kernels
_USEFUL_CPU_TOKENS = 2048  # in a micro-batch; a larger one is no faster
_USEFUL_GPU_TOKENS = 32_768


def choose_plan(config: RunConfig, data: Data) -> Plan:
    """The device, the precision, and the micro-batch: --batch_size, or else the best that fits."""
    settings = config.settings
    base = replace(_base_plan(settings, config.shape), compile=_should_compile(config))
    _refuse_unsupported(config, base, data)
    counted = count_memory(config, base)
    budget = _memory_budget(settings)
    # Only what is counted may refuse a run. If the formula for activations is wrong, an update is redone.
    if counted.on_one_rank(base) > budget:
        remedies = "; or ".join(_remedies(config, base, budget))
        raise UserError(
            f"this does not fit in {in_gib(budget)}: weights, gradients and optimizer state alone take "
            f"{in_gib(counted.on_one_rank(base))}. What should: {remedies}."
        )

    def peak(plan: Plan) -> int:
        return planned_peak(config, plan, counted, packed)

    packed = data.train[0].positions is not None
    rows_per_rank = math.ceil(config.recipe.total_batch_size / base.ranks)
    tries = product(_CHECKPOINTING[settings.recompute], _micro_batch_sizes(config, base, rows_per_rank))
    plans = [replace(base, batch_size=size, recompute=recompute) for recompute, size in tries]
    fitting = [plan for plan in plans if peak(plan) <= budget]
    plan = fitting[0] if fitting else min(plans, key=peak)

    notes = []
    if settings.fsdp and base.ranks == 1:
        notes.append("--fsdp has no effect on one rank")
    if settings.batch_size and settings.batch_size > rows_per_rank:
        cut = "is planned as given, but a real run cuts it" if settings.dry_run else "is cut"
        notes.append(
            f"--batch_size {cut} to {rows_per_rank}, all that one update needs; see --total_batch_size"
        )
    if not fitting:
        notes.append("this may not fit; a GPU that runs out of memory redoes the update with less")
    return replace(plan, summary=(*notes, *_describe(config, plan, counted, peak(plan), budget)))


def _micro_batch_sizes(config: RunConfig, plan: Plan, rows_per_rank: int) -> list[int]:
    """Those to try, the best first."""
    if typed := config.settings.batch_size:
        return [typed if config.settings.dry_run else min(typed, rows_per_rank)]
    last_launch = config.record.get("micro_batch")
    useful_tokens = _USEFUL_CPU_TOKENS if plan.device.type == "cpu" else _USEFUL_GPU_TOKENS
    useful = max(1, useful_tokens // config.recipe.row_tokens)
    most = min(rows_per_rank, last_launch or useful)

    # For each number of passes, the smallest micro-batch that gets through an update in so many.
    passes = {math.ceil(rows_per_rank / size) for size in range(1, most + 1)}
    sizes = sorted((math.ceil(rows_per_rank / count) for count in passes), reverse=True)
    if last_launch:  # a resumed run keeps its own while that fits, and so rounds as it did
        return [most, *sizes]
    # Equal micro-batches compile once, which is worth up to half the size.
    return sorted(sizes, key=lambda size: size if rows_per_rank % size == 0 else size / 2, reverse=True)


def preset_for_hours(settings: TrainSettings, shapes: dict[str, ModelConfig]) -> tuple[str, str]:
    """The largest of `shapes`, given smallest first, that there is time to train and that fits; and why."""
    seconds = 3600 * (settings.hours or 0)
    reason = "a larger one needs more text"
    smallest, *larger = shapes
    for name in reversed(larger):
        shape = shapes[name]
        tokens = seconds * tokens_per_second(settings, shape, sequence_length(settings, shape))
        if tokens < _LEAST_TOKENS * layer_parameters(shape):
            reason = f"too little time to give {name} {_LEAST_TOKENS} tokens for each weight of its layers"
        elif _least_memory(settings, shape) > _memory_budget(settings):
            reason = f"the next size, {name}, does not fit in memory"
        else:
            return name, reason
    return smallest, reason


def _least_memory(settings: TrainSettings, shape: ModelConfig) -> int:
    """For pretraining one sequence at a time, of a large batch, with gradient checkpointing."""
    data = assumed_data(made_up_row(sequence_length(settings, shape), packed=False), count=1)
    recipe = pretraining_recipe(replace(settings, total_batch_size=2**20), shape, data)
    config = TrainConfig(settings, shape, recipe)
    plan = replace(_base_plan(settings, shape), recompute=True)
    return planned_peak(config, plan, count_memory(config, plan), packed=False)


def print_plan(config: RunConfig, plan: Plan, data: Data, scoring_passes: int = 0) -> None:
    """`scoring_passes` are forward passes over all the data, before the first update."""
    settings = config.settings
    recipe = config.recipe
    updates = recipe.max_steps - config.first_step
    tokens = updates * recipe.update_tokens
    intervals = choose_intervals(config, data)

    counted = count_memory(config, plan)
    checkpoint = counted.gradients + counted.optimizer  # the trained weights are as large as their gradients
    final = 4 * counted.parameters

    # In tokens of plain training, of which the forward pass is a third. Gradient checkpointing repeats it.
    work = tokens * (4 / 3 if plan.recompute else 1)
    work += scoring_passes * len(data.train) * recipe.row_tokens / 2  # not compiled, so more than a third
    seconds = work / tokens_per_second(settings, config.shape, recipe.max_seq_len)
    if settings.hours:
        seconds = min(seconds, 3600 * settings.hours)
    hardware = target_hardware(settings)
    name = hardware.gpu.name if hardware.gpu else plan.device.type
    say(
        *data.summary,
        *config.notes,
        *plan.summary,
        f"length: {updates:,} updates, {tokens:,} tokens, peak learning rate {recipe.learning_rate:g}",
        f"validating every {intervals.eval_interval:,} updates and saving every {intervals.save_interval:,}",
        f"disk: {in_gib(checkpoint)} a checkpoint; "
        f"at most {in_gib(_MOST_CHECKPOINTS * checkpoint + final)} in all",
        f"time: {duration(seconds)}, an estimate for "
        f"{plan.ranks} x {name} at {hardware.utilisation:.0%} of its peak",
    )


def _base_plan(settings: TrainSettings, shape: ModelConfig) -> Plan:
    hardware = target_hardware(settings)
    return Plan(
        hardware.device,
        hardware.dtype,
        batch_size=1,
        sharded=settings.fsdp and hardware.ranks > 1,
        ranks=hardware.ranks,
        varlen=HAS_VARLEN and hardware.runs_flash(shape.head_dim),
        int8=settings.int8,
    )


def _should_compile(config: RunConfig) -> bool:
    """By the whole run, and not by what is left of it, so that a resumed run rounds as it did."""
    settings = config.settings
    recipe = config.recipe
    if settings.compile != "auto":
        return settings.compile == "on"
    if target_hardware(settings).device.type != "cuda":
        return False
    update_seconds = recipe.update_tokens / tokens_per_second(settings, config.shape, recipe.max_seq_len)
    seconds = (recipe.max_steps - config.first_step) * max(update_seconds, _LEAST_UPDATE_SECONDS)
    if settings.hours:
        seconds = min(seconds, 3600 * settings.hours)
    return seconds > _WORTH_COMPILING


def _memory_budget(settings: TrainSettings) -> float:
    """The bytes that a run's live tensors may take, on the rank that has the fewest."""
    hardware = target_hardware(settings)
    if settings.dry_run and hardware.device.type == "cuda":  # a GPU that is named need not be here
        if settings.memory_gb:
            return _USABLE * GIB * settings.memory_gb
        if settings.gpu and hardware.gpu:
            return _USABLE * GIB * hardware.gpu.memory_gib
    capacity = min(GIB * (settings.memory_gb or math.inf), free_memory(hardware.device))
    return min(all_gather(_USABLE * capacity - allocated_memory(hardware.device)))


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
        settings = SimpleNamespace(**vars(config.settings) | flags)  # not every script has these flags
        return count_memory(replace(config, settings=settings), plan).on_one_rank(plan)

    if hasattr(config.settings, "lora_rank"):
        rank = config.lora_rank or 16
        alone = replace(plan, sharded=False)
        if needs(alone, lora_rank=rank, quantize=None) <= room:
            yield f"LoRA, with --lora_rank {rank}"
        elif needs(alone, lora_rank=rank, quantize="nf4") <= room:
            yield f"LoRA over 4-bit weights, with --lora_rank {rank} --quantize nf4"
    whole = needs(replace(plan, ranks=1), quantize=None)
    ranks = 2 ** math.ceil(math.log2(whole / room))
    yield f"{max(2, ranks)} such GPUs under torchrun, with --fsdp"
    yield "a smaller model"


def _describe(config: RunConfig, plan: Plan, counted: Counted, peak: int, budget: float) -> list[str]:
    shape = config.shape
    recipe = config.recipe
    devices = plan.device.type
    if plan.ranks > 1:
        devices = f"{plan.ranks} x {devices}, {'FSDP' if plan.sharded else 'DDP'}"
    precision = str(plan.dtype).removeprefix("torch.") + (" with int8 products" if plan.int8 else "")
    tying = "tied" if shape.tie_word_embeddings else "untied"
    recompute = "on" if plan.recompute else "off"
    each = f"{recipe.sequences_per_row} x " if recipe.sequences_per_row > 1 else ""
    shards = plan.ranks if plan.sharded else 1
    weights = counted.weights // shards
    gradients = counted.gradients // shards
    optimizer = counted.optimizer // shards
    return [
        f"model: {counted.parameters:,} parameters (dim {shape.hidden_size}, "
        f"{shape.num_hidden_layers} layers, vocabulary {shape.vocab_size:,}, {tying} embeddings)",
        f"plan: {devices}, {precision}, {recipe.optimizer}, {each}{recipe.total_batch_size} sequences of "
        f"{recipe.max_seq_len} per update, --batch_size {plan.batch_size} --recompute {recompute}",
        f"  weights {in_gib(weights)}, gradients {in_gib(gradients)}, optimizer state {in_gib(optimizer)}, "
        f"activations {in_gib(peak - weights - gradients - optimizer)}",
        f"peak memory: {in_gib(peak)} (of {in_gib(budget)} usable)",
    ]
