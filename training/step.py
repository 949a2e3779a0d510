"""The one step that both loops take: forward and backward over the micro-batches, then the update."""

import gc
import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from cli import UserError
from corpus.rows import Rows
from training.batches import Loader, MicroBatch, micro_batches
from training.distributed import add_up, local, rank, world_size
from training.learner import Learner
from training.loss import CHUNKING, ChunkedLoss
from training.recipe import MAX_GRAD_NORM

_SCALE_GROWTH_INTERVAL = 1000
_VALIDATION_TOKENS = 2**17  # of each source


@dataclass
class StepResult:
    position: int  # of the update's first row
    rate: float
    loss: float = math.nan  # per target token
    grad_norm: float = math.nan  # before clipping
    targets: int = 0
    retries: list[tuple[str, str]] = field(default_factory=list)  # each one's event and explanation

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


def _loss_sum(learner: Learner, batch: MicroBatch, scale: float, kind: str) -> Tensor:
    device, dtype = learner.plan.device, learner.plan.dtype
    inputs, where, targets = (
        t.to(device, non_blocking=True) for t in (batch.inputs, batch.where, batch.targets)
    )
    positions = None if batch.positions is None else batch.positions.to(device, non_blocking=True)
    factor = torch.full((), scale, device=device)
    loss = ChunkedLoss(where, targets, factor, dtype, *CHUNKING[kind], learner.differentiate)
    # Autocast's cache would keep a 16-bit copy of every weight, also under recomputation.
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        return learner.forward(inputs, positions, loss=loss)


def forward_backward(
    learner: Learner, batches: list[MicroBatch], scale: float, kind: str | None = None
) -> Tensor:
    """Add the gradients of `scale` x summed loss, and return this rank's sum. Never waits for the device.

    `kind` is the device type to behave as: the memory plan traces a card's step on a CPU.
    """
    total = torch.zeros((), dtype=torch.float64, device=learner.plan.device)
    for batch in batches:
        # DDP syncs once, on the last. FSDP must reduce each time, or every rank would hold whole gradients.
        quiet = isinstance(learner.forward, nn.parallel.DistributedDataParallel) and batch is not batches[-1]
        with learner.forward.no_sync() if quiet else nullcontext():  # type: ignore[operator]
            loss = _loss_sum(learner, batch, scale, kind or learner.plan.device.type)
            loss.backward()
        total += loss.detach()
    return total


def clear_gradients(learner: Learner) -> None:
    for weight in learner.trained.values():
        weight.grad = None


def _gradients(learner: Learner) -> list[Tensor]:
    return [local(weight.grad) for weight in learner.trained.values() if weight.grad is not None]


def apply_update(learner: Learner, rate: float, gradient_factor: float) -> None:
    if gradient_factor != 1:
        torch._foreach_mul_(_gradients(learner), gradient_factor)
    for optimizer in learner.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        optimizer.step()


def compute_gradients(learner: Learner, loader: Loader, result: StepResult) -> None:
    """Leave the update's gradients, times the loss scale, on the weights, and its figures in `result`."""
    clear_gradients(learner)
    batches = loader.get(result.position, learner.plan.batch_size)
    result.targets = int(add_up(torch.tensor(sum(len(batch.targets) for batch in batches))))
    # Seeded by the place in the data, so a fork's dropout needs no random state saved.
    seed = hash((learner.blueprint.seed, result.position, rank())) % 2**32
    torch.default_generator.manual_seed(seed)
    if learner.plan.device.type == "cuda":
        torch.cuda.manual_seed(seed)
    # DDP and FSDP average over the ranks, and we want the sum.
    loss = forward_backward(learner, batches, learner.loss_scale * world_size() / max(1, result.targets))
    squares = nn.utils.get_total_norm(_gradients(learner), foreach=True).double() ** 2
    copies = 1 if learner.plan.sharded else world_size()
    loss_sum, square_sum = add_up(
        torch.stack((loss, squares / copies))
    ).tolist()  # the update's one host sync
    result.loss, result.grad_norm = (
        loss_sum / max(1, result.targets),
        math.sqrt(square_sum) / learner.loss_scale,
    )


def train_step(learner: Learner, loader: Loader, position: int, rate: float) -> StepResult:
    """One update on the rows from `position` on. If anything is not finite, nothing is changed."""
    result, loss_scale = StepResult(position, rate), learner.loss_scale
    while True:
        try:
            compute_gradients(learner, loader, result)
        except torch.OutOfMemoryError:
            pass  # dealt with below, once the traceback has let go of its tensors
        else:
            if not (result.skipped and math.isfinite(result.loss) and learner.loss_scale > 1):
                break
            learner.loss_scale, learner.steady_updates = learner.loss_scale / 2, 0
            result.retries.append(
                ("loss_scale", f"fp16 overflow; redone at a loss scale of {learner.loss_scale:g}")
            )
            continue
        result.retries.append(("out_of_memory", _use_less_memory(learner)))

    if result.skipped:
        learner.loss_scale = loss_scale  # the scale was not to blame
    elif result.targets:
        clip = min(1.0, MAX_GRAD_NORM / (result.grad_norm + 1e-6))
        apply_update(learner, rate, clip / learner.loss_scale)
        learner.steady_updates += 1
        if learner.plan.dtype == torch.float16 and learner.steady_updates >= _SCALE_GROWTH_INTERVAL:
            learner.loss_scale, learner.steady_updates = learner.loss_scale * 2, 0
    clear_gradients(learner)
    return result


def _use_less_memory(learner: Learner) -> str:
    plan = learner.plan
    if plan.batch_size == 1 and plan.recompute:
        raise UserError(
            "out of memory at --batch_size 1 with recomputation. Free the card, then pass --resume."
        )
    smaller = (
        replace(plan, batch_size=plan.batch_size // 2)
        if plan.batch_size > 1
        else replace(plan, recompute=True)
    )
    flags = f"--batch_size {smaller.batch_size}" + (" --recompute on" if smaller.recompute else "")
    if world_size() > 1:  # the others are inside a collective, so a retry would hang or mix up gradients
        raise UserError(f"rank {rank()} ran out of memory. Continue with: --resume {flags}")
    learner.plan, learner.model.model.recompute = smaller, smaller.recompute
    clear_gradients(learner)
    gc.collect()
    torch.cuda.empty_cache()
    return f"out of memory; redone with {flags}, which gives the same result"


@torch.no_grad()
def measure_loss(learner: Learner, rows: Rows, indices: range) -> tuple[float, int]:
    """The summed loss of these rows, over all ranks, and their number of targets."""
    device = learner.plan.device
    learner.model.eval()
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in micro_batches(rows, indices, learner.plan.batch_size):
        sums[0] += _loss_sum(learner, batch, 1.0, device.type)
        sums[1] += len(batch.targets)
    learner.model.train()
    loss, targets = add_up(sums).tolist()
    return loss, int(targets)


def validate(learner: Learner, sources: dict[str, Rows]) -> dict[str, float]:
    """`val_loss` over all held-out sources and, if there are several, each one's."""
    most = max(1, _VALIDATION_TOKENS // learner.blueprint.recipe.max_seq_len)
    sums = {name: measure_loss(learner, rows, range(min(len(rows), most))) for name, rows in sources.items()}
    sums = {name: pair for name, pair in sums.items() if pair[1]}
    if not sums:
        return {}
    losses = {"val_loss": sum(loss for loss, _ in sums.values()) / sum(count for _, count in sums.values())}
    if len(sums) > 1:
        losses |= {f"val_loss/{name}": loss / count for name, (loss, count) in sums.items()}
    return losses


def flops_per_token(learner: Learner, targets: int) -> float:
    """Of the model's own arithmetic: recomputation and the optimizer do not count, nor masked attention."""
    config, recipe = learner.blueprint.config, learner.blueprint.recipe
    scored = targets / (recipe.total_batch_size * recipe.max_seq_len)
    uses: list[tuple[Tensor, float]] = [(weight, 1.0) for weight in learner.model.model.layers.parameters()]
    uses.append((learner.model.lm_head.weight, scored))
    products = sum((6 if weight.requires_grad else 4) * weight.numel() * share for weight, share in uses)
    return products + 6 * config.num_hidden_layers * config.hidden_size * recipe.max_seq_len
