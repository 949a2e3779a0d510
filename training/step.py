"""The parts of one update, in the order in which a script's loop calls them."""

import gc
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cli import UserError
from training.batches import to_device
from training.config import ForwardBackward
from training.devices import autocast as autocast  # the scripts take it from here
from training.devices import widest_float
from training.distributed import all_reduce, fail_together, local, rank, world_size
from training.loss import compiled_kernel
from training.state import TrainState

_T = TypeVar("_T")
_SCALE_GROWTH_INTERVAL = 1000  # updates without an overflow, after which fp16's loss scale is doubled


@dataclass
class Update:
    position: int  # of its first sequence in the data
    loss: float  # per target token, or whatever else the batches' `denominator` counts
    grad_norm: float  # before clipping
    targets: int
    terms: dict[str, float] = field(default_factory=dict)  # what else forward_backward returned

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def accumulate_gradients(run: Any, forward_backward: ForwardBackward) -> Update:
    """Leave on the weights the next update's gradient, averaged over its targets on all ranks."""
    state = run.state
    indices = range(run.position, run.position + state.recipe.total_batch_size)

    def passes() -> Update:
        with fail_together():  # so that all ranks can save, if the data fails one
            batches = run.loader.get(indices, state.plan.batch_size)
        return run_passes(state, batches, run.position, forward_backward)

    first_scale = state.loss_scale
    update = with_retries(state, passes)
    # A finite loss with a gradient that is not: in fp16, the loss scale may have made it overflow.
    while math.isfinite(update.loss) and not update.finite and state.loss_scale > 2:
        _set_loss_scale(state, state.loss_scale / 2)
        state.events.append(("loss_scale", f"fp16 overflow; redone at a loss scale of {state.loss_scale:g}"))
        update = with_retries(state, passes)
    state.safe_to_save = False  # the weights are about to change, and the step is not yet counted

    if not (update.finite and update.targets):
        state.model.zero_grad()
        state.loss_scale = first_scale  # the scale was not to blame
    elif state.plan.dtype == torch.float16:
        torch._foreach_mul_(gradients(state.model), 1 / state.loss_scale)
        state.steady_updates += 1
        if state.steady_updates >= _SCALE_GROWTH_INTERVAL:
            _set_loss_scale(state, state.loss_scale * 2)
    return update


def _set_loss_scale(state: TrainState, scale: float) -> None:
    state.loss_scale = scale
    state.steady_updates = 0


def clip_gradients(model: nn.Module, max_norm: float, norm: float) -> None:
    """Scale gradients whose joint `norm` is above `max_norm` down to it. A `max_norm` of 0 clips nothing."""
    if max_norm > 0:
        device = next(model.parameters()).device
        total_norm = torch.full((), norm, dtype=widest_float(device), device=device)
        nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, total_norm)


def optimizer_step(optimizers: Sequence[torch.optim.Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("factor", 1.0)
        optimizer.step()
        optimizer.zero_grad()


def gradients(model: nn.Module) -> list[Tensor]:
    return [local(weight.grad) for weight in model.parameters() if weight.grad is not None]


def run_passes(state: TrainState, batches: Any, position: int, forward_backward: ForwardBackward) -> Update:
    """Run the script's step on each micro-batch, which leaves the gradients times the loss scale."""
    device = state.plan.device
    state.model.zero_grad()
    counts = torch.zeros(2, dtype=torch.long)
    for batch in batches:
        counts += torch.tensor([len(batch.targets), batch.denominator])
    targets, denominator = all_reduce(counts).tolist()
    denominator = max(1, denominator)

    # Seeded by the place in the data, so a fork's dropout needs no random state saved.
    seed = hash((state.config.settings.seed, position, rank())) % 2**32
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)

    # DDP and FSDP average over the ranks, and we want the sum.
    scale = state.loss_scale * world_size() / denominator
    sums: dict[str, Any] = {}
    for number, batch in enumerate(batches, 1):
        # DDP syncs once, on the last. FSDP must reduce each time, or every rank would hold whole gradients.
        defer_sync = state.forward is not state.model and number < len(batches)
        syncing = state.forward.no_sync() if defer_sync else nullcontext()
        with syncing, compiled_kernel(state.loss_kernel):
            terms = forward_backward(state.forward, to_device(batch, device), scale)
        if "loss" not in (terms or ()):
            raise UserError('forward_backward must return a dict of sums, with one named "loss".')
        for name, term in sorted(terms.items()):  # in one order on all ranks
            value = torch.as_tensor(term, device=device).detach().float()
            sums[name] = sums.get(name, 0) + value.sum()

    norm = nn.utils.get_total_norm(gradients(state.model)).to(device)
    copies = 1 if state.plan.sharded else world_size()  # of each gradient, over the ranks
    figures = torch.stack((norm**2 / copies, *sums.values()))
    squared_norm, *totals = all_reduce(figures).tolist()  # the one sync with the GPU
    means = {name: total / denominator for name, total in zip(sums, totals, strict=True)}
    loss = means.pop("loss")
    grad_norm = math.sqrt(squared_norm) / state.loss_scale
    return Update(position, loss, grad_norm, targets, terms=means)


@contextmanager
def rehearsing(state: TrainState, training: bool = False, compiled: bool = False) -> Iterator[None]:
    """For passes that make no update. Most run eagerly, as each of their shapes would be compiled anew."""
    model = state.model
    modes = {module: module.training for module in model.modules()}
    kernel = state.loss_kernel
    was_rehearsal = model.rehearsal
    step = model.step  # the caller may rehearse another
    state.loss_kernel = kernel if compiled else None
    model.rehearsal = True
    if not training:
        model.eval()
    try:
        with nullcontext() if compiled else torch.compiler.set_stance("force_eager"):
            yield
    finally:
        state.loss_kernel = kernel
        model.rehearsal = was_rehearsal
        model.step = step
        model.zero_grad()
        for module, mode in modes.items():
            module.training = mode


def with_retries(state: TrainState, passes: Callable[[], _T]) -> _T:
    """Run `passes`, and again with less memory until they get through."""
    while True:
        try:
            return passes()
        except UserError:
            raise
        except Exception as error:
            if not _is_out_of_memory(error):
                if state.loss_kernel and _comes_from_the_compiler(error):
                    raise UserError(f"torch.compile failed ({error!r:.300}). Add --compile off.") from error
                raise
        state.events.append(("out_of_memory", _use_less_memory(state)))  # the traceback has let go by now


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(
        error
    )  # MPS has no class for it


def _comes_from_the_compiler(error: Exception) -> bool:
    """The backward pass is compiled at first use, and its errors have no class of their own."""
    if isinstance(error, torch._dynamo.exc.TorchDynamoException):
        return True
    return any("_aot_autograd" in frame.filename for frame in traceback.extract_tb(error.__traceback__))


def _use_less_memory(state: TrainState) -> str:
    size = state.plan.batch_size
    if size == 1 and state.plan.recompute:
        raise UserError("out of memory at --batch_size 1 with --recompute on. Free the GPU, then --resume.")
    plan = replace(state.plan, batch_size=max(1, size // 2))
    if size == 1:
        plan = replace(plan, recompute=True)
    flags = f"--batch_size {plan.batch_size}" + (" --recompute on" if plan.recompute else "")
    if world_size() > 1:  # the others are inside a collective, so a retry would hang or mix up gradients
        raise UserError(f"rank {rank()} ran out of memory. Continue with: --resume {flags}")
    state.plan = plan
    state.model.model.recompute = plan.recompute
    state.model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return f"out of memory; redone with {flags}, which gives the same result"
