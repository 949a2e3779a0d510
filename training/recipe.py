"""A run's hyperparameters, their defaults, and the learning-rate schedule. docs/one-card.md has the rules.

The constants come from sweeps at a million parameters, checked against published runs at real size.
A flag that is typed overrides its default, and moves no other.
A run records its recipe, so an edit here changes only new runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cli import UserError
from corpus.mixing import Mix
from corpus.rows import Data
from model import ModelConfig
from training.settings import MAX_STEPS, MAX_WEIGHT_DECAY, TrainSettings

MAX_GRAD_NORM = 1.0
WEIGHT_DECAY = 0.1  # on matrices; none on norms. Pretraining with Muon has a rule of its own.
WARMUP_RATIO = 0.02
DECAY_RATIO = 0.5  # the level stretch before it is what --continue_from goes on from
BETA2 = 0.95  # in tuning, and in pretraining where PRETRAINING_BETA2 does not apply
PRETRAINING_BETA2 = 0.99  # with Muon and the tuned starting weights, as by default
LEAST_UPDATES = 40  # in tuning on chats or pairs: a small set takes smaller batches, and then more passes
BUILT_IN_OPTIMIZERS = ("muon", "adamw")  # these have default learning rates, and their state can be sharded

_TUNED_HIDDEN_SIZE = 128  # the rules were tuned at this size, and scale from it to larger ones
_LONGEST_DEFAULT_SEQUENCE = 2048
# By hidden size: ours at toy size, then SmolLM2-135M's and Zephyr-7B's.
_DPO_LRS = {128: 6e-4, 576: 1e-6, 4096: 5e-7}
_DPO_LORA_LRS = {128: 2e-3, 576: 1e-5, 4096: 5e-6}  # SmolLM2 has none: ten times the above, as Zephyr's is
_FLAGS = ("learning_rate", "weight_decay", "warmup_ratio", "decay_ratio", "grad_clip", "beta1", "beta2")


@dataclass(kw_only=True)
class Recipe:
    """The hyperparameters. It has no defaults: the functions below choose each value."""

    max_seq_len: int
    sequences_per_row: int  # of the data: one, or two in a row of preference pairs
    total_batch_size: int  # rows in an update, over all micro-batches and ranks
    max_steps: int
    most_steps: int | None  # under --hours the clock moves the run's length, as far as this
    optimizer: str
    learning_rate: float  # the peak
    warmup_ratio: float
    decay_ratio: float
    weight_decay: float
    grad_clip: float
    beta1: float  # momentum
    beta2: float
    starting_weights: Literal["plain", "tuned"]  # of a new model: see `initial_weight` in model.py
    embedding_factor: float | None  # the learning rate of embeddings that start large, over the run's
    adamw_factor: float  # the learning rate of AdamW's other weights, over the run's
    adamw_beta1: float | None  # where it is not `beta1`

    @property
    def row_tokens(self) -> int:
        return self.sequences_per_row * self.max_seq_len

    @property
    def update_tokens(self) -> int:
        return self.total_batch_size * self.row_tokens

    @property
    def decay_start(self) -> int:
        """The updates made before the learning rate begins to fall."""
        return math.floor(round(self.max_steps * (1 - self.decay_ratio), 6))  # 2.9999999 is 3


def warmup_stable_decay(step: int, recipe: Recipe) -> float:
    """The learning rate of update `step`, counted from 0: it rises, stays level, then falls in a line."""
    rising = (step + 1) / max(1.0, recipe.warmup_ratio * recipe.max_steps)
    falling = (recipe.max_steps - step) / max(1.0, recipe.decay_ratio * recipe.max_steps)
    return recipe.learning_rate * min(rising, 1.0, falling)


def pretraining_recipe(settings: Any, shape: ModelConfig, data: Data, speed: float = math.inf) -> Recipe:
    """For a model that starts from random weights. `speed`, in tokens a second, counts only under --hours."""
    # A longer run can use a larger batch. At 4 billion tokens this gives 250,000, as published laws do.
    recipe = _sized_recipe(settings, shape, data, speed, batch_tokens=lambda tokens: tokens ** (2 / 3) / 10)
    tokens = recipe.max_steps * recipe.update_tokens
    is_muon = recipe.optimizer == "muon"

    # A longer run takes a lower learning rate. Runs too short to train the model all take the same one.
    length_factor = (1e8 / max(tokens, 1e6, layer_parameters(shape))) ** 0.125
    # The root of the hidden size keeps the spectral norm of Muon's step the same at any size.
    lr = 7e-3 / _size_ratio(shape) ** 0.5 * length_factor
    recipe = replace(recipe, learning_rate=_rounded(lr if is_muon else lr / 3))

    # AdamW's first steps move the logits in proportion to the hidden size, however short the run.
    least_warmup = shape.hidden_size // _TUNED_HIDDEN_SIZE  # updates
    if least_warmup > max(1, WARMUP_RATIO * recipe.max_steps):
        recipe = replace(recipe, warmup_ratio=min(1.0, least_warmup / recipe.max_steps))

    if is_muon:  # what counts is learning rate x weight decay x updates, which is 4 to 16 in published runs
        total_decay = min(8, tokens**0.5 / 4000)  # less in a run of under a billion tokens
        weight_decay = min(MAX_WEIGHT_DECAY, total_decay / (lr * recipe.max_steps))
        recipe = replace(recipe, weight_decay=_rounded(weight_decay))

    # The tuned starting weights need learning rates of their own, which a fork's optimizer is not given.
    is_built_in = recipe.optimizer in BUILT_IN_OPTIMIZERS
    if settings.weight_init == "tuned" or (settings.weight_init == "auto" and is_built_in):
        recipe = _with_tuned_start(recipe, shape)
    return _with_flags(recipe, settings)


def _with_tuned_start(recipe: Recipe, shape: ModelConfig) -> Recipe:
    """Large embeddings, and a learning rate to suit each kind of weight."""
    is_muon = recipe.optimizer == "muon"
    if shape.tie_word_embeddings:
        # As the output layer, they must start small. They then have to move faster to keep up with Muon.
        return replace(recipe, adamw_factor=4.0) if is_muon else recipe
    # The run's learning rate falls with the root of the hidden size. This undoes that for the embeddings.
    embedding_factor = 2.5 * shape.hidden_size**0.5
    recipe = replace(recipe, starting_weights="tuned", embedding_factor=embedding_factor)
    if not is_muon:
        return recipe
    # A rare token has a gradient only now and then: little momentum, and a long memory of its size.
    recipe = replace(recipe, adamw_beta1=0.8, beta2=PRETRAINING_BETA2)
    return replace(recipe, adamw_factor=_rounded(_size_ratio(shape) ** (1 / 3)))


def tuning_recipe(
    settings: TrainSettings, shape: ModelConfig, data: Data, lr: float | None = None, speed: float = math.inf
) -> Recipe:
    """For a model that has been trained already. `lr` is the script's own default."""
    usual = _sized_recipe(settings, shape, data, speed, batch_tokens=lambda tokens: 2 * tokens**0.5)
    is_packed = data.train[0].positions is not None  # chats or pairs, and not running text
    recipe = _with_enough_updates(usual, settings, data) if is_packed else usual

    # A smaller batch takes a lower learning rate, or the model would forget more of what it knew.
    usual_tokens = usual.total_batch_size * max(usual.max_seq_len, sequence_length(settings, shape))
    share = recipe.total_batch_size * recipe.max_seq_len / usual_tokens
    # The square root of that share suits a set that is read many times, to be learnt by heart.
    # One that is read only a few times overfits at that rate, and so gets less.
    passes = max(1, recipe.max_steps * recipe.total_batch_size / len(data.train))
    batch_factor = min(share**0.5, share * passes)
    if getattr(settings, "lora_rank", None):
        # Adapters move in few directions at a time, and at much less would not learn a few answers.
        usual_lr = 2e-2 / _size_ratio(shape) ** 1.25 * max(batch_factor, 0.5)
    else:
        usual_lr = 6e-3 / _size_ratio(shape) ** 1.6 * batch_factor
    return _with_flags(replace(recipe, learning_rate=_rounded(lr or usual_lr)), settings)


def least_sequences(settings: TrainSettings) -> float:
    """A small set is packed in sequences short enough to fill this many. 0 if a flag sizes the updates."""
    if settings.max_seq_len or settings.total_batch_size or settings.max_steps:
        return 0
    return LEAST_UPDATES / (settings.epochs or settings.EPOCHS)


def _with_enough_updates(recipe: Recipe, settings: TrainSettings, data: Data) -> Recipe:
    """First fewer sequences in an update, then more passes."""
    steps_in_data = recipe.most_steps or recipe.max_steps
    if settings.max_steps or settings.total_batch_size or steps_in_data >= LEAST_UPDATES:
        return recipe
    rows = len(data.train) * _epochs(settings, data)
    batch = max(1, math.floor(rows / LEAST_UPDATES))
    steps = math.ceil(rows / batch)
    if not settings.epochs:
        steps = max(steps, LEAST_UPDATES)
    most_steps = steps if settings.hours else None
    return replace(recipe, total_batch_size=batch, max_steps=steps, most_steps=most_steps)


def dpo_learning_rate(shape: ModelConfig, lora: bool) -> float:
    """Far below SFT's: nothing in DPO's loss keeps the answers likely. Interpolated on a log scale."""
    known = _DPO_LORA_LRS if lora else _DPO_LRS
    log_sizes = np.log(list(known))
    log_lrs = np.log(list(known.values()))
    return float(np.exp(np.interp(np.log(shape.hidden_size), log_sizes, log_lrs)))


def continued_recipe(
    parent: Recipe, fresh: Recipe, settings: TrainSettings, data: Data, step: int, position: int, speed: float
) -> Recipe:
    """For a run that goes on from its `parent`'s, at `step` and at `position` in the data.

    What depends on the length comes from `fresh`, the recipe of a new run with the same flags.
    """
    max_steps, most_steps = _continued_length(parent, fresh, settings, data, step, position, speed)
    if max_steps <= step:
        raise UserError(
            f"--continue_from goes on from step {step:,}, and this length ends at step {max_steps:,}. It "
            f"counts from the start of the first run: try --max_steps {math.ceil(1.25 * step)}."
        )
    recipe = replace(
        parent,
        max_seq_len=fresh.max_seq_len,
        total_batch_size=fresh.total_batch_size,
        max_steps=max_steps,
        most_steps=most_steps,
        warmup_ratio=min(
            1.0, parent.warmup_ratio * parent.max_steps / max_steps
        ),  # as many updates as before
        decay_ratio=fresh.decay_ratio,
        adamw_beta1=parent.adamw_beta1 if settings.beta1 in (None, parent.beta1) else None,
    )
    if (max_steps, recipe.update_tokens) != (parent.max_steps, parent.update_tokens):
        recipe.weight_decay = fresh.weight_decay
        recipe.beta1 = _momentum(recipe.optimizer, max_steps)
        # There is no second warm-up, so it may rise only along with the batch.
        if fresh.learning_rate < parent.learning_rate or fresh.update_tokens > parent.update_tokens:
            recipe.learning_rate = fresh.learning_rate
    recipe = _with_flags(recipe, settings)
    share_left = (max_steps - step) / max_steps
    return replace(recipe, decay_ratio=min(recipe.decay_ratio, share_left))


def _continued_length(
    parent: Recipe, fresh: Recipe, settings: TrainSettings, data: Data, step: int, position: int, speed: float
) -> tuple[int, int | None]:
    """Its `max_steps` and `most_steps`."""
    if settings.max_steps:
        return settings.max_steps, None
    is_same_mix = position > 0  # other data, or other weights, count their sequences from 0
    if is_same_mix and not (settings.epochs or settings.hours):
        return parent.max_steps, None
    steps_in_data = step + _steps_in_data(settings, data, fresh.total_batch_size, position)
    if not settings.hours:
        return steps_in_data, None
    rows_in_time = _rows_in_time(settings, speed, fresh.row_tokens)
    return min(steps_in_data, step + math.ceil(rows_in_time / fresh.total_batch_size)), steps_in_data


def _sized_recipe(
    settings: TrainSettings, shape: ModelConfig, data: Data, speed: float, batch_tokens: Callable
) -> Recipe:
    """All but the learning rate. `batch_tokens` gives the best batch for a run of so many tokens."""
    if settings.optimizer not in BUILT_IN_OPTIMIZERS and not settings.learning_rate:
        raise UserError(
            f"--optimizer {settings.optimizer} has no default learning rate. Give --learning_rate, "
            f"or use one of {', '.join(BUILT_IN_OPTIMIZERS)}."
        )
    length = data.length or sequence_length(settings, shape)
    row_tokens = max(length, data.train[0].inputs.size)
    rows_in_time = _rows_in_time(settings, speed, row_tokens)
    rows = min(len(data.train) * _epochs(settings, data), _most_rows(settings, data), rows_in_time)

    tokens = min(rows * length, 80 * layer_parameters(shape))  # beyond that, a larger batch gains nothing
    power_of_two = 2 ** round(math.log2(batch_tokens(tokens) / length))
    total_batch_size = settings.total_batch_size or max(4, power_of_two)
    steps_in_data = max(1, _steps_in_data(settings, data, total_batch_size))
    max_steps = settings.max_steps or math.ceil(min(steps_in_data, rows_in_time / total_batch_size))
    return Recipe(
        max_seq_len=length,
        sequences_per_row=row_tokens // length,
        total_batch_size=total_batch_size,
        max_steps=max_steps,
        most_steps=steps_in_data if settings.hours else None,
        optimizer=settings.optimizer,
        learning_rate=math.nan,
        warmup_ratio=WARMUP_RATIO,
        decay_ratio=DECAY_RATIO,
        weight_decay=WEIGHT_DECAY,
        grad_clip=MAX_GRAD_NORM,
        beta1=_momentum(settings.optimizer, max_steps),
        beta2=BETA2,
        starting_weights="plain",
        embedding_factor=None,
        adamw_factor=1.0,
        adamw_beta1=None,
    )


def _momentum(optimizer: str, max_steps: int) -> float:
    """Remembers about a fortieth of the run: in a short one, old gradients are soon out of date."""
    most = 0.95 if optimizer == "muon" else 0.9
    return min(most, max(0.75, 1 - 40 / max_steps))


def _epochs(settings: TrainSettings, data: Data) -> float:
    if settings.epochs:
        return settings.epochs
    usual = settings.SAMPLE_EPOCHS if data.is_sample else settings.EPOCHS
    return max(usual, settings.MOST_EPOCHS) if settings.hours else usual


def _most_rows(settings: TrainSettings, data: Data) -> float:
    """A small source with a large weight would be learnt by heart, so it ends a run of default length."""
    if settings.epochs or settings.max_steps or data.is_sample or not isinstance(data.train, Mix):
        return math.inf
    return data.train.rows_within(settings.MOST_REPEATS)


def _steps_in_data(settings: TrainSettings, data: Data, total_batch_size: int, position: int = 0) -> int:
    """The updates that are left at `position`, before the passes over the data are used up."""
    rows = len(data.train) * _epochs(settings, data)
    if settings.epochs:  # these count from the start of the first run
        rows -= position
    steps = min(MAX_STEPS, math.ceil(rows / total_batch_size))
    most_steps = (_most_rows(settings, data) - position) / total_batch_size
    return math.floor(min(steps, most_steps))


def _rows_in_time(settings: TrainSettings, speed: float, row_tokens: int) -> float:
    return settings.hours * 3600 * speed / row_tokens if settings.hours else math.inf


def _with_flags(recipe: Recipe, settings: TrainSettings) -> Recipe:
    flags = {name: getattr(settings, name) for name in _FLAGS}
    return replace(recipe, **{name: value for name, value in flags.items() if value is not None})


def _size_ratio(shape: ModelConfig) -> float:
    return max(1.0, shape.hidden_size / _TUNED_HIDDEN_SIZE)


def _rounded(value: float) -> float:
    """To two digits, so that a value in the log can be typed back as a flag."""
    return float(f"{value:.2g}")


def layer_parameters(shape: ModelConfig) -> int:
    """Roughly, without the embeddings and the output layer."""
    return 12 * shape.num_hidden_layers * shape.hidden_size**2


def sequence_length(settings: TrainSettings, shape: ModelConfig) -> int:
    """--max_seq_len, or else the model's context."""
    return settings.max_seq_len or min(shape.max_position_embeddings, _LONGEST_DEFAULT_SEQUENCE)
