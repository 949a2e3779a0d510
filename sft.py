"""Teach a pretrained model to chat: the loss is on the assistant's tokens, in packed sequences."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torch import Tensor

import pretrain
from cli import flag, flags_for, launch, say
from corpus.examples import Examples
from corpus.finetuning import load_finetuning
from corpus.rows import Data, assumed_data, made_up_row
from corpus.sample import SAMPLE_CHATS, SAMPLE_PAIRS, prepare_sample
from model import Llama
from runtime.plan import choose_plan, print_plan
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import decide
from tokenizer.load import load_tokenizer
from training.batches import MicroBatch
from training.build import build_model
from training.config import Objective, RunConfig
from training.distributed import process_group
from training.loss import cross_entropy_sum
from training.optimizer import build_optimizers
from training.recipe import row_length, tuning_recipe, warmup_stable_decay
from training.settings import TrainSettings
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_ASSUMED_ROWS = 10**5  # by a dry run that has no data


@dataclass(frozen=True, kw_only=True)
class Settings(TrainSettings):
    """Teach a pretrained model to chat. Without --init_from, the newest finished pretraining run."""

    EPOCHS = MOST_EPOCHS = 2
    SAMPLE_EPOCHS = 25

    data: tuple[str, ...] = flag("path", ())
    """Files, folders or globs of instructions or chats. The sample's chats if left out."""
    data_weights: tuple[float, ...] = ()
    """Each entry's share of the sequences. In proportion to their sizes if left out."""
    system: str | None = flag("fixed")
    """The system prompt of every conversation that has none. It becomes the model's default."""
    encoding: str = "utf-8"
    """Of the text files, such as gb18030."""
    skip_bad_records: bool = False
    """Count a record that cannot be read, and go on."""
    show: int | None = flag("launch", most=10**9)
    """Print what is trained on and what is masked in this many conversations, and exit."""
    lora_rank: int | None = flag("fixed", most=4096)
    """Train LoRA adapters of this rank, over frozen weights."""
    val_data: tuple[str, ...] = flag("path", ())
    """Your own held-out files. 2% of --data if left out."""
    prompt_field: str | None = None
    """The field or column that holds the prompt, where it is not recognised."""
    answer_field: str | None = None
    """The field or column that holds the answer."""
    quantize: Literal["nf4"] | None = flag("fixed")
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
        if (data := load_data(config)) is None:
            return None
        config.recipe = config.recipe or tuning_recipe(config.settings, config.shape, data)
        decide(config, data)
        if config.finished:
            return config.settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if flags.dry_run:
            print_plan(config, plan, data)
            return config.settings.out_dir
        model = build_model(config, plan)
        optimizers = build_optimizers(model, config.recipe)
        with start_run(config, plan, model, optimizers, data, Objective(forward_backward)) as run:
            train(run)
    return run.folder


def load_data(config: RunConfig, pairs: bool = False) -> Data | None:
    """Also gives `config` its sequence length and its chat format. Under --show, this only prints."""
    settings = config.settings
    if not config.shape:  # a dry run may have no model. It plans for pretrain.py's, on the sample's tokenizer
        config.shape = pretrain.model_config(pretrain.Settings(preset=settings.preset), settings.vocab_size)
    config.shape = replace(config.shape, vocab_size=settings.vocab_size or config.shape.vocab_size)
    length = row_length(settings, config.shape)
    if not (config.tokenizer or settings.data):
        return assumed_data(made_up_row(2 * length if pairs else length, packed=True), _ASSUMED_ROWS)
    tokenizer = config.tokenizer = config.tokenizer or load_tokenizer(prepare_sample())
    tokenizer.can_chat = True
    if settings.system is not None and not config.checkpoint:  # a checkpoint has it already
        tokenizer.set_system(settings.system)

    files = settings.data or (str(SAMPLE_PAIRS if pairs else SAMPLE_CHATS),)
    reading = flags_for(Examples, settings)
    reading.update(files=files, tokenizer=tokenizer, length=length, lengthen=not settings.max_seq_len)
    reading.update(pairs=pairs, version=config.record["revision"])
    if settings.show:
        say(Examples(**reading).show(settings.show))
        return None
    data = load_finetuning(**reading)
    config.settings = replace(settings, max_seq_len=data.length)
    if not settings.data:
        data.is_sample = True
        data.summary.append(f"no --data was given, so this trains on the sample's {Path(files[0]).stem}")
    return data


if __name__ == "__main__":
    launch(main, Settings)
