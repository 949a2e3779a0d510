"""Which weights go into final/, and what the user should know about them."""

from collections.abc import Iterator
from pathlib import Path

from corpus.mixing import Mix
from corpus.rows import Data
from runtime.checkpoints import healthy_checkpoint, load_checkpoint
from runtime.curves import series, whole_history
from runtime.progress import Progress
from saved_models.locate import step_of
from training.distributed import on_main
from training.state import TrainState

_WORSE_THAN_START = 0.05  # nats, which earn a warning


def load_best_weights(
    run: Path, run_id: str | None, state: TrainState, data: Data, progress: Progress
) -> tuple[int, list[str]]:
    """Go back to the best validation, if the script asks for that. Returns the step, and lines to log."""
    last = progress.step
    best = progress.best_step
    if best is None or best == last or progress.validated != last:
        return last, []
    if not (state.objective.keep_best and _is_judged_by_val_loss(data)):
        return last, []

    val_loss = f"the best val_loss, {progress.best_val_loss:.4f}"
    checkpoint = on_main(healthy_checkpoint, run, run_id, best)
    if not checkpoint or step_of(checkpoint) != best:
        return last, [f"warning: final/ is the last step, {last}. Step {best} had {val_loss}, but is damaged"]
    load_checkpoint(checkpoint, state, {})
    if best > state.config.first_step:
        return best, [f"final/ is step {best}, with {val_loss}"]
    return best, [
        f"warning: final/ is step {best}, where this run began, with {val_loss}: training did not improve on "
        f"it. The last model is in {run / 'checkpoints'}. Use more text, or a lower --learning_rate."
    ]


def _is_judged_by_val_loss(data: Data) -> bool:
    """Not the sample, which is learnt by heart; nor a mix with a source that holds nothing out."""
    if data.is_sample:
        return False
    return not isinstance(data.train, Mix) or data.train.sources.keys() <= data.validation.keys()


def warnings_at_the_end(
    run: Path, state: TrainState, data: Data, progress: Progress, probe_loss: float
) -> Iterator[str]:
    history = on_main(whole_history, run)
    curve = series(history, "val_loss")
    if data.is_sample or not curve:  # the sample's val_loss rises as it is learnt
        curve = series(history, "loss")
    losses = [loss for _, loss in curve]
    has_fallen = losses and losses[-1] < losses[0]
    assert progress.start
    rise = probe_loss - progress.start.loss  # on a few sequences, so the curve must agree
    if rise > _WORSE_THAN_START * state.objective.loss_unit and not has_fallen:
        yield (
            f"warning: the model ends worse than it began on its own training data, by {rise:.2f}. "
            "Use a lower --learning_rate, or none."
        )
    if progress.lr_cut != 1:
        lr = state.recipe.learning_rate * progress.lr_cut
        yield f"warning: the run got through only with its peak learning rate lowered to {lr:.2g}"
