"""A run's clock, which under --hours sets the run's length.

Any one update or stop may have been stretched by a pause: Ctrl-Z, a sleeping laptop, a slow disk.
So no single timing is taken to say how long the next will be.
"""

import math
import statistics
import time
from collections import deque

from runtime.progress import Progress
from training.distributed import all_gather
from training.recipe import Recipe

_MOST_FOR_THE_END = 0.03  # of the time, that is kept for the last validation and save
# The shortest decay. If a pause has left no time for it, the run ends late.
_LEAST_DECAY_SHARE = 0.1  # of the updates before it
_LEAST_DECAY_UPDATES = 3


class Clock:
    """Time passes in updates, and in the stops between them to validate and save."""

    def __init__(self, started: float) -> None:
        self._zero = started  # the time.monotonic() at which the run would have begun, as one launch
        self.pace: float | None = None  # seconds an update, lately; known from the third update on
        self.updates = 0  # in this launch
        self._latest: deque[float] = deque(maxlen=3)  # seconds of each update
        self._lap_began = time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self._zero

    def count_earlier(self, seconds: float) -> None:
        """Add the time that the run's earlier launches took."""
        self._zero -= seconds

    def lap(self) -> float:
        began = self._lap_began
        self._lap_began = time.monotonic()
        return max(self._lap_began - began, 1e-6)

    def end_update(self) -> float:
        """Returns its seconds."""
        seconds = self.lap()
        self.updates += 1
        if self.updates > 1:  # the first may have compiled
            self._latest.append(seconds)
        if len(self._latest) > 1:
            typical = statistics.median_low(self._latest)  # which one slow update does not move
            # A plain mean at first, and later one over about the last fiftieth of the time so far.
            plain_weight = 1 / (self.updates - 2)
            recent_weight = min(0.5, 50 * typical / self.seconds())
            weight = max(plain_weight, recent_weight)
            self.pace = weight * typical + (1 - weight) * (self.pace or 0)
        return seconds

    def end_stop(self, progress: Progress, was_whole: bool) -> None:
        """A whole stop both validates and saves, as the run's last one will."""
        seconds = self.lap()
        if was_whole:
            progress.stop_seconds = min(seconds, progress.stop_seconds or math.inf)

    def set_length(self, recipe: Recipe, progress: Progress, first_step: int) -> None:
        """Give `progress` the length that ends on time. Once the decay has begun, it keeps its start.

        `recipe` has the length from the last call: the run copies it there from `progress`.
        """
        step = progress.step
        if not (recipe.most_steps and progress.deadline) or step >= recipe.max_steps:
            return
        if self.pace:
            ending = 1.5 * progress.stop_seconds  # the last stop also writes final/
            left = progress.deadline - self.seconds() - min(ending, _MOST_FOR_THE_END * progress.deadline)
            steps = step + math.floor(left / self.pace)
        else:
            steps = max(recipe.max_steps, step + 3)  # long enough to be timed

        # The update that ends the run must be the last of its decay, so it cannot be one that has been made.
        shortest = step + 1
        if recipe.decay_ratio:
            level_until = min(step, recipe.decay_start)
            least_decay = max(
                _LEAST_DECAY_UPDATES, math.ceil(_LEAST_DECAY_SHARE * (level_until - first_step))
            )
            shortest = max(shortest, level_until + least_decay)
        longest = min(recipe.most_steps, _longest_without_a_rise(recipe, step))
        steps = all_gather(min(max(steps, shortest), math.floor(longest)))[
            0
        ]  # all ranks go by rank 0's clock

        progress.max_steps = steps
        if step > recipe.decay_start:
            progress.decay_ratio = 1 - recipe.decay_start / steps
        else:
            progress.decay_ratio = min(recipe.decay_ratio, 1 - step / steps)


def _longest_without_a_rise(recipe: Recipe, step: int) -> float:
    """The length at which update `step` would have the learning rate of the one before it."""
    # In the decay the learning rate is 1 - decayed / length of the decay, so that ratio must not shrink.
    decayed = step - 1 - recipe.decay_start  # updates by which that one was into the decay
    if decayed < 1:
        return math.inf
    return recipe.decay_start + (recipe.max_steps - recipe.decay_start) * (decayed + 1) / decayed
