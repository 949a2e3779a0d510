"""The check at start-up that the loss, as training computes it, is `cross_entropy(model(x))`."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cli import UserError
from corpus.rows import Rows
from training.batches import MicroBatch
from training.config import TrainState
from training.devices import autocast
from training.distributed import all_reduce, local
from training.init import stored_buffers
from training.loss import compiled_kernel, cross_entropy_sum
from training.optimizer import trained_weights
from training.step import rehearsing

_TOKENS = 64
_MOST_ERROR = 0.2  # relative. Rounding gives a few percent in bf16 or int8, and a wrong path far more.
_CHUNKED = "the chunked loss"
_WAYS_OUT = {
    _CHUNKED: "Training never calls lm_head: move any change to the logits into make_logits, in model.py",
    "varlen_attn": "Install another version of torch, or pass --dtype float32",
    "--int8": "Install the torchao that matches this torch, or give the command again without --int8",
    "torch.compile": "Pass --compile off",
}


def check_fast_paths(state: TrainState, rows: Rows) -> None:
    """On the start of one sequence, cut in two conversations if the data is packed."""
    model, plan, row = state.model, state.plan, rows[0]
    inputs = (
        torch.from_numpy(row.inputs).view(-1, row.inputs.shape[-1]).repeat(plan.batch_size, 1).to(plan.device)
    )
    count = min(_TOKENS, inputs.shape[1])
    cut = 0 if row.positions is None else count // 2
    positions = torch.cat((torch.arange(cut), torch.arange(inputs.shape[1] - cut))).repeat(len(inputs), 1)
    batch = MicroBatch(inputs, positions, torch.arange(count, device=plan.device), inputs[0].roll(-1)[:count])
    buffers = {name: buffer.clone() for name, buffer in stored_buffers(model).items()}

    def loss(paths: list[str]) -> Tensor:
        """With these paths switched on; with none, each conversation alone and with its full logits."""
        model.model.varlen = "varlen_attn" in paths
        for layer in model.model.layers.modules():
            if plan.int8 and isinstance(layer, nn.Linear):
                layer.training = "--int8" in paths
        if not paths:
            logits = torch.cat(
                [model(part)[0] for part in inputs[:1, :count].tensor_split([cut] if cut else [], 1)]
            )
            return F.cross_entropy(logits.float(), batch.targets, reduction="sum")
        part = (
            (slice(None),) if "torch.compile" in paths else (slice(1), slice(count))
        )  # as it is compiled for
        found = []  # before a fork adds its own terms

        def keep(hidden: Tensor, weight: Tensor) -> Tensor:
            found.append(cross_entropy_sum(batch)(hidden, weight))
            return found[0]

        model(inputs[part], positions[part] if cut else None, loss=keep)
        return found[0]

    def gradients(paths: list[str]) -> list[Tensor]:
        """The first layer's, which depend on all that follows it; and those of the last norm and any bias."""
        eager = nullcontext() if "torch.compile" in paths else rehearsing(state, training=True)
        with eager, compiled_kernel(state.loss_kernel):
            with autocast(model):
                total = loss(paths)
            total.backward()
            groups = [list(trained_weights(model.model.layers[0]).values())]
            groups += [
                [w] for name, w in trained_weights(model).items() if w.ndim == 1 and ".layers." not in name
            ]
            found = [
                torch.cat([local(w * 0 if w.grad is None else w.grad).detach().flatten() for w in one])
                for one in groups
                if one
            ]
        model.zero_grad()
        return found

    # A new model's logits are too small to show a soft-cap, so for once they are made large.
    with (
        torch.no_grad(),
        rehearsing(state),
        autocast(model),
        model.model.norm.register_forward_hook(lambda _, __, out: 128 * out),
    ):
        error = _error([loss([_CHUNKED])], [loss([])])
    wrong = _CHUNKED if error > 0.02 else None

    used = [
        _CHUNKED,
        plan.varlen and cut and "varlen_attn",
        plan.int8 and "--int8",
        state.loss_kernel and "torch.compile",
    ]
    paths, plain = [path for path in used if isinstance(path, str)], gradients([])
    if not wrong and (error := _error(gradients(paths), plain)) > _MOST_ERROR:
        allowed = _MOST_ERROR + 2 * _error(
            gradients([]), plain
        )  # a fork's dropout makes any two passes differ
        for number, path in enumerate(paths if error > allowed else ()):
            if not wrong and _error(gradients(paths[: number + 1]), plain) > allowed:
                wrong = path
    model.model.varlen = plan.varlen
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    if wrong:
        raise UserError(f"{wrong} differs from cross_entropy(model(x)) by {error:.0%}. {_WAYS_OUT[wrong]}.")


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative one, over all ranks. A plain path that is not finite is for the NaN guard."""
    squares = [
        ((one - other).square().sum().item(), other.square().sum().item())
        for one, other in zip(found, expected, strict=True)
    ]
    totals = all_reduce(torch.tensor(squares, dtype=torch.float64)).tolist()
    errors = [math.sqrt(gap / size) for gap, size in totals if 0 < size < math.inf]
    return max((error if math.isfinite(error) else math.inf for error in errors), default=0.0)
