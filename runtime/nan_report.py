"""Replay a batch that gave NaN or infinity, with a hook on every module, to find where it began."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from corpus.rows import Rows
from storage import write_json
from training.batches import MicroBatches
from training.config import TrainState
from training.distributed import all_gather, local, on_main
from training.step import rehearsing, run_passes, with_retries


def _first_non_finite(state: TrainState, rows: Rows, indices: range) -> tuple[str | None, str | None]:
    """The module, and whether its output, its gradient or that gradient's norm was at fault."""
    found: list[tuple[str, str]] = []

    def check(name: str, what: str, tensor: Any) -> None:
        if not found and isinstance(tensor, Tensor) and not local(tensor).isfinite().all():
            found.append((name, what))

    def watch(name: str, output: Any) -> None:
        check(name, "output", output)
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda grad: check(name, "gradient", grad))

    with ExitStack() as hooks, rehearsing(state, training=True):
        for name, module in state.model.named_modules():
            label = name or "lm_head"  # the whole model's output is the loss, which takes in the output layer
            hooks.enter_context(
                module.register_forward_hook(lambda _, __, out, label=label: watch(label, out))
            )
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
    everyone = sorted(
        (pair for pairs in all_gather(found) for pair in pairs), key=lambda pair: pair[1] != "output"
    )
    return everyone[0] if everyone else (None, None)


def report_nan(folder: Path, state: TrainState, rows: Rows, step: int, position: int) -> str:
    """Write nonfinite.json, and return a line for the log."""
    indices, path = (
        range(position, position + state.config.recipe.total_batch_size),
        folder / "nonfinite.json",
    )
    module, what = with_retries(state, lambda: _first_non_finite(state, rows, indices))
    decode = state.config.tokenizer.decode
    texts = [
        {"index": index, "place": rows.locate(index), "text": decode(rows[index].inputs.ravel().tolist())}
        for index in indices[:2048]
    ]
    dtype = str(state.plan.dtype).removeprefix("torch.")
    report = {"step": step, "module": module, "non_finite": what, "dtype": dtype, "rows": texts}
    on_main(lambda: write_json(path, report))
    if module is None:
        return f"replaying the batch showed no module at fault; see {path}"
    return f"first non-finite value: the {what} of {module}; see {path}"
