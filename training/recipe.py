"""The default hyperparameters and sizes, and the learning-rate schedule. docs/one-card.md has the rules."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cli import UserError
from corpus.rows import Data
from model import PRESETS, ModelConfig
from training.config import BUILT_IN_OPTIMIZERS, Recipe, RunConfig
from training.hardware import tokens_per_second
from training.settings import MAX_STEPS, TrainSettings

# The defaults of new runs.
MAX_GRAD_NORM = 1.0
WEIGHT_DECAY = 0.1  # on matrices; none on norms. Pretraining with Muon has a rule of its own.
WARMUP_RATIO = 0.02
DECAY_RATIO = 0.5
_TOKENS_PER_WEIGHT = 4  # the least text for which a larger preset is chosen
# By hidden size, in full and with LoRA: ours at toy size, then SmolLM2-135M's and Zephyr-7B's.
# SmolLM2 has no LoRA recipe, so that one is ten times its full one, as Zephyr's is.
_DPO_LRS = {False: {128: 6e-4, 576: 1e-6, 4096: 5e-7}, True: {128: 2e-3, 576: 1e-5, 4096: 5e-6}}


def warmup_stable_decay(step: int, recipe: Recipe) -> float:
    """The learning rate of update `step`, counted from 0: it rises, stays level, then falls in a line."""
    rising = (step + 1) / max(1.0, recipe.warmup_ratio * recipe.max_steps)
    falling = (recipe.max_steps - step) / max(1.0, recipe.decay_ratio * recipe.max_steps)
    return recipe.learning_rate * min(rising, 1.0, falling)


def pretraining_recipe(settings: Any, shape: ModelConfig, data: Data) -> Recipe:
    """For a model that starts from random weights."""
    recipe = _sized_recipe(settings, shape, data, batch_tokens=lambda tokens: tokens ** (2 / 3) / 10)
    tokens = recipe.max_steps * recipe.total_batch_size * recipe.max_seq_len
    muon = recipe.optimizer == "muon"
    # The root of the hidden size keeps the spectral norm of Muon's step the same at any size.
    lr = 7e-3 * _narrowness(shape) ** 0.5 * (1e8 / max(tokens, 1e6, layer_parameters(shape))) ** 0.125
    recipe.learning_rate = _rounded(lr if muon else lr / 3)
    if (updates := shape.hidden_size // 128) > max(1, WARMUP_RATIO * recipe.max_steps):
        # AdamW's first steps move the logits in proportion to the hidden size, however short the run.
        recipe.warmup_ratio = min(1.0, updates / recipe.max_steps)
    if muon:  # what counts is learning rate x weight decay x updates, which is 4 to 16 in published runs
        recipe.weight_decay = _rounded(min(8, tokens**0.5 / 4000) / (lr * recipe.max_steps))

    # The tuned starting weights need learning rates of their own, which a fork's optimizer is not given.
    built_in = recipe.optimizer in BUILT_IN_OPTIMIZERS
    tuned = settings.weight_init == "tuned" or (settings.weight_init == "auto" and built_in)
    if tuned and not shape.tie_word_embeddings:  # the embeddings' learning rate is then the same at any size
        recipe.embedding_factor = 2.5 * shape.hidden_size**0.5
    if tuned and muon and shape.tie_word_embeddings:  # small embeddings must move faster to keep up with Muon
        recipe.adamw_factor = 4.0
    elif tuned and muon:
        recipe.adamw_factor = _rounded(_narrowness(shape) ** (-1 / 3))
        recipe.adamw_beta1, recipe.beta2 = 0.8, 0.99  # a rare token has a gradient only now and then
    return replace(recipe, **_typed(settings))


def tuning_recipe(settings: TrainSettings, shape: ModelConfig, data: Data, lr: float | None = None) -> Recipe:
    """For a model that has been trained already. `lr` is the script's own default."""
    recipe = _sized_recipe(settings, shape, data, batch_tokens=lambda tokens: 2 * tokens**0.5)
    narrowness, lora = _narrowness(shape), getattr(settings, "lora_rank", None)
    recipe.learning_rate = _rounded(lr or (2e-2 * narrowness**1.25 if lora else 6e-3 * narrowness**1.6))
    return replace(recipe, **_typed(settings))


def dpo_learning_rate(shape: ModelConfig, lora: bool) -> float:
    """Far below SFT's: nothing in DPO's loss keeps the answers likely."""
    sizes, lrs = zip(*_DPO_LRS[lora].items(), strict=True)
    return float(np.exp(np.interp(np.log(shape.hidden_size), np.log(sizes), np.log(lrs))))


def continued_recipe(config: RunConfig, data: Data, position: int) -> Recipe:
    """That of a run at `position`, at a new length. Its warm-up stays, and the decay is ahead."""
    settings, shape, old, step = config.settings, config.shape, config.recipe, config.first_step
    total = settings.total_batch_size or old.total_batch_size
    rows = len(data.train) * _epochs(settings, data) - (position if settings.epochs else 0)
    steps = step + math.ceil(rows / total)
    most = steps if settings.hours else None
    if settings.hours:
        steps = min(steps, step + math.ceil(_rows_in_time(settings, shape, data) / total))
    elif settings.max_steps or (position and not settings.epochs):
        steps = settings.max_steps or old.max_steps
    if steps <= step:
        raise UserError(
            f"--continue_from goes on from step {step:,}, and this length ends at step {steps:,}. It counts "
            f"from the start of the first run: try --max_steps {math.ceil(1.25 * step)}."
        )
    recipe = replace(old, max_steps=steps, total_batch_size=total, most_steps=most)
    recipe.warmup_ratio = min(1.0, old.warmup_ratio * old.max_steps / steps)
    recipe.adamw_beta1 = old.adamw_beta1 if settings.beta1 in (None, old.momentum) else None
    recipe = replace(recipe, **_typed(settings))
    return replace(recipe, decay_ratio=min(recipe.decay_ratio, (steps - step) / steps))


def _sized_recipe(settings: TrainSettings, shape: ModelConfig, data: Data, batch_tokens: Any) -> Recipe:
    """With its batch and its length. `batch_tokens` gives the best batch for a run of so many tokens."""
    if settings.optimizer not in BUILT_IN_OPTIMIZERS and not settings.learning_rate:
        raise UserError(
            f"--optimizer {settings.optimizer} has no default learning rate. Give --learning_rate, "
            f"or use one of {', '.join(BUILT_IN_OPTIMIZERS)}."
        )
    length, most_rows = row_length(settings, shape), len(data.train) * _epochs(settings, data)
    rows = min(most_rows, _rows_in_time(settings, shape, data)) if settings.hours else most_rows
    tokens = min(rows * length, 80 * layer_parameters(shape))  # beyond that, a larger batch gains nothing
    total = settings.total_batch_size or 2 ** max(2, round(math.log2(batch_tokens(tokens) / length)))
    steps = settings.max_steps or min(MAX_STEPS, math.ceil(rows / total))
    recipe = Recipe(length, total, steps, settings.optimizer, learning_rate=math.nan)
    recipe.most_steps = min(MAX_STEPS, math.ceil(most_rows / total)) if settings.hours else None
    recipe.beta1 = recipe.momentum
    recipe.weight_decay, recipe.grad_clip = WEIGHT_DECAY, MAX_GRAD_NORM
    recipe.warmup_ratio, recipe.decay_ratio = WARMUP_RATIO, DECAY_RATIO
    return recipe


def _epochs(settings: TrainSettings, data: Data) -> float:
    usual = settings.SAMPLE_EPOCHS if data.is_sample else settings.EPOCHS
    return settings.epochs or (max(usual, settings.MOST_EPOCHS) if settings.hours else usual)


def _rows_in_time(settings: Any, shape: ModelConfig, data: Data) -> float:
    speed = tokens_per_second(settings, shape, row_length(settings, shape))
    return settings.hours * 3600 * speed / data.train[0].inputs.size


def _typed(settings: TrainSettings) -> dict[str, Any]:
    names = ("learning_rate", "weight_decay", "warmup_ratio", "decay_ratio", "grad_clip", "beta1", "beta2")
    return {name: value for name in names if (value := getattr(settings, name)) is not None}


def _narrowness(shape: ModelConfig) -> float:
    return min(1.0, 128 / shape.hidden_size)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def layer_parameters(shape: ModelConfig) -> int:
    """Roughly, without the embeddings and the output layer."""
    return 12 * shape.num_hidden_layers * shape.hidden_size**2


def least_text(preset: str) -> int:
    """The tokens from which a preset is chosen."""
    return 0 if preset == "tiny" else _TOKENS_PER_WEIGHT * layer_parameters(ModelConfig(1, **PRESETS[preset]))


def should_tie(shape: ModelConfig) -> bool:
    """An output layer of its own learns faster, and is worth its memory unless it dwarfs the layers."""
    return shape.vocab_size * shape.hidden_size > 4 * layer_parameters(shape)


def least_context(tokens: float) -> int:
    """1,024 holds nearly any conversation. A small corpus needs small batches, and so shorter sequences."""
    return 1024 if tokens >= 2**22 else 512 if tokens >= 2**20 else 0


def row_length(settings: TrainSettings, shape: ModelConfig) -> int:
    return settings.max_seq_len or min(shape.max_position_embeddings, 2048)
