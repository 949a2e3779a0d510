"""How often a run validates and saves.

Chosen by arithmetic and recorded, so that where a rollback lands does not depend on the clock.
"""

import math
from typing import NamedTuple

from corpus.rows import Data
from runtime.hardware import target_hardware, tokens_per_second
from training.config import TrainConfig
from training.validation import validated_indices

_USUAL_UPDATES = 250
_GPU_SECONDS = 300  # at least this long on a fast GPU, so that stops take little of the time


class Intervals(NamedTuple):
    """In updates, under the names of their flags."""

    eval_interval: int
    save_interval: int


def choose_intervals(config: TrainConfig, data: Data) -> Intervals:
    settings = config.settings
    recipe = config.recipe
    usual = _USUAL_UPDATES
    if target_hardware(settings).device.type == "cuda":
        speed = tokens_per_second(settings, config.shape, recipe.max_seq_len)
        updates = _GPU_SECONDS * speed / recipe.update_tokens
        usual = max(usual, 50 * round(updates / 50))

    # A short run is validated ten times, or as few as two if that would take a tenth of its time.
    held_out_rows = sum(len(validated_indices(rows, recipe.max_seq_len)) for rows in data.validation.values())
    trained_rows = recipe.max_steps * recipe.total_batch_size
    affordable = 0.3 * trained_rows // max(1, held_out_rows)  # a row takes a third of the time to validate
    validations = min(10, max(2, affordable))
    in_a_short_run = max(10, math.ceil(recipe.max_steps / validations))
    return Intervals(
        eval_interval=settings.eval_interval or min(usual, in_a_short_run),
        save_interval=settings.save_interval or usual,
    )
