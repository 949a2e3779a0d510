"""A run's clock, and --hours: arithmetic chooses the model's size, and the clock aims the run's length."""

import math
import time
from dataclasses import replace

from model import ModelConfig
from runtime.checkpoints import Progress
from runtime.plan import fits
from training.config import Recipe
from training.distributed import all_gather
from training.hardware import tokens_per_second
from training.recipe import layer_parameters, row_length
from training.settings import TrainSettings

_TOKENS_PER_WEIGHT = 10  # the least that --hours must give a larger preset


def preset_for_hours(settings: TrainSettings, shapes: dict[str, ModelConfig]) -> tuple[str, str]:
    """The largest of `shapes`, given smallest first, that there is time to feed and that fits; and why."""
    reason = "a larger one needs more text"
    for name, shape in list(shapes.items())[:0:-1]:
        tokens = (
            (settings.hours or 0) * 3600 * tokens_per_second(settings, shape, row_length(settings, shape))
        )
        if tokens < _TOKENS_PER_WEIGHT * layer_parameters(shape):
            reason = (
                f"too little time to give {name} {_TOKENS_PER_WEIGHT} tokens for each weight of its layers"
            )
        elif not fits(settings, shape):
            reason = f"the next size, {name}, does not fit in memory"
        else:
            return name, reason
    return next(iter(shapes)), reason


class Clock:
    """Time passes in updates, and in the stops between them to validate and save."""

    def __init__(self, started: float) -> None:
        self.zero = started  # the time.monotonic() at which the run would have begun, had it never paused
        self.pace: float | None = None  # seconds an update, lately
        self.updates = 0  # in this launch
        self._lap_began = time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self.zero

    def lap(self) -> float:
        began, self._lap_began = self._lap_began, time.monotonic()
        return max(self._lap_began - began, 1e-6)

    def end_update(self) -> float:
        """Returns its seconds. The pace is a mean over about the last fiftieth of the time so far."""
        seconds = self.lap()
        if self.updates:  # the first may have compiled
            weight = max(1 / self.updates, min(0.5, 50 * seconds / self.seconds()))
            self.pace = weight * seconds + (1 - weight) * (self.pace or 0)
        self.updates += 1
        return seconds

    def aim(self, recipe: Recipe, progress: Progress) -> Recipe:
        """The recipe at the length that ends on time. Once its decay has begun, that keeps its start."""
        step = progress.step
        if not (recipe.most_steps and progress.deadline) or step >= recipe.max_steps:
            return recipe
        ending = 1.5 * progress.stop_seconds  # the last stop also writes final/
        left = progress.deadline - self.seconds() - ending
        steps = step + math.floor(left / self.pace) if self.pace else max(step + 2, recipe.max_steps)
        # The update that ends the run must be the last of its decay, so it cannot be one that has been made.
        steps = all_gather(min(recipe.most_steps, max(step + 1, steps)))[0]
        if step > recipe.decay_start:
            return replace(recipe, max_steps=steps, decay_ratio=1 - recipe.decay_start / steps)
        return replace(recipe, max_steps=steps, decay_ratio=min(recipe.decay_ratio, 1 - step / steps))
