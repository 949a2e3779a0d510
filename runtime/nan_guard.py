"""Whether a run is healthy. The losses tell when it may not be, and one probe of the model decides.

Nothing here depends on the clock, so that a resumed run decides alike.
"""

import math
from dataclasses import replace

import torch

from corpus.rows import Rows
from runtime.progress import Probe, Progress
from training.batches import MicroBatches
from training.devices import autocast, has_bf16
from training.distributed import all_gather
from training.state import TrainState
from training.step import Update, rehearsing, run_passes, with_retries

# These three are in nats, and are multiplied by the objective's `loss_unit`.
_MARGIN = 1.0  # above the lowest so far, a loss is high
_MARGIN_OVER_START = 0.3
_MARGIN_AFTER_CUT = 0.1  # in its place, once the learning rate has had to be lowered

_PATIENCE = 10  # strikes, before the probe. A high loss adds 1, a skip adds 3, and a good update takes 1 away
_MAX_ROLLBACKS = 5  # over one stretch of the run
_LR_CUT = 0.3
_DEAD = 1e-3  # nats by which log-probabilities differ between inputs, below which the model ignores them


def watch(progress: Progress, update: Update, loss_unit: float) -> None:
    """Count an update's strikes, and follow the loss of the good ones."""
    high_loss = progress.lowest is not None and update.loss > progress.lowest + _MARGIN * loss_unit
    no_gradient = update.targets and update.loss > 0 and update.grad_norm == 0
    if not update.finite:
        progress.strikes += 3
    elif high_loss or no_gradient:
        progress.strikes += 1
    elif update.targets:
        progress.strikes = max(0, progress.strikes - 1)
        progress.smoothed = 0.9 * (progress.smoothed or update.loss) + 0.1 * update.loss
        progress.lowest = min(progress.lowest or math.inf, progress.smoothed)


def probe(state: TrainState, rows: Rows, position: int) -> Probe:
    """The script's own loss on a few sequences, and how much the model's output depends on its input."""
    count = min(8, max(2, 4096 // state.recipe.row_tokens))  # about 4,096 tokens
    indices = range(position, position + count)
    ids = torch.randint(state.config.shape.vocab_size, (1, 32), generator=torch.Generator().manual_seed(0))

    def passes() -> Probe:
        with rehearsing(state):
            state.model.step = state.config.first_step  # for an objective that changes over time
            batches = MicroBatches(rows, indices, state.plan.batch_size)
            loss = run_passes(state, batches, position, state.objective.forward_backward).loss
            with torch.no_grad(), autocast(state.model):
                logits = state.model(ids.to(state.plan.device))[0].float()  # (32, V)
        variation = logits.log_softmax(1).std(0).mean().item()
        return Probe(position, loss, all_gather(variation)[0])  # rank 0's, so that all decide alike

    return with_retries(state, passes)


def first_probe(state: TrainState, rows: Rows, progress: Progress) -> Probe:
    """It takes its sequences from past the run's end, so that no one update favours them."""
    recipe = state.recipe
    updates_left = (recipe.most_steps or recipe.max_steps) - progress.step
    found = probe(state, rows, progress.position + updates_left * recipe.total_batch_size)
    return found if math.isfinite(found.loss) else found._replace(loss=math.inf)


def examine(state: TrainState, rows: Rows, progress: Progress) -> tuple[float, str | None]:
    """The probe's loss, and what makes the model unfit to end on or to go back to, if anything."""
    start = progress.start
    assert start
    now = probe(state, rows, start.position)
    over_start = _MARGIN_OVER_START if progress.lr_cut == 1 else _MARGIN_AFTER_CUT
    for before, margin in ((start.loss, over_start), (progress.lowest_probe or math.inf, _MARGIN)):
        is_within = now.loss <= before + margin * state.objective.loss_unit  # false for NaN
        if math.isfinite(before) and not is_within:
            return (
                now.loss,
                f"the loss has blown up (from {before:.2f} to {now.loss:.2f} on the same sequences)",
            )
    is_alive = now.variation > min(_DEAD, start.variation / 10)
    return now.loss, None if is_alive else "the model's output no longer depends on its input"


def judge_checkpoint(state: TrainState, rows: Rows, progress: Progress, scheduled: bool) -> None:
    """A rollback goes only to a `scheduled` save, and not to one that the clock or a signal asked for."""
    loss, damage = examine(state, rows, progress)
    progress.healthy = not damage
    if scheduled and not damage and not progress.strikes:
        progress.last_healthy_step = progress.step
        progress.lowest_probe = min(progress.lowest_probe or math.inf, loss)
        if progress.step > progress.diverged_step:
            progress.rollbacks = 0


def find_divergence(state: TrainState, rows: Rows, progress: Progress, update: Update) -> str | None:
    """Why the run must go back, if it must. Costs nothing until the strikes add up, or the run ends."""
    out_of_patience = progress.strikes >= _PATIENCE
    is_last = progress.step >= state.recipe.max_steps
    if not (out_of_patience or is_last):
        return None
    had_a_good_update = progress.smoothed is not None
    if not update.finite and (out_of_patience or not had_a_good_update):
        return "the loss or its gradient keeps being NaN or infinite"
    _, damage = examine(state, rows, progress)
    if out_of_patience and not damage:  # the data got harder, and the model is well
        progress.strikes = 0
        progress.smoothed = update.loss
        progress.lowest = update.loss
    return damage


def out_of_tries(state: TrainState, progress: Progress, cause: str) -> str | None:
    """What to tell the user, if the run must be given up."""
    if progress.rollbacks < _MAX_ROLLBACKS:
        return None
    lr = state.recipe.learning_rate * progress.lr_cut
    advice = f"Start a new run with a --learning_rate well below {lr:.2g}, or none"
    if state.plan.dtype == torch.float16:
        advice += f"; or try --dtype {'bfloat16' if has_bf16(state.plan.device) else 'float32'}"
    return (
        f"the run diverged at step {progress.step}, and {progress.rollbacks} rollbacks did not cure it: "
        f"{cause}. {advice}. See docs/nan-and-resume.md."
    )


def after_rollback(healthy: Progress, failed: Progress) -> Progress:
    """The `healthy` state, with what the `failed` one has taught. The data goes on from where it was."""
    return replace(
        healthy,
        position=failed.position,
        start=failed.start,
        max_steps=failed.max_steps,
        decay_ratio=failed.decay_ratio,
        last_healthy_step=healthy.step,
        rollbacks=failed.rollbacks + 1,
        diverged_step=max(failed.step, failed.diverged_step),
        lr_cut=failed.lr_cut * (_LR_CUT if failed.rollbacks else 1),  # the first time, other data may cure it
    )
