"""nonfinite.json: the module in which a NaN began, and the text that led to it."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from corpus.rows import Rows
from storage import write_json
from training.batches import MicroBatches
from training.distributed import all_gather, local, on_main
from training.state import TrainState
from training.step import rehearsing, run_passes, with_retries

_MOST_ROWS = 2048


def report_nan(path: Path, state: TrainState, rows: Rows, step: int, position: int) -> str:
    """Replay a batch that gave NaN or infinity, write where that began, and return a line for the log."""
    indices = range(position, position + state.recipe.total_batch_size)
    module, what = with_retries(state, lambda: _first_non_finite(state, rows, indices))
    decode = state.config.tokenizer.decode
    texts = [
        {"index": index, "place": rows.locate(index), "text": decode(rows[index].inputs.ravel().tolist())}
        for index in indices[:_MOST_ROWS]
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
