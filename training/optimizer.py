"""AdamW, and Muon for the layers' matrices. To add an optimizer, see OPTIMIZERS."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cli import UserError
from training.distributed import broadcast, full_tensor, local, own_rows, rank, world_size
from training.recipe import Recipe

Weights = dict[str, nn.Parameter]
BATCH_ELEMENTS = 70_000_000  # in one batch of matrices; bounds Muon's temporaries to about 0.6 GiB in bf16


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push each singular value of (K, M, N) towards 1, by Keller Jordan's quintic Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    norms = matrices.norm(dim=(1, 2), keepdim=True) + 1e-20  # in fp32: a raw gradient may not fit in fp16
    x = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))
    del matrices
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        if tall:  # noqa: SIM108
            x = torch.baddbmm(x, x, factor, beta=3.4445)
        else:
            x = torch.baddbmm(x, factor, x, beta=3.4445)
    return x


def _batches_by_shape(weights: list[Tensor]) -> Iterator[list[list[Tensor]]]:
    """For each shape, its weights in batches: small enough for memory, and enough to give each rank one."""
    for shape in sorted({weight.shape for weight in weights}):
        alike = [weight for weight in weights if weight.shape == shape]
        fitting = max(1, BATCH_ELEMENTS // shape.numel())
        yield _split(alike, min(fitting, math.ceil(len(alike) / world_size())))


def _split(items: list, size: int) -> list[list]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class _Muon(Optimizer):
    """Not torch.optim.Muon: that takes one matrix at a time, on every rank, and always in bf16.

    A weight with more dimensions is a stack of matrices, such as a layer's experts.
    """

    def __init__(self, matrices: list[nn.Parameter], recipe: Recipe, dtype: torch.dtype) -> None:
        options = {"momentum": recipe.beta1, "weight_decay": recipe.weight_decay}
        super().__init__(matrices, {"lr": 0.0, "factor": 1.0, **options})
        self._dtype = dtype
        for matrix in matrices:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [local(weight.grad) for weight in weights]
            momenta = [local(self.state[weight]["momentum"]) for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            torch._foreach_lerp_(gradients, momenta, group["momentum"])  # Nesterov's look-ahead, in place
            shrink = 1 - group["lr"] * group["weight_decay"]
            torch._foreach_mul_([local(weight) for weight in weights], shrink)
            for batches in _batches_by_shape(weights):
                if world_size() == 1:
                    self._update(batches, group["lr"])
                else:
                    self._update_among_ranks(batches, group["lr"])

    def _update(self, batches: list[list[Tensor]], lr: float) -> None:
        for batch in batches:
            _add_updates(batch, self._orthogonal([weight.grad for weight in batch]), lr)

    def _update_among_ranks(self, batches: list[list[Tensor]], lr: float) -> None:
        """In each round, rank i orthogonalises batch i and shares it. The result is that of one process."""
        for one_round in _split(batches, world_size()):
            own_directions = []
            for owner, batch in enumerate(one_round):
                directions = [full_tensor(weight.grad) for weight in batch]  # under FSDP all ranks take part
                if owner == rank():
                    own_directions = directions
            del directions
            own_updates = self._orthogonal(own_directions) if own_directions else None
            for owner, batch in enumerate(one_round):
                updates = own_updates
                if owner != rank():
                    shape = (len(batch), *batch[0].shape)
                    updates = torch.empty(shape, dtype=self._dtype, device=batch[0].device)
                _add_updates(batch, broadcast(updates, owner), lr)

    def _orthogonal(self, directions: list[Any]) -> Tensor:
        shape = directions[0].shape
        # Given no name here, so that `_orthogonalise` can free the stack.
        matrices = _orthogonalise(torch.stack(directions).view(-1, *shape[-2:]), self._dtype)
        return matrices.view(-1, *shape)


def _add_updates(weights: list[Tensor], updates: Tensor, lr: float) -> None:
    longer_side = max(weights[0].shape[-2:])
    alpha = -lr * 0.2 * longer_side**0.5  # AdamW's size (Liu et al., 2025): one learning rate serves both
    parts = [own_rows(update, weight) for update, weight in zip(updates.float(), weights, strict=True)]
    torch._foreach_add_([local(weight) for weight in weights], parts, alpha=alpha)


def _muon_and_adamw(weights: Weights, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    matrices = []
    rest = {}
    for name, weight in weights.items():
        if ".layers." in name and weight.ndim > 1:
            matrices.append(weight)
        else:
            rest[name] = weight
    muon = _Muon(matrices, recipe, dtype)
    return [muon, *_adamw(rest, recipe, dtype)] if rest else [muon]


def _adamw(weights: Weights, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    rest = dict(weights)
    groups: list[dict[str, Any]] = []
    if factor := recipe.embedding_factor:  # they shrink by the same share an update as the matrices do
        tables = [rest.pop(name) for name in weights if name.endswith("embed_tokens.weight")]
        eps = 1e-10  # weights a hundred times larger have gradients as much smaller
        decay = recipe.weight_decay / factor
        groups.append({"params": tables, "factor": factor, "weight_decay": decay, "eps": eps})
    matrices = [weight for weight in rest.values() if weight.ndim > 1]
    vectors = [weight for weight in rest.values() if weight.ndim <= 1]
    groups.append({"params": matrices, "factor": recipe.adamw_factor, "weight_decay": recipe.weight_decay})
    groups.append({"params": vectors, "factor": recipe.adamw_factor, "weight_decay": 0.0})
    betas = (recipe.adamw_beta1 or recipe.beta1, recipe.beta2)
    adamw = torch.optim.AdamW(groups, betas=betas, fused=True)
    for weight in weights.values():  # now and not at the first step, so that a resume can fill it in place
        adamw.state[weight] = {
            "step": torch.zeros((), device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return [adamw]


# What --optimizer may name. Add yours, such as: "sgd": lambda weights, recipe, dtype: [SGD(weights.values())]
OPTIMIZERS: dict[str, Callable[[Weights, Recipe, torch.dtype], list[Optimizer]]] = {
    "muon": _muon_and_adamw,
    "adamw": _adamw,
}


def trained_weights(model: nn.Module) -> Weights:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def build_optimizers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Each group's `factor` is its learning rate over the schedule's.

    Of the groups that name none, the first follows the schedule, and the others keep their ratio to it.
    """
    if recipe.optimizer not in OPTIMIZERS:
        raise UserError(f"--optimizer {recipe.optimizer} is not known. Use one of {', '.join(OPTIMIZERS)}.")
    dtype = getattr(model, "autocast_dtype", torch.float32)
    optimizers = OPTIMIZERS[recipe.optimizer](trained_weights(model), recipe, dtype)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if "factor" not in group]
    for group in groups:
        first_lr = groups[0].get("lr")
        group["factor"] = float(group["lr"] / first_lr) if first_lr else 1.0
    return optimizers


def describe_optimizers(model: nn.Module, optimizers: list[Optimizer]) -> Iterator[str]:
    """Which weights each optimizer got, with the layers' numbers left out."""
    noise = re.compile(r"^model\.(layers\.)?|\b\d+\.|\.weight$")
    names = {weight: noise.sub("", name) for name, weight in model.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if members := dict.fromkeys(names.get(weight, "others") for weight in group["params"]):
                decay = group.get("weight_decay", 0)
                options = f"{group['factor']:.3g}x the learning rate, weight decay {decay:.3g}"
                yield f"{type(optimizer).__name__.lstrip('_')} at {options}: {', '.join(members)}"
