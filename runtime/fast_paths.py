"""The check at start-up that the loss, as training computes it, is `cross_entropy(model(x))`."""

import math
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cli import UserError
from corpus.rows import Rows
from saved_models.tensors import stored_buffers
from training.batches import MicroBatch
from training.devices import autocast
from training.distributed import all_reduce, local
from training.loss import compiled_kernel, cross_entropy_sum
from training.optimizer import trained_weights
from training.state import TrainState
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
    inputs = torch.from_numpy(np.vstack([row.inputs] * plan.batch_size)).to(plan.device)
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
            logits = [model(part)[0] for part in inputs[:1, :count].tensor_split([cut] if cut else [], 1)]
            return F.cross_entropy(torch.cat(logits).float(), batch.targets, reduction="sum")
        found = []  # before a fork adds its own terms

        def keep(hidden: Tensor, weight: Tensor) -> Tensor:
            found.append(cross_entropy_sum(batch)(hidden, weight))
            return found[0]

        part = np.s_[:, :] if "torch.compile" in paths else np.s_[:1, :count]  # it compiles for one shape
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
            for name, weight in trained_weights(model).items():
                if weight.ndim == 1 and ".layers." not in name:
                    groups.append([weight])
            found = [torch.cat([_gradient(weight) for weight in group]) for group in groups if group]
        model.zero_grad()
        return found

    # A new model's logits are too small to show a soft-cap, so for once they are made large.
    enlarged = model.model.norm.register_forward_hook(lambda _, __, out: 128 * out)
    with enlarged, torch.no_grad(), rehearsing(state), autocast(model):
        if (error := _error([loss([_CHUNKED])], [loss([])])) > 0.02:
            raise _differs(_CHUNKED, error)

    in_use = {"varlen_attn": plan.varlen and cut, "--int8": plan.int8, "torch.compile": state.loss_kernel}
    paths, plain = [_CHUNKED, *filter(in_use.get, in_use)], gradients([])
    if (error := _error(gradients(paths), plain)) > _MOST_ERROR:
        allowed = _MOST_ERROR + 2 * _error(gradients([]), plain)  # under dropout any two passes differ
        for number, path in enumerate(paths if error > allowed else ()):
            if _error(gradients(paths[: number + 1]), plain) > allowed:
                raise _differs(path, error)
    model.model.varlen = plan.varlen
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


def _differs(path: str, error: float) -> UserError:
    return UserError(f"{path} differs from cross_entropy(model(x)) by {error:.0%}. {_WAYS_OUT[path]}.")


def _gradient(weight: Tensor) -> Tensor:
    return local(weight * 0 if weight.grad is None else weight.grad).detach().flatten()


def _error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative one, over all ranks. A plain path that is not finite is for the NaN guard."""
    squares = [[x.square().sum().item() for x in (a - b, b)] for a, b in zip(found, expected, strict=True)]
    totals = all_reduce(torch.tensor(squares, dtype=torch.float64)).tolist()
    errors = [math.sqrt(gap / size) for gap, size in totals if 0 < size < math.inf]
    return max((error if math.isfinite(error) else math.inf for error in errors), default=0.0)
