"""Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cli import UserError, command, launch
from corpus.pretraining import count_tokens, load_pretraining
from corpus.sample import SAMPLE_DIR, prepare_sample
from model import PRESETS, ModelConfig
from tokenizer.codec import Tokenizer, load_tokenizer
from training.batches import Loader
from training.distributed import process_group
from training.fit import fit
from training.guard import advance, find_divergence
from training.learner import Blueprint, Learner, build_learner
from training.locate import find_model
from training.model_config import check_vocabulary, read_config
from training.recipe import choose_preset, choose_recipe, row_length
from training.record import new_record, recall
from training.run import Run, already_finished, open_run, refuse_if_live
from training.settings import TrainSettings
from training.step import train_step, validate

_DEFAULT_DATA = "data/pretrain"
_SAMPLE_EPOCHS = 12


@dataclass(frozen=True)
class Settings(TrainSettings):
    """Pretrain a LLaMA on the token shards that data_process.py wrote, or on the shipped sample."""

    data_dir: tuple[str, ...] = ()
    """Data folders. data/pretrain if left out, or the sample while that is absent."""
    data_weights: tuple[float, ...] = ()
    """Each folder's share of the rows. In proportion to their sizes if left out."""
    tokenizer: str | None = None
    """The tokenizer of a folder of bare .bin files."""
    dim: int | None = None
    """The model's width, in place of the preset's."""
    n_layers: int | None = None
    """Blocks, in place of the preset's."""
    n_heads: int | None = None
    """Attention heads, in place of the preset's."""
    n_kv_heads: int | None = None
    """Key-value heads: fewer than --n_heads gives grouped-query attention."""


def _train(settings: Settings, run: Run, learner: Learner) -> None:
    recipe, data = learner.blueprint.recipe, run.data
    loader = Loader(data.train, recipe.total_batch_size, learner.plan.device)
    progress = run.restore(learner)
    while progress.step < recipe.max_steps:
        rate = recipe.rate_at(progress.step) * progress.rate_factor
        result = train_step(learner, loader, progress.position, rate)
        advance(progress, result, recipe.total_batch_size)
        run.log_update(learner, progress, result)
        if cause := find_divergence(progress, result, learner, data.train):
            progress = run.roll_back(learner, progress, cause)
            continue
        last = progress.step == recipe.max_steps
        if last or progress.step % settings.eval_interval == 0:
            run.log_validation(progress, validate(learner, data.validation))
        if last or progress.step % settings.save_interval == 0:
            run.save(learner, progress, may_roll_back_to=True)
        run.save_if_needed(learner, progress)
    run.finish(learner, "sft", "--init_from")


def _shape_flags(settings: Settings) -> dict[str, Any]:
    flags = {
        "hidden_size": settings.dim,
        "num_hidden_layers": settings.n_layers,
        "num_attention_heads": settings.n_heads,
        "num_key_value_heads": settings.n_kv_heads,
    }
    return {name: value for name, value in flags.items() if value}


def _model_config(settings: Settings, source: Path | None) -> ModelConfig:
    """A new model's vocabulary is a stand-in here, until the tokenizer is known."""
    if source:
        if settings.preset or _shape_flags(settings):
            raise UserError(
                "--init_from brings its own shape. Leave out --preset, --dim, --n_layers and the heads."
            )
        return read_config(source)
    shape = PRESETS[settings.preset or "base"] | _shape_flags(settings)
    if settings.dim:
        shape["intermediate_size"] = (
            -(-settings.dim // 12) * 32
        )  # 8/3 of the width, in llama.cpp's blocks of 32
    if settings.n_heads and not settings.n_kv_heads:
        shape["num_key_value_heads"] = settings.n_heads
    try:
        return ModelConfig(vocab_size=settings.vocab_size or 32_000, **shape)
    except ValueError as error:
        raise UserError(f"{error}. Change --dim, --n_heads or --n_kv_heads.") from error


def _same_tokenizer(source: Path, tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """The model's own, which also carries its chat format."""
    own = load_tokenizer(source)
    if own.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{folder} was made with another tokenizer than {source}'s. "
            f"Prepare it again: {command('data_process')} ... --tokenizer {source}"
        )
    return own


def _pretrain(given: Settings) -> None:
    settings, lines = recall(given, "pretrain"), []
    refuse_if_live(settings.out_dir)
    source = find_model(settings.init_from, None, not settings.dry_run) if settings.init_from else None
    config, stage = _model_config(settings, source), "tune" if source else "pretrain"
    names = settings.data_dir or ((_DEFAULT_DATA,) if Path(_DEFAULT_DATA).exists() else ())
    if settings.dry_run and (settings.vocab_size or not names):  # plan for a large corpus
        recipe = choose_recipe(settings, stage, config, rows=10**7, epochs=1)
        print(*fit(settings, Blueprint(config, recipe))[1], sep="\n")
        return

    folders = [Path(name) for name in names] or [prepare_sample()]
    if not names:
        lines.append(f"{_DEFAULT_DATA} is absent (data_process.py makes it), so this trains on the sample")
    if folders == [SAMPLE_DIR]:
        lines.append("the sample is small enough to be learnt by heart, so expect a high val_loss")
    if source is None and settings.preset is None:
        preset, reason = choose_preset(count_tokens(folders))
        lines.append(f"preset {preset}: {reason}")
        settings = replace(settings, preset=preset)
        config = _model_config(settings, source)
    length = row_length(settings, config)
    bare_tokenizer = Path(settings.tokenizer) if settings.tokenizer else None
    data, tokenizer = load_pretraining(
        folders, settings.data_weights or None, bare_tokenizer, length, settings.seed
    )
    if source:
        tokenizer = _same_tokenizer(source, tokenizer, folders[0])
        check_vocabulary(config, tokenizer, source)
        config = replace(config, max_position_embeddings=max(length, config.max_position_embeddings))
    else:
        config = replace(config, vocab_size=tokenizer.vocab_size, max_position_embeddings=length)

    recipe = choose_recipe(settings, stage, config, len(data.train), epochs=1 if names else _SAMPLE_EPOCHS)
    repeats = data.train.repeats(recipe.max_steps * recipe.total_batch_size)  # type: ignore[attr-defined]
    lines += [f"{name} will be read {times:.2f} times" for name, times in repeats.items()]
    blueprint = Blueprint(config, recipe, settings.seed, source)
    if settings.dry_run:
        print(*lines, *fit(settings, blueprint)[1], sep="\n")
        return
    settings = replace(settings, data_dir=tuple(map(str, folders)), init_from=str(source) if source else None)
    record = new_record("pretrain", given, settings, blueprint, data.fingerprint)
    if already_finished(settings):
        return
    plan, memory_lines = fit(settings, blueprint, record["micro_batch"])
    with open_run(settings, record, data, tokenizer, lines + memory_lines) as run:
        _train(settings, run, build_learner(blueprint, plan))


def main(settings: Settings) -> None:
    with process_group(settings.device):
        _pretrain(settings)


if __name__ == "__main__":
    launch(main, Settings)
