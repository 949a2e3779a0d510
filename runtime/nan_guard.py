"""Whether a run is healthy. The losses tell when there is trouble, and one probe of the model decides.

Nothing here depends on the clock, so that a resumed run decides alike.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corpus.rows import Rows
from runtime.checkpoints import Progress
from storage import write_json
from training.batches import MicroBatches
from training.config import TrainState
from training.devices import autocast, has_bf16
from training.distributed import all_gather, local, on_main
from training.step import Update, rehearsing, run_passes, with_retries

# These three are in nats, and are multiplied by the objective's `loss_unit`.
_MARGIN = 1.0  # above the lowest so far, a loss is high
_MARGIN_OVER_START = 0.3
_MARGIN_AFTER_CUT = 0.1  # in its place, once the learning rate has had to be lowered

_PATIENCE = 10  # a high loss adds 1 to `trouble`, a skip adds 3, and a good update takes 1 away
_MAX_ROLLBACKS = 5  # over one stretch of the run
_LR_CUT = 0.3
_DEAD = 1e-3  # nats by which log-probabilities differ between inputs, below which the model ignores them


def watch(progress: Progress, update: Update, loss_unit: float) -> None:
    """Count an update's trouble."""
    high_loss = progress.lowest is not None and update.loss > progress.lowest + _MARGIN * loss_unit
    no_gradient = update.targets and update.loss > 0 and update.grad_norm == 0
    if not update.finite:
        progress.trouble += 3
    elif high_loss or no_gradient:
        progress.trouble += 1
    elif update.targets:
        progress.trouble = max(0, progress.trouble - 1)
        progress.smoothed = 0.9 * (progress.smoothed or update.loss) + 0.1 * update.loss
        progress.lowest = min(progress.lowest or math.inf, progress.smoothed)


def probe(state: TrainState, rows: Rows, position: int) -> tuple[float, float]:
    """The script's own loss on a few sequences, and how much the model's output depends on its input."""
    indices = range(position, position + min(8, max(2, 4096 // state.config.row_tokens)))
    ids = torch.randint(state.config.shape.vocab_size, (1, 32), generator=torch.Generator().manual_seed(0))

    def passes() -> tuple[float, float]:
        with rehearsing(state):
            state.model.step = state.config.first_step  # for an objective that changes over time
            batches = MicroBatches(rows, indices, state.plan.batch_size)
            loss = run_passes(state, batches, position, state.objective.forward_backward).loss
            with torch.no_grad(), autocast(state.model):
                logits = state.model(ids.to(state.plan.device))[0].float()
        return loss, all_gather(logits.log_softmax(1).std(0).mean().item())[0]

    return with_retries(state, passes)


def note_start(state: TrainState, rows: Rows, progress: Progress) -> None:
    """The probe takes its sequences from past the run's end, so that no one update favours them."""
    recipe = state.config.recipe
    updates_left = (recipe.most_steps or recipe.max_steps) - progress.step
    position = progress.position + updates_left * recipe.total_batch_size
    loss, variation = probe(state, rows, position)
    progress.start = [position, loss if math.isfinite(loss) else math.inf, variation]


def examine(state: TrainState, rows: Rows, progress: Progress) -> tuple[float, str | None]:
    """The probe's loss, and what makes the model unfit to end on or to go back to, if anything."""
    assert progress.start
    position, first_loss, first_variation = progress.start
    loss, variation = probe(state, rows, int(position))
    over_start = _MARGIN_OVER_START if progress.lr_cut == 1 else _MARGIN_AFTER_CUT
    for before, margin in ((first_loss, over_start), (progress.lowest_probe or math.inf, _MARGIN)):
        if math.isfinite(before) and not loss <= before + margin * state.objective.loss_unit:
            return loss, f"the loss has blown up (from {before:.2f} to {loss:.2f} on the same sequences)"
    alive = variation > min(_DEAD, first_variation / 10)
    return loss, None if alive else "the model's output no longer depends on its input"


def judge_checkpoint(state: TrainState, rows: Rows, progress: Progress, scheduled: bool) -> None:
    """A rollback goes only to a `scheduled` save, and not to one that the clock or a signal asked for."""
    loss, damage = examine(state, rows, progress)
    progress.healthy = not damage
    if scheduled and not damage and not progress.trouble:
        progress.last_healthy_step = progress.step
        progress.lowest_probe = min(progress.lowest_probe or math.inf, loss)
        if progress.step > progress.trouble_step:
            progress.rollbacks = 0


def find_divergence(state: TrainState, rows: Rows, progress: Progress, update: Update) -> str | None:
    """Why the run must go back, if it must. Costs nothing until there is trouble, or the run ends."""
    out_of_patience = progress.trouble >= _PATIENCE
    if not out_of_patience and progress.step < state.config.recipe.max_steps:
        return None
    if not update.finite and (out_of_patience or progress.smoothed is None):
        return "the loss or its gradient keeps being NaN or infinite"
    damage = examine(state, rows, progress)[1]
    if out_of_patience and not damage:  # the data got harder, and the model is well
        progress.trouble, progress.smoothed, progress.lowest = 0, update.loss, update.loss
    return damage


def out_of_tries(state: TrainState, progress: Progress, cause: str) -> str | None:
    """What to tell the user, if the run must be given up."""
    if progress.rollbacks < _MAX_ROLLBACKS:
        return None
    lr = state.config.recipe.learning_rate * progress.lr_cut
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
        last_healthy_step=healthy.step,
        rollbacks=failed.rollbacks + 1,
        trouble_step=max(failed.step, failed.trouble_step),
        lr_cut=failed.lr_cut * (_LR_CUT if failed.rollbacks else 1),
    )


def report_nan(path: Path, state: TrainState, rows: Rows, step: int, position: int) -> str:
    """Replay a batch that gave NaN or infinity, write where that began, and return a line for the log."""
    indices = range(position, position + state.config.recipe.total_batch_size)
    module, what = with_retries(state, lambda: _first_non_finite(state, rows, indices))
    decode = state.config.tokenizer.decode
    texts = [
        {"index": index, "place": rows.locate(index), "text": decode(rows[index].inputs.ravel().tolist())}
        for index in indices[:2048]
    ]
    dtype = str(state.plan.dtype).removeprefix("torch.")
    report = {"step": step, "module": module, "non_finite": what, "dtype": dtype, "rows": texts}
    on_main(write_json, path, report)
    if module is None:
        return f"replaying the batch showed no module at fault; see {path}"
    return f"first non-finite value: the {what} of {module}; see {path}"


def _first_non_finite(state: TrainState, rows: Rows, indices: range) -> tuple[str | None, str | None]:
    """The module, and whether its output, its gradient or that gradient's norm was at fault."""
    found: list[tuple[str, str]] = []

    def check(name: str, what: str, tensor: Any) -> None:
        if not found and isinstance(tensor, Tensor) and not local(tensor).isfinite().all():
            found.append((name, what))

    def hook(name: str, module: Any, inputs: Any, output: Any) -> None:
        check(name, "output", output)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(check, name, "gradient"))

    with ExitStack() as hooks, rehearsing(state, training=True):
        for name, module in state.model.named_modules():  # the whole model's output is lm_head's loss
            hooks.enter_context(module.register_forward_hook(partial(hook, name or "lm_head")))
        batches = MicroBatches(rows, indices, state.plan.batch_size)
        run_passes(state, batches, indices.start, state.objective.forward_backward)
        gradients = [
            (name.rpartition(".")[0], local(weight.grad))
            for name, weight in reversed(list(state.model.named_parameters()))
            if weight.grad is not None
        ]
    for name, gradient in gradients:
        check(name, "gradient", gradient)
    for name, gradient in gradients:  # finite values can still have a square that overflows
        check(name, "gradient norm", gradient.norm())
    # Ranks catch NaN from each other through the gradients, so an output is the likelier origin.
    everyone = [pair for pairs in all_gather(found) for pair in pairs]
    return min(everyone, key=lambda pair: pair[1] != "output", default=(None, None))
