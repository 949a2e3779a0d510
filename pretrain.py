"""Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torch import Tensor

from cli import UserError, flag, launch
from corpus.pretraining import count_tokens, load_pretraining, shared_tokenizer
from corpus.rows import Data, assumed_data, made_up_row
from corpus.sample import SAMPLE_DIR, prepare_sample
from model import PRESETS, Llama, ModelConfig
from runtime.hardware import speed_under_hours
from runtime.plan import choose_plan, preset_for_hours, print_plan
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import RunConfig, decide
from saved_models.locate import find_tokenizer
from tokenizer.base import Tokenizer
from training.batches import MicroBatch
from training.build import build_model
from training.config import Objective
from training.distributed import process_group
from training.loss import cross_entropy_sum
from training.optimizer import build_optimizers
from training.recipe import (
    layer_parameters,
    pretraining_recipe,
    sequence_length,
    tuning_recipe,
    warmup_stable_decay,
)
from training.settings import TrainSettings
from training.shapes import (
    ASSUMED_VOCABULARY,
    DEFAULT_PRESET,
    largest_preset,
    preset_shape,
    presets_for_corpus,
    shape_flags,
)
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_DEFAULT_DATA = "data/pretrain"
_ANY_AMOUNT = 10**13  # of tokens, for a dry run that has no data


@dataclass(frozen=True, kw_only=True)
class Settings(TrainSettings):
    """Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

    SAMPLE_EPOCHS = 12
    MOST_EPOCHS = 4  # more passes gain little
    MOST_REPEATS = 4

    data_dir: tuple[str, ...] = flag("path", (), group="everyday")
    """Data folders. data/pretrain if left out, or the sample while that is absent."""
    data_weights: tuple[float, ...] = flag(default=(), group="data")
    """Each folder's share of the sequences. In proportion to their sizes if left out."""
    tokenizer: str | None = flag("path", group="data")
    """The tokenizer of a folder of bare .bin files: a file, or any name of a model. Else --init_from's."""
    dim: int | None = flag("shape", most=2**14, group="model")
    """The hidden size, in place of the preset's."""
    n_layers: int | None = flag("shape", most=128, group="model")
    """Layers, in place of the preset's."""
    n_heads: int | None = flag("shape", most=4096, group="model")
    """Attention heads, in place of the preset's."""
    n_kv_heads: int | None = flag("shape", most=4096, group="model")
    """Key-value heads: fewer than --n_heads gives grouped-query attention."""
    hidden_dim: int | None = flag("shape", most=2**16, group="model")
    """The feed-forward size. The preset's, or 8/3 of --dim, if left out."""
    tie_embeddings: Literal["auto", "on", "off"] = flag("shape", "auto", group="model")
    """Whether the output layer shares the embeddings' weights. auto: only if they dwarf the layers."""
    weight_init: Literal["auto", "plain", "tuned"] = flag("shape", "auto", group="model")
    """plain: LLaMA's usual starting weights, and one learning rate. auto: plain for a fork's optimizer.
    With tied embeddings, tuned changes only the learning rates."""


def forward_backward(model: Llama, batch: MicroBatch, scale: float) -> dict[str, Tensor]:
    """One micro-batch. The objective is here: add a term, or replace it. Each sum is logged per target.

    `scale` is one over the targets of the whole update, times the loss scale in fp16.
    """
    with autocast(model):  # mixed precision (AMP)
        loss = model(batch.inputs, batch.positions, loss=cross_entropy_sum(batch))  # a sum; no full logits
    (loss * scale).backward()
    return {"loss": loss}


def train(run: Run) -> None:
    while run.step < run.recipe.max_steps:
        # Gradient accumulation. Redone with less memory, or a lower fp16 loss scale, if need be.
        update = accumulate_gradients(run, forward_backward)
        if update.finite:  # NaN guard: a bad batch changes nothing
            clip_gradients(run.model, run.recipe.grad_clip, update.grad_norm)
            lr = warmup_stable_decay(run.step, run.recipe) * run.lr_cut  # rollbacks may have cut it
            optimizer_step(run.optimizers, lr)  # Muon and AdamW; also clears the gradients
        run.log_step(update)  # and run.step += 1, also after a skipped update
        if not run.roll_back_if_diverged(update):
            run.validate_if_due()
            run.save_if_due()


def main(flags: Settings) -> Path | None:
    """Train, and return the run's folder."""
    with process_group(flags.device):
        config = load_config(flags, "pretrain")  # new, resumed or continued: only this call knows
        config.settings = replace(config.settings, data_dir=choose_data_folders(config.settings))
        config.tokenizer = choose_tokenizer(config)
        if not config.shape:  # a saved model brings its own
            preset, reasons = choose_preset(config.settings, config.tokenizer)
            config.notes += reasons
            config.settings = replace(config.settings, preset=preset)
            config.shape = choose_shape(config.settings, config.tokenizer)  # sizes, and the context
        data = load_data(config)
        if not config.recipe:  # learning rate, batch, length and starting weights; a resumed run has its own
            choose_recipe = pretraining_recipe if config.is_from_scratch else tuning_recipe
            speed = speed_under_hours(config, data)
            config.recipe = choose_recipe(config.settings, config.shape, data, speed=speed)
        decide(config, data)  # checks a resumed run against its record, or writes a new one
        if config.finished:
            return config.settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if flags.dry_run:
            print_plan(config, plan, data)
            return config.settings.out_dir
        model = build_model(config, plan)  # a new one takes its values from `initial_weight`, in model.py
        optimizers = build_optimizers(model, config.recipe)
        chats = () if data.is_sample else ("--data", "my_chats.jsonl")  # the sample has its own
        objective = Objective(forward_backward, keep_best=True, next_command=("sft", *chats, "--init_from"))
        with start_run(config, plan, model, optimizers, data, objective) as run:  # resumes; writes final/
            train(run)
    return run.folder


def choose_data_folders(settings: Settings) -> tuple[str, ...]:
    """--data_dir, else what data_process.py makes by default, else the sample. A dry run may have none."""
    if settings.dry_run and settings.vocab_size:
        return ()
    if settings.data_dir:
        return tuple(str(Path(name)) for name in settings.data_dir)
    if Path(_DEFAULT_DATA).exists():
        return (str(Path(_DEFAULT_DATA)),)
    return () if settings.dry_run else (str(prepare_sample()),)


def choose_tokenizer(config: RunConfig) -> Tokenizer:
    """The data's, which must also be that of any saved model, and any --tokenizer."""
    settings = config.settings
    if not settings.data_dir:  # a dry run, which needs none
        return config.tokenizer
    places = []
    if saved_model := config.checkpoint or config.source:
        places.append(saved_model)
    if settings.tokenizer:
        places.append(find_tokenizer(settings.tokenizer))
    tokenizer = shared_tokenizer(_folders(settings), places)
    tokenizer.can_chat = bool(saved_model and _is_chat_model(saved_model, tokenizer))
    return tokenizer


def _is_chat_model(folder: Path, tokenizer: Tokenizer) -> bool:
    """Ours say whether they are. A published one is if it brings a chat template."""
    return tokenizer.can_chat if (folder / "chat_format.json").exists() else bool(tokenizer.chat.template)


def choose_preset(settings: Settings, tokenizer: Tokenizer | None) -> tuple[str | None, list[str]]:
    """--preset, or else the largest that there is the text and the time for; and why, for the log."""
    if settings.preset or not (settings.data_dir or settings.hours):
        return settings.preset, []
    tokens = _corpus_tokens(settings)
    if settings.hours and not (settings.dim or settings.n_layers):
        names = presets_for_corpus(tokens)
        shapes = {name: choose_shape(replace(settings, preset=name), tokenizer) for name in names}
        preset, reason = preset_for_hours(settings, shapes)
    else:
        preset, reason = largest_preset(tokens)
    return preset, [f"preset {preset}: {reason}"]


def choose_shape(settings: Settings, tokenizer: Tokenizer | None) -> ModelConfig:
    """That of a new model: the preset's, under any flags."""
    hidden_dim = settings.hidden_dim
    if settings.dim and not hidden_dim:
        hidden_dim = 32 * math.ceil(settings.dim / 12)  # 8/3 of the hidden size, in llama.cpp's blocks of 32
    flags = {
        "hidden_size": settings.dim,
        "intermediate_size": hidden_dim,
        "num_hidden_layers": settings.n_layers,
        "num_attention_heads": settings.n_heads,
        "num_key_value_heads": settings.n_kv_heads or settings.n_heads,
        "max_position_embeddings": settings.max_seq_len,  # left out: `default_context` in training/shapes.py
        "tie_word_embeddings": {"on": True, "off": False, "auto": None}[settings.tie_embeddings],
    }
    preset = settings.preset or DEFAULT_PRESET
    for name in shape_flags(settings):  # a fork's flag reaches the field of its name
        if settings.was_typed(name) or name not in PRESETS[preset]:
            flags[name] = getattr(settings, name)
    changes = {name: value for name, value in flags.items() if value is not None}
    vocab_size = tokenizer.vocab_size if tokenizer else settings.vocab_size or ASSUMED_VOCABULARY
    try:
        return preset_shape(preset, vocab_size, _corpus_tokens(settings), **changes)
    except ValueError as error:
        raise UserError(f"{error}. Change --dim, --n_heads or --n_kv_heads.") from error


def load_data(config: RunConfig) -> Data:
    settings = config.settings
    length = sequence_length(settings, config.shape)
    folders = _folders(settings)
    if not folders:
        return _assumed_data(settings, config.shape, length)
    data = load_pretraining(
        folders, settings.data_weights, config.tokenizer, length, settings.seed, config.data_version
    )
    if folders != [SAMPLE_DIR]:
        return data
    note = (
        f"this trains on the sample, as it does until data_process.py has made {_DEFAULT_DATA}. "
        "The sample is small enough to be learnt by heart, so expect a high val_loss"
    )
    return replace(data, is_sample=True, summary=[*data.summary, note])


def _assumed_data(settings: Settings, shape: ModelConfig, length: int) -> Data:
    """For a dry run: 20 tokens a parameter or, under --hours, all that there is time for."""
    tables = 1 if shape.tie_word_embeddings else 2
    parameters = layer_parameters(shape) + tables * shape.vocab_size * shape.hidden_size
    tokens = _ANY_AMOUNT if settings.hours else 20 * parameters
    return assumed_data(made_up_row(length, packed=False), count=1 + tokens // length)


def _folders(settings: Settings) -> list[Path]:
    return [Path(name) for name in settings.data_dir]


def _corpus_tokens(settings: Settings) -> int:
    return count_tokens(_folders(settings)) if settings.data_dir else _ANY_AMOUNT


if __name__ == "__main__":
    launch(main, Settings)
