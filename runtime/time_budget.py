"""A run's clock, which under --hours sets the run's length."""

import math
import time

from runtime.progress import Progress, current_recipe
from training.distributed import all_gather
from training.recipe import Recipe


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
        began = self._lap_began
        self._lap_began = time.monotonic()
        return max(self._lap_began - began, 1e-6)

    def end_update(self) -> float:
        """Returns its seconds. The pace is a mean over about the last fiftieth of the time so far."""
        seconds = self.lap()
        if self.updates:  # the first may have compiled
            weight = max(1 / self.updates, min(0.5, 50 * seconds / self.seconds()))
            self.pace = weight * seconds + (1 - weight) * (self.pace or 0)
        self.updates += 1
        return seconds

    def set_length(self, recipe: Recipe, progress: Progress) -> None:
        """Give `progress` the length that ends on time. Once the decay has begun, that keeps its start."""
        recipe = current_recipe(recipe, progress)
        step = progress.step
        if not (recipe.most_steps and progress.deadline) or step >= recipe.max_steps:
            return
        ending = 1.5 * progress.stop_seconds  # the last stop also writes final/
        left = progress.deadline - self.seconds() - ending
        steps = step + math.floor(left / self.pace) if self.pace else max(step + 2, recipe.max_steps)
        # The update that ends the run must be the last of its decay, so it cannot be one that has been made.
        steps = all_gather(min(recipe.most_steps, max(step + 1, steps)))[0]
        progress.max_steps = steps
        if step > recipe.decay_start:
            progress.decay_ratio = 1 - recipe.decay_start / steps
        else:
            progress.decay_ratio = min(recipe.decay_ratio, 1 - step / steps)
