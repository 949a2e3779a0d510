"""Teach a pretrained model to chat: the loss is on the assistant's tokens, in packed sequences."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from cli import UserError, flag, flags_for, launch, say
from corpus.examples import Examples
from corpus.finetuning import load_finetuning
from corpus.rows import Data, assumed_data, made_up_row
from corpus.sample import SAMPLE_CHATS, SAMPLE_PAIRS, is_sample_tokenizer, prepare_sample
from corpus.show import show_examples
from model import Llama
from runtime.hardware import speed_under_hours
from runtime.plan import choose_plan, print_plan
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import RunConfig, decide
from tokenizer.base import Tokenizer
from tokenizer.load import load_tokenizer
from training.batches import MicroBatch
from training.build import build_model
from training.config import Objective
from training.distributed import process_group
from training.loss import cross_entropy_sum
from training.optimizer import build_optimizers
from training.recipe import least_sequences, sequence_length, tuning_recipe, warmup_stable_decay
from training.settings import TrainSettings
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_ASSUMED_ROWS = 10**5  # by a dry run that has no data


@dataclass(frozen=True, kw_only=True)
class Settings(TrainSettings):
    """Teach a pretrained model to chat. Without --init_from, the newest pretraining run."""

    EPOCHS = 2
    MOST_EPOCHS = 2
    SAMPLE_EPOCHS = 25

    data: tuple[str, ...] = flag("path", (), group="everyday")
    """Files, folders or globs of instructions or chats. The sample's chats if left out."""
    data_weights: tuple[float, ...] = flag(default=(), group="data")
    """Each entry's share of the sequences. In proportion to their sizes if left out."""
    system: str | None = flag("fixed", group="everyday")
    """The system prompt of every conversation that has none. It becomes the model's default, as one that
    all the records share does."""
    encoding: tuple[str, ...] = flag(default=("utf-8",), group="data")
    """Such as gb18030, big5, cp1252 or utf-16: one for all the entries of --data, or one for each."""
    skip_bad_records: bool = flag(default=False, group="data")
    """Count a record that cannot be read, and go on."""
    show: int | None = flag("launch", most=10**9, group="data")
    """Print what is trained on and what is masked in this many conversations, of all entries, and exit."""
    lora_rank: int | None = flag("fixed", most=4096, group="everyday")
    """Train LoRA adapters of this rank, over frozen weights."""
    val_data: tuple[str, ...] = flag("path", (), group="data")
    """Your own held-out files. 2% of --data if left out."""
    prompt_field: str | None = flag(group="data")
    """The field or column that holds the prompt, where it is not recognised."""
    answer_field: str | None = flag(group="data")
    """The field or column that holds the answer."""
    quantize: Literal["nf4"] | None = flag("fixed", group="speed_and_memory")
    """With --lora_rank: hold the frozen matrices in 4 bits (QLoRA). Needs the nf4 extra."""


def forward_backward(model: Llama, batch: MicroBatch, scale: float) -> dict[str, Tensor]:
    """One micro-batch. The objective is here: add a term, or replace it. Each sum is logged per target.

    Only the answers' tokens are targets. `positions` restarts at each conversation, which keeps them apart.
    """
    with autocast(model):  # mixed precision (AMP)
        loss = model(batch.inputs, batch.positions, loss=cross_entropy_sum(batch))  # no logits for prompts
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
        config = load_config(flags, "sft", after="pretrain")  # new, resumed or continued: only this knows
        data = load_data(config)
        if data is None:  # --show has printed it
            return None
        if not config.recipe:  # learning rate, batch and length; a resumed run has its own
            speed = speed_under_hours(config, data)
            config.recipe = tuning_recipe(config.settings, config.shape, data, speed=speed)
        decide(config, data)  # checks a resumed run against its record, or writes a new one
        if config.finished:
            return config.settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if flags.dry_run:
            print_plan(config, plan, data)
            return config.settings.out_dir
        model = build_model(config, plan)  # with the weights of --init_from
        optimizers = build_optimizers(model, config.recipe)
        with start_run(config, plan, model, optimizers, data, Objective(forward_backward)) as run:
            train(run)
    return run.folder


def load_data(config: RunConfig, pairs: bool = False) -> Data | None:
    """The conversations, or DPO's `pairs` of them. Under --show, this only prints."""
    settings = config.settings
    length = sequence_length(settings, config.shape)
    if not (config.tokenizer or settings.data):  # a dry run that has neither a model nor data
        return assumed_data(made_up_row(2 * length if pairs else length, packed=True), _ASSUMED_ROWS)
    # Set here, and not in `main`, so that every script that reads chats saves the format that it taught.
    config.tokenizer = chat_tokenizer(config)

    sample = SAMPLE_PAIRS if pairs else SAMPLE_CHATS
    options: dict[str, Any] = flags_for(Examples, settings) | {
        "files": settings.data or (str(sample),),
        "tokenizer": config.tokenizer,
        "length": length,
        "lengthen": not settings.max_seq_len,
        "least_sequences": least_sequences(settings),
        "pairs": pairs,
        "version": config.data_version,
    }
    if settings.show:
        say(show_examples(Examples(**options), settings.show))
        return None
    data = load_finetuning(**options)
    if data.system and settings.system is None:
        data.summary.append(_adopt_system(config.tokenizer, data.system))
    if not settings.data:
        data.summary.append(f"no --data was given, so this trains on the sample's {sample.stem}")
        # Only the sample's own model is to learn it by heart. Any other would be the worse for that.
        data.is_sample = is_sample_tokenizer(config.tokenizer)
    return data


def _adopt_system(tokenizer: Tokenizer, system: str) -> str:
    """A model that has learnt with one system prompt answers otherwise without it. Returns a note."""
    try:
        tokenizer.set_system(system)
    except UserError:  # it spells a control token, which other runtimes would not take as text
        return "warning: the records' system prompt cannot be the model's default. Give it with each chat"
    return "every record has the same system prompt, which becomes the model's default"


def chat_tokenizer(config: RunConfig) -> Tokenizer:
    """The model's, as the tuned model will have it. A dry run that has no model takes the sample's."""
    tokenizer = config.tokenizer or load_tokenizer(prepare_sample())
    tokenizer.can_chat = True
    if config.settings.system is not None and not config.checkpoint:  # a checkpoint has it already
        tokenizer.set_system(config.settings.system)
    return tokenizer


if __name__ == "__main__":
    launch(main, Settings)
