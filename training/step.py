"""The parts of one update, in the order in which a script's loop calls them."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from cli import UserError
from training.batches import Loader, to_device
from training.devices import autocast, is_out_of_memory
from training.distributed import add_up, fail_together, local, rank, world_size
from training.loss import compiled_kernel
from training.objective import ForwardBackward
from training.state import TrainState

__all__ = ["StepResult", "accumulate_gradients", "autocast", "clip_gradients", "optimizer_step"]

_SCALE_GROWTH_INTERVAL = 1000  # updates without an overflow, after which fp16's loss scale is doubled


@dataclass
class StepResult:
    position: int  # of the update's first sequence in the data
    rate: float = 0.0  # the learning rate, filled in when the update is logged
    loss: float = math.nan  # per target token, or whatever else the batches' `denominator` counts
    grad_norm: float = math.nan  # before clipping
    targets: int = 0
    retries: list[tuple[str, str]] = field(default_factory=list)  # each one's event and explanation
    terms: dict[str, float] = field(default_factory=dict, kw_only=True)  # what else forward_backward returned

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def skipped(self) -> bool:
        return not self.finite


def accumulate_gradients(run: Any, forward_backward: ForwardBackward) -> StepResult:
    """Leave on the weights the next update's gradient, averaged over its targets on all ranks.

    The update is redone with less memory, a lower fp16 loss scale or no compiling, if need be.
    """
    state = run.state
    result, first_scale = StepResult(run.position), state.loss_scale
    while retry := _attempt(state, run.loader, result, forward_backward):
        result.retries.append(retry)
    state.safe_to_save = False  # the weights are about to change, and the step is not yet counted

    if not (result.finite and result.targets):
        state.model.zero_grad()
        state.loss_scale = first_scale  # the scale was not to blame
    elif state.plan.dtype == torch.float16:
        torch._foreach_mul_(gradients(state.model), 1 / state.loss_scale)
        state.steady_updates += 1
        if state.steady_updates >= _SCALE_GROWTH_INTERVAL:
            state.set_loss_scale(state.loss_scale * 2)
    return result


def clip_gradients(model: nn.Module, max_norm: float, norm: float) -> None:
    """Scale gradients whose joint `norm` is above `max_norm` down to it. A `max_norm` of 0 clips nothing."""
    if 0 < max_norm < norm + 1e-6:
        torch._foreach_mul_(gradients(model), max_norm / (norm + 1e-6))


def optimizer_step(optimizers: Sequence[torch.optim.Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["scheduled"] = learning_rate  # for the log
            group["lr"] = learning_rate * group.get("factor", 1.0)
        optimizer.step()
        optimizer.zero_grad()


def gradients(model: nn.Module) -> list[Tensor]:
    return [local(weight.grad) for weight in model.parameters() if weight.grad is not None]


def run_passes(
    state: TrainState, batches: Sequence[Any], result: StepResult, forward_backward: ForwardBackward
) -> None:
    """Leave the gradients, times the loss scale, on the weights, and the figures in `result`."""
    state.model.zero_grad()
    counts = torch.tensor([(len(batch.targets), batch.denominator) for batch in batches]).view(-1, 2)
    result.targets, count = add_up(counts.sum(0)).tolist()
    count = max(1, count)

    # Seeded by the place in the data, so a fork's dropout needs no random state saved.
    seed = hash((state.config.seed, result.position, rank())) % 2**32
    torch.default_generator.manual_seed(seed)
    if state.plan.device.type in ("cuda", "mps"):
        torch.get_device_module(state.plan.device).manual_seed(seed)

    scale = state.loss_scale * world_size() / count  # DDP and FSDP average over the ranks; we want the sum
    sums = sum_passes(state, batches, scale, forward_backward)
    norm = nn.utils.get_total_norm(gradients(state.model)).to(state.plan.device)
    copies = 1 if state.plan.sharded else world_size()  # of each gradient, over the ranks
    figures = torch.stack((norm**2 / copies, *sums.values()))
    squared_norm, *totals = add_up(figures).tolist()  # the update's one host sync
    result.terms = {name: total / count for name, total in zip(sums, totals, strict=True)}
    result.loss = result.terms.pop("loss")
    result.grad_norm = math.sqrt(squared_norm) / state.loss_scale


def sum_passes(
    state: TrainState, batches: Sequence[Any], scale: float, forward_backward: ForwardBackward
) -> dict[str, Tensor]:
    """Run the script's step on each micro-batch, and add up what it returns. Never waits for the device."""
    device = state.plan.device
    sums: dict[str, Any] = {}
    for number, batch in enumerate(batches, 1):
        # DDP syncs once, on the last. FSDP must reduce each time, or every rank would hold whole gradients.
        defer_sync = state.forward is not state.model and number < len(batches)
        with state.forward.no_sync() if defer_sync else nullcontext(), compiled_kernel(state.loss_kernel):
            terms = forward_backward(state.forward, to_device(batch, device), scale)
        if "loss" not in (terms or ()):
            raise UserError('forward_backward must return a dict of sums, with one named "loss".')
        for name, term in sorted(terms.items()):
            sums[name] = sums.get(name, 0) + torch.as_tensor(term, device=device).detach().float().sum()
    return sums


@contextmanager
def eval_mode(state: TrainState, training: bool = False) -> Iterator[None]:
    """For passes outside the updates. They run eagerly, as each of their shapes would be compiled anew."""
    modes = {module: module.training for module in state.model.modules()}
    kernel, state.loss_kernel = state.loss_kernel, None
    rehearsal, state.model.rehearsal = state.model.rehearsal, True
    if not training:
        state.model.eval()
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        state.loss_kernel = kernel
        state.model.rehearsal = rehearsal
        state.model.zero_grad()
        for module, mode in modes.items():
            module.training = mode


def _attempt(
    state: TrainState, loader: Loader, result: StepResult, forward_backward: ForwardBackward
) -> tuple[str, str] | None:
    """Run an update's passes. If they must be redone, mend the cause, and return an event and why."""
    with fail_together():  # so that all ranks can save, if the data fails one
        batches = loader.get(result.position, state.plan.batch_size)
    try:
        run_passes(state, batches, result, forward_backward)
    except (UserError, OSError):
        raise
    except Exception as error:  # the backward pass is compiled at first use, and may raise anything
        if not is_out_of_memory(error):
            return "compile", _stop_compiling(state, error)
    else:
        overflowed = math.isfinite(result.loss) and not math.isfinite(result.grad_norm)
        if overflowed and state.loss_scale > 2:
            state.set_loss_scale(state.loss_scale / 2)
            return "loss_scale", f"fp16 overflow; redone at a loss scale of {state.loss_scale:g}"
        return None
    return "out_of_memory", _use_less_memory(state)  # out here, the traceback has let go of its tensors


def _stop_compiling(state: TrainState, error: Exception) -> str:
    """A fault that is not the compiler's shows again in the eager pass."""
    if state.loss_kernel is None or world_size() > 1:  # ranks cannot redo an update
        raise error
    state.loss_kernel = None
    for block in state.model.model.layers:
        block._compiled_call_impl = None
    cause = f"torch.compile failed ({repr(error)[:200]})"
    return f"warning: {cause}; redone eagerly, and training goes on without it"


def _use_less_memory(state: TrainState) -> str:
    if state.plan.batch_size > 1:
        plan = replace(state.plan, batch_size=state.plan.batch_size // 2)
    elif not state.plan.recompute:
        plan = replace(state.plan, recompute=True)
    else:
        raise UserError(
            "out of memory at --batch_size 1 with gradient checkpointing. Free the GPU, then pass --resume."
        )
    flags = f"--batch_size {plan.batch_size}"
    if plan.recompute:
        flags += " --recompute on"
    if world_size() > 1:  # the others are inside a collective, so a retry would hang or mix up gradients
        raise UserError(f"rank {rank()} ran out of memory. Continue with: --resume {flags}")
    state.plan = plan
    state.model.model.recompute = plan.recompute
    state.model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return f"out of memory; redone with {flags}, which gives the same result"
