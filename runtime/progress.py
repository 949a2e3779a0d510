"""Where a run stands: all that changes as it goes, besides its weights and its optimizers' state."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from runtime.older_formats import upgraded_progress
from storage import from_json, read_json
from training.recipe import Recipe


class Probe(NamedTuple):
    """What the NaN guard measures of the model."""

    position: int  # in the data, of the few sequences that it scores
    loss: float  # on those
    variation: float  # nats by which the log-probabilities differ between inputs


@dataclass
class Progress:
    """Its fields are a format on disk."""

    step: int = 0  # updates made or skipped
    position: int = 0  # the global index of the next sequence
    tokens: int = 0
    seconds: float = 0.0  # over all launches, and the runs that this one continues
    validated: int | None = None  # the step of the last validation
    best_val_loss: float | None = None
    best_step: int | None = None

    # Under --hours, the clock's.
    deadline: float | None = None  # a value of `seconds`
    stop_seconds: float = 0.0  # the shortest stop that both validated and saved
    max_steps: int | None = None  # this and the next take the place of the recipe's
    decay_ratio: float | None = None

    # The NaN guard's.
    smoothed: float | None = None  # the training loss
    lowest: float | None = None  # of `smoothed`
    strikes: int = 0  # bad updates add to these, and good ones take away
    start: Probe | None = None  # before the first update
    lowest_probe: float | None = None  # of the probe's losses at healthy checkpoints
    healthy: bool = True  # the probe's verdict at the last save
    last_healthy_step: int = 0  # where a rollback goes
    diverged_step: int = 0  # the furthest step that was rolled back from
    rollbacks: int = 0  # since the run last got past `diverged_step`
    lr_cut: float = 1.0  # multiplies the schedule


def read_progress(checkpoint: Path) -> Progress:
    stored = upgraded_progress(read_json(checkpoint / "training.json")["progress"])
    progress = from_json(Progress, stored)
    return replace(progress, start=progress.start and Probe(*progress.start))  # JSON has it as a list


def current_recipe(recipe: Recipe, progress: Progress) -> Recipe:
    """At the length that the clock has given it, if any."""
    if progress.max_steps is None or progress.decay_ratio is None:
        return recipe
    return replace(recipe, max_steps=progress.max_steps, decay_ratio=progress.decay_ratio)
