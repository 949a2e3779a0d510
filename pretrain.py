"""Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from cli import UserError, flag, launch
from corpus.pretraining import count_tokens, load_pretraining, shared_tokenizer
from corpus.rows import Data, assumed_data, made_up_row
from corpus.sample import SAMPLE_DIR, prepare_sample
from model import PRESETS, Llama, ModelConfig
from runtime.plan import choose_plan, preset_for_hours, print_plan
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import decide
from saved_models.locate import find_tokenizer
from training.batches import MicroBatch
from training.build import build_model
from training.config import Objective, RunConfig
from training.distributed import process_group
from training.loss import cross_entropy_sum
from training.optimizer import build_optimizers
from training.recipe import (
    layer_parameters,
    least_context,
    least_text,
    pretraining_recipe,
    row_length,
    should_tie,
    tuning_recipe,
    warmup_stable_decay,
)
from training.settings import TrainSettings
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_DEFAULT_DATA = "data/pretrain"
# A dry run that has no data assumes this vocabulary, and 20 tokens a parameter or, with --hours, any amount.
_ASSUMED_VOCABULARY = 32_000
_ANY_AMOUNT = 10**13


@dataclass(frozen=True, kw_only=True)
class Settings(TrainSettings):
    """Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

    SAMPLE_EPOCHS = 12
    MOST_EPOCHS = 4  # more passes gain little

    data_dir: tuple[str, ...] = flag("path", ())
    """Data folders. data/pretrain if left out, or the sample while that is absent."""
    data_weights: tuple[float, ...] = ()
    """Each folder's share of the sequences. In proportion to their sizes if left out."""
    tokenizer: str | None = flag("path")
    """The tokenizer of a folder of bare .bin files: a file, or any name of a model. Else --init_from's."""
    dim: int | None = flag("shape", most=2**14)
    """The hidden size, in place of the preset's."""
    n_layers: int | None = flag("shape", most=128)
    """Layers, in place of the preset's."""
    n_heads: int | None = flag("shape", most=4096)
    """Attention heads, in place of the preset's."""
    n_kv_heads: int | None = flag("shape", most=4096)
    """Key-value heads: fewer than --n_heads gives grouped-query attention."""
    hidden_dim: int | None = flag("shape", most=2**16)
    """The feed-forward size. The preset's, or 8/3 of --dim, if left out."""
    tie_embeddings: Literal["auto", "on", "off"] = flag("shape", "auto")
    """Whether the output layer shares the embeddings' weights. auto: only if they dwarf the layers."""
    weight_init: Literal["auto", "plain", "tuned"] = flag("shape", "auto")
    """plain: LLaMA's usual starting weights, and one learning rate. auto: plain for a fork's optimizer."""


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
        config.settings = replace(config.settings, data_dir=_data_folders(config.settings))
        data = _load_data(config)
        default_recipe = tuning_recipe if config.source else pretraining_recipe
        config.recipe = config.recipe or default_recipe(config.settings, config.shape, data)
        decide(config, data)
        if config.finished:
            return config.settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if flags.dry_run:
            print_plan(config, plan, data)
            return config.settings.out_dir
        model = build_model(config, plan)
        optimizers = build_optimizers(model, config.recipe)
        objective = Objective(forward_backward, keep_best=True, next_command=("sft", "--init_from"))
        with start_run(config, plan, model, optimizers, data, objective) as run:  # resumes; writes final/
            train(run)
    return run.folder


def _data_folders(settings: Settings) -> tuple[str, ...]:
    """A dry run may go without any."""
    named = settings.data_dir or ((_DEFAULT_DATA,) if Path(_DEFAULT_DATA).exists() else ())
    if settings.dry_run and (settings.vocab_size or not named):
        return ()
    return tuple(str(Path(name)) for name in named) or (str(prepare_sample()),)


def _load_data(config: RunConfig) -> Data:
    """Also gives `config` its tokenizer and, unless a saved model brings one, a shape that suits the data."""
    settings, model = config.settings, config.checkpoint or config.source
    folders, vocab_size, notes = [Path(name) for name in settings.data_dir], settings.vocab_size, []
    if folders:
        named = [find_tokenizer(settings.tokenizer)] if settings.tokenizer else []
        tokenizer = config.tokenizer = shared_tokenizer(folders, [model, *named] if model else named)
        tokenizer.can_chat = False
        vocab_size = tokenizer.vocab_size
    if not (config.shape or settings.preset) and (folders or settings.hours):
        preset, reason = _choose_preset(settings, vocab_size)
        config.settings = replace(settings, preset=preset)
        notes.append(f"preset {preset}: {reason}")
    shape = config.shape = config.shape or model_config(config.settings, vocab_size)
    length, version = row_length(settings, shape), config.record["revision"]
    if folders:
        data = load_pretraining(folders, settings.data_weights, tokenizer, length, settings.seed, version)
    else:
        embeddings = shape.vocab_size * shape.hidden_size * (1 if shape.tie_word_embeddings else 2)
        tokens = _ANY_AMOUNT if settings.hours else 20 * (layer_parameters(shape) + embeddings)
        data = assumed_data(made_up_row(length, packed=False), 1 + tokens // length)
    if folders == [SAMPLE_DIR]:
        data.is_sample = True
        data.summary.append(
            f"this trains on the sample, as it does until data_process.py has made {_DEFAULT_DATA}. "
            "The sample is small enough to be learnt by heart, so expect a high val_loss"
        )
    data.summary += notes
    return data


def _choose_preset(settings: Settings, vocab_size: int | None) -> tuple[str, str]:
    """The largest that the text can feed, up to base or as far as --hours allows; and the reason."""
    tokens = _corpus_tokens(settings)
    fed = [name for name in PRESETS if tokens >= least_text(name)]
    if settings.hours and not (settings.dim or settings.n_layers):
        shapes = {name: model_config(replace(settings, preset=name), vocab_size) for name in fed}
        return preset_for_hours(settings, shapes)
    if "base" in fed:
        return "base", f"the corpus has {tokens:,} tokens, and larger sizes are chosen only by --hours"
    larger = list(PRESETS)[len(fed)]
    needs = f"the next size, {larger}, needs {least_text(larger):,}"
    return fed[-1], f"the corpus has {tokens:,} tokens, and {needs}"


def _corpus_tokens(settings: Settings) -> int:
    return count_tokens([Path(name) for name in settings.data_dir]) if settings.data_dir else _ANY_AMOUNT


def model_config(settings: Settings, vocab_size: int | None) -> ModelConfig:
    """The shape of a new model: the preset's, under any flags."""
    hidden_dim = settings.hidden_dim
    if settings.dim and not hidden_dim:
        hidden_dim = 32 * math.ceil(settings.dim / 12)  # 8/3 of the hidden size, in llama.cpp's blocks of 32
    flags = {
        "hidden_size": settings.dim,
        "intermediate_size": hidden_dim,
        "num_hidden_layers": settings.n_layers,
        "num_attention_heads": settings.n_heads,
        "num_key_value_heads": settings.n_kv_heads or settings.n_heads,
    }
    typed: dict[str, Any] = {name: value for name, value in flags.items() if value}
    try:
        shape = ModelConfig(vocab_size or _ASSUMED_VOCABULARY, **PRESETS[settings.preset or "base"] | typed)
    except ValueError as error:
        raise UserError(f"{error}. Change --dim, --n_heads or --n_kv_heads.") from error
    tied = {"on": True, "off": False, "auto": should_tie(shape)}[settings.tie_embeddings]
    usual = max(least_context(_corpus_tokens(settings)), row_length(settings, shape))
    return replace(shape, tie_word_embeddings=tied, max_position_embeddings=settings.max_seq_len or usual)


if __name__ == "__main__":
    launch(main, Settings)
