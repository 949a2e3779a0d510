"""Teach a chat model which of two answers is better: direct preference optimization (Rafailov et al., 2023).

Shapes: P pairs in a micro-batch, whose two columns are the chosen answer and the rejected one.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor
from tyro.conf import Suppress

import sft
from cli import UserError, launch, printable
from corpus.pairs import load_pairs, show_pairs
from corpus.reader import Reader
from corpus.rows import assumed_data
from corpus.sample import SAMPLE_PAIRS
from model import Llama
from runtime.plan import choose_plan, print_plan
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import decide
from training.build import build_model
from training.config import Objective
from training.distributed import process_group
from training.optimizer import build_optimizers
from training.pairs import PairBatch, answer_log_probs, made_up_pair
from training.recipe import dpo_learning_rate, row_length, tuning_recipe, warmup_stable_decay
from training.reference import give_reference, store_reference
from training.settings import flag
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_TIE = 1e-4  # a smaller margin is rounding, as before the first update


@dataclass(frozen=True, kw_only=True)
class Settings(sft.Settings):
    """Tune a chat model on preference pairs (DPO). Without --init_from, the newest finished SFT run."""

    EPOCHS = MOST_EPOCHS = 1
    SAMPLE_EPOCHS = 5

    data: tuple[str, ...] = flag("path", ())
    """Files, folders or globs of prompts with a chosen and a rejected answer. The sample's if left out."""
    val_data: tuple[str, ...] = flag("path", ())
    """Your own held-out files. 5% of the prompts in --data if left out."""
    answer_field: Suppress[str | None] = None
    int8: bool = False
    """Refused here; for pretrain.py and sft.py."""
    beta: float = flag(default=0.1, most=10**6)
    """The higher, the closer the model stays to the reference, which is the model that it starts from."""


def log_probs(model: Llama, batch: PairBatch) -> Tensor:
    """Of each pair's answers, (P, 2). At the starting weights, these are the reference's."""
    with autocast(model):  # mixed precision (AMP)
        return model(batch.inputs, batch.positions, loss=answer_log_probs(batch))


def dpo_loss(model: Llama, batch: PairBatch, beta: float) -> dict[str, Tensor]:
    """The objective is here: add a term, or replace it. Each sum is logged per pair, also held out."""
    # The reference's were computed before the first update, so no second model is in memory.
    chosen, rejected = (beta * (log_probs(model, batch) - batch.reference)).unbind(1)  # the rewards, (P,)
    margin = chosen - rejected
    return {
        "loss": -F.logsigmoid(margin).sum(),
        "reward_accuracy": (margin > _TIE).sum(),
        "reward_margin": margin.sum(),
        "reward_chosen": chosen.sum(),
    }


def forward_backward(model: Llama, batch: PairBatch, scale: float, beta: float) -> dict[str, Tensor]:
    """One micro-batch."""
    sums = dpo_loss(model, batch, beta)
    (sums["loss"] * scale).backward()
    return sums


def train(run: Run, beta: float, nat: float) -> None:
    """`nat` is the reward of an answer that has gained one nat a token."""
    while run.step < run.recipe.max_steps:
        # Gradient accumulation. Redone with less memory, or a lower fp16 loss scale, if need be.
        update = accumulate_gradients(run, partial(forward_backward, beta=beta))
        if update.finite:  # NaN guard: a bad batch changes nothing
            clip_gradients(run.model, run.recipe.grad_clip, update.grad_norm)
            lr = warmup_stable_decay(run.step, run.recipe) * run.lr_cut  # rollbacks may have cut it
            optimizer_step(run.optimizers, lr)  # Muon and AdamW; also clears the gradients
        run.log_step(update)  # and run.step += 1, also after a skipped update
        if not run.roll_back_if_diverged(update):
            run.validate_if_due()
            run.save_if_due()
        # The loss sees only differences, so it can look well while both answers grow unlikely.
        fall = -update.terms.get("reward_chosen", 0) / nat
        if run.step == run.recipe.max_steps and fall > 1:
            run.log.say(
                f"warning: even the chosen answers have lost {fall:.1f} nats a token, so the model may "
                "now write badly. Use a lower --learning_rate, or a higher --beta."
            )


def main(flags: Settings) -> Path | None:
    """Train, and return the run's folder."""
    if flags.int8:
        raise UserError("--int8 does not work with DPO, whose reference is scored without it. Leave it out.")
    with process_group(flags.device):
        config = load_config(flags, "dpo", after="sft")  # new, resumed or continued: only this call knows
        settings, (shape, tokenizer) = config.settings, sft.base_model(config)
        files, length = settings.data or (str(SAMPLE_PAIRS),), row_length(settings, shape)
        reader = Reader(settings.encoding, settings.skip_bad_records, prompt_field=settings.prompt_field)
        lengthen = settings.max_seq_len is None
        if tokenizer and settings.show:
            print(printable(show_pairs(files, tokenizer, length, settings.show, reader, lengthen=lengthen)))
            return None
        data, answer_tokens = assumed_data(made_up_pair(length), sft.ASSUMED_ROWS), 1.0  # for a dry run
        if tokenizer:
            options = {
                "weights": settings.data_weights,
                "lengthen": lengthen,
                "version": config.record["revision"],
            }
            data, answer_tokens = load_pairs(
                files, settings.val_data, tokenizer, length, settings.seed, reader, **options
            )
        if tokenizer and not settings.data:
            data = replace(data, is_sample=True)
            data.summary.append("no --data was given, so this trains on the sample's pairs")

        settings = replace(settings, max_seq_len=data.length or length)
        recipe = config.recipe or tuning_recipe(
            settings, shape, data, dpo_learning_rate(shape, bool(settings.lora_rank))
        )
        config = decide(config, data, settings=settings, shape=shape, recipe=recipe, tokenizer=tokenizer)
        if config.finished:
            return settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if settings.dry_run:
            print_plan(config, plan, data, scoring_passes=1)
            return settings.out_dir
        model = build_model(config, plan)
        optimizers = build_optimizers(model, config.recipe)
        reference = give_reference(config, plan, model, data, log_probs)
        nat = settings.beta * answer_tokens
        objective = Objective(
            partial(forward_backward, beta=settings.beta),
            evaluate=partial(dpo_loss, beta=settings.beta),
            loss_unit=max(3.0, nat / 4),  # a pair's loss swings more, the longer its answers are
        )
        with start_run(config, plan, model, optimizers, data, objective) as run:
            store_reference(run.folder, reference)
            train(run, settings.beta, nat)
    return run.folder


if __name__ == "__main__":
    launch(main, Settings)
