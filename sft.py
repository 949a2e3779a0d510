"""Teach a pretrained model to chat: the loss is on the assistant's tokens, in packed rows."""

from dataclasses import dataclass, replace

from cli import UserError, launch
from corpus.finetuning import load_finetuning, show_conversations
from corpus.sample import SAMPLE_CHATS
from model import PRESETS, ModelConfig
from tokenizer.codec import load_tokenizer
from training.batches import Loader
from training.distributed import process_group
from training.fit import fit
from training.guard import advance, find_divergence
from training.learner import Blueprint, Learner, build_learner
from training.locate import find_model, list_runs
from training.model_config import check_vocabulary, read_config
from training.recipe import choose_recipe, row_length
from training.record import new_record, recall
from training.run import Run, already_finished, open_run, refuse_if_live
from training.settings import TrainSettings
from training.step import train_step, validate

_EPOCHS = 2
_SAMPLE_EPOCHS = 25  # the sample is there to be learnt by heart


@dataclass(frozen=True)
class Settings(TrainSettings):
    """Teach a pretrained model to chat. Without --init_from, the newest finished pretraining run."""

    data: tuple[str, ...] = ()
    """Files, folders or globs of instructions or chats. The sample's chats if left out."""
    encoding: str = "utf-8"
    """Of the text files, such as gb18030."""
    skip_bad_records: bool = False
    """Count a record that cannot be read, and go on."""
    show: int | None = None
    """Print what is trained on and what is masked in this many conversations, and exit."""
    lora_rank: int | None = None
    """Train adapters of this rank, over frozen weights."""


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
    run.finish(learner, "chat", "--model")


def _blueprint(settings: Settings, config: ModelConfig, rows: int) -> Blueprint:
    stage = "lora" if settings.lora_rank else "tune"
    recipe = choose_recipe(settings, stage, config, rows, _EPOCHS if settings.data else _SAMPLE_EPOCHS)
    config = replace(config, max_position_embeddings=max(recipe.max_seq_len, config.max_position_embeddings))
    return Blueprint(config, recipe, settings.seed, packed=True, lora_rank=settings.lora_rank)


def _planned_config(settings: Settings) -> ModelConfig:
    """For a dry run: the preset, or the model that a real run would take, or else base."""
    if settings.preset or not (settings.init_from or list_runs("pretrain", finished=True)):
        config = ModelConfig(vocab_size=32_000, **PRESETS[settings.preset or "base"])
    else:
        config = read_config(find_model(settings.init_from, "pretrain", download_weights=False))
    return replace(config, vocab_size=settings.vocab_size or config.vocab_size)


def _fine_tune(given: Settings) -> None:
    settings = recall(given, "sft")
    refuse_if_live(settings.out_dir)
    if settings.preset and not settings.dry_run:
        raise UserError("--preset goes with --dry_run here. A real run takes its shape from --init_from.")
    if settings.dry_run:
        print(*fit(settings, _blueprint(settings, _planned_config(settings), rows=10**5))[1], sep="\n")
        return

    source = find_model(settings.init_from, "pretrain")
    config, tokenizer = read_config(source), load_tokenizer(source)
    check_vocabulary(config, tokenizer, source)
    files, length = settings.data or (str(SAMPLE_CHATS),), row_length(settings, config)
    if settings.show:
        print(
            show_conversations(
                files, tokenizer, length, settings.show, settings.encoding, settings.skip_bad_records
            )
        )
        return
    data = load_finetuning(
        files, tokenizer, length, settings.seed, settings.encoding, settings.skip_bad_records
    )
    lines = [] if settings.data else ["no --data was given, so this trains on the sample's chats"]

    blueprint = replace(_blueprint(settings, config, len(data.train)), source=source)
    settings = replace(settings, init_from=str(source))
    record = new_record("sft", given, settings, blueprint, data.fingerprint)
    if already_finished(settings):
        return
    plan, memory_lines = fit(settings, blueprint, record["micro_batch"])
    with open_run(
        settings, record, data, tokenizer, [*lines, f"starting from {source}", *memory_lines]
    ) as run:
        _train(settings, run, build_learner(blueprint, plan))


def main(settings: Settings) -> None:
    with process_group(settings.device):
        _fine_tune(settings)


if __name__ == "__main__":
    launch(main, Settings)
