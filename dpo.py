"""Teach a chat model which of two answers is better: direct preference optimization (Rafailov et al., 2023).

Shapes: P pairs in a micro-batch, whose two columns are the chosen answer and the rejected one.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor
from tyro.conf import Suppress

import sft
from cli import UserError, flag, launch
from model import Llama
from runtime.hardware import speed_under_hours
from runtime.plan import choose_plan, print_plan
from runtime.reference import give_reference, store_reference
from runtime.resume import load_config
from runtime.run import Run, start_run
from runtime.run_config import decide
from training.build import build_model
from training.config import Objective
from training.distributed import on_main, process_group
from training.optimizer import build_optimizers
from training.pairs import PairBatch, answer_log_probs
from training.recipe import dpo_learning_rate, tuning_recipe, warmup_stable_decay
from training.step import accumulate_gradients, autocast, clip_gradients, optimizer_step

_TIE = 1e-4  # a smaller margin is rounding, as before the first update


@dataclass(frozen=True, kw_only=True)
class Settings(sft.Settings):
    """Tune a chat model on preference pairs (DPO). Without --init_from, the newest SFT run."""

    EPOCHS = 1
    MOST_EPOCHS = 1
    SAMPLE_EPOCHS = 5

    data: tuple[str, ...] = flag("path", (), group="everyday")
    """Files, folders or globs of prompts with a chosen and a rejected answer. The sample's if left out."""
    val_data: tuple[str, ...] = flag("path", (), group="data")
    """Your own held-out files. 5% of the prompts in --data if left out."""
    answer_field: Suppress[str | None] = None
    int8: bool = flag(default=False, group="speed_and_memory")
    """Refused here; for pretrain.py and sft.py."""
    beta: float = flag(default=0.1, most=10**6, group="training")
    """The higher, the closer the model stays to the reference, which is the model that it starts from."""


def dpo_loss(model: Llama, batch: PairBatch, beta: float) -> dict[str, Tensor]:
    """The objective is here: add a term, or replace it. Each sum is logged per pair, also held out."""
    with autocast(model):  # mixed precision (AMP)
        log_probs = model(batch.inputs, batch.positions, loss=answer_log_probs(batch))  # (P, 2)
    # The reference's were computed before the first update, so no second model is in memory.
    rewards = beta * (log_probs - batch.reference)
    chosen, rejected = rewards.unbind(1)  # (P,) each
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


def train(run: Run, beta: float, reward_per_nat: float) -> None:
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
        nats_lost = -update.terms.get("reward_chosen", 0) / reward_per_nat
        if run.step == run.recipe.max_steps and nats_lost > 1:
            run.log.say(
                f"warning: even the chosen answers have lost {nats_lost:.1f} nats a token, so the model "
                "may now write badly. Use a lower --learning_rate, or a higher --beta."
            )


def main(flags: Settings) -> Path | None:
    """Train, and return the run's folder."""
    if flags.int8:
        raise UserError("--int8 does not work with DPO, whose reference is scored without it. Leave it out.")
    with process_group(flags.device):
        config = load_config(flags, "dpo", after="sft")  # new, resumed or continued: only this call knows
        data = sft.load_data(config, pairs=True)
        if data is None:  # --show has printed it
            return None
        settings = config.settings
        if not config.recipe:  # learning rate, batch and length; a resumed run has its own
            lr = dpo_learning_rate(config.shape, bool(config.lora_rank))
            config.recipe = tuning_recipe(settings, config.shape, data, lr, speed_under_hours(config, data))
        decide(config, data)  # checks a resumed run against its record, or writes a new one
        if config.finished:
            return settings.out_dir
        plan = choose_plan(config, data)  # device, precision, micro-batch
        if settings.dry_run:
            print_plan(config, plan, data, scoring_passes=1)
            return settings.out_dir
        model = build_model(config, plan)  # with the weights of --init_from
        optimizers = build_optimizers(model, config.recipe)
        reference = give_reference(config, plan, model, data)
        reward_per_nat = settings.beta * data.answer_tokens  # for an answer that gains one nat a token
        objective = Objective(
            partial(forward_backward, beta=settings.beta),
            evaluate=partial(dpo_loss, beta=settings.beta),
            loss_unit=max(3.0, reward_per_nat / 4),  # a pair's loss swings more, the longer its answers
        )
        with start_run(config, plan, model, optimizers, data, objective) as run:
            on_main(store_reference, run.folder, reference)
            train(run, settings.beta, reward_per_nat)
    return run.folder


if __name__ == "__main__":
    launch(main, Settings)
