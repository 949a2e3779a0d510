"""AdamW, and Muon for the layers' matrices. To add an optimizer, see OPTIMIZERS."""

import itertools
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
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, *((x, factor) if tall else (factor, x)), beta=3.4445)
    return x


def _rounds(weights: list[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Batches of weights of one shape, at most one for each rank at a time."""
    for shape, same in itertools.groupby(sorted(weights, key=lambda w: w.shape), lambda w: w.shape):
        alike = list(same)
        size = max(1, min(BATCH_ELEMENTS // shape.numel(), -(-len(alike) // world_size())))
        batches = [alike[start : start + size] for start in range(0, len(alike), size)]
        yield from (batches[start : start + world_size()] for start in range(0, len(batches), world_size()))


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
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            gradients = [local(weight.grad) for weight in weights]
            momenta = [local(self.state[weight]["momentum"]) for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            torch._foreach_lerp_(gradients, momenta, group["momentum"])  # Nesterov's look-ahead
            torch._foreach_mul_(list(map(local, weights)), 1 - group["lr"] * group["weight_decay"])
            for batches in _rounds(weights):
                self._update(batches, group["lr"])

    def _update(self, batches: list[list[Tensor]], lr: float) -> None:
        """Rank i orthogonalises the whole of batch i and shares it, so the update is that of one process."""
        shape, device, mine = batches[0][0].shape, batches[0][0].device, []
        for owner, batch in enumerate(batches):
            directions = [full_tensor(weight.grad) for weight in batch]  # under FSDP every rank takes part
            if owner == rank():
                mine = directions
        del directions
        if mine:
            result = _orthogonalise(torch.stack(mine).view(-1, *shape[-2:]), self._dtype).view(-1, *shape)
        alpha = -lr * 0.2 * max(shape[-2:]) ** 0.5  # AdamW's size (Liu et al., 2025): one rate serves both
        for owner, batch in enumerate(batches):
            if owner == rank():
                updates = result
            else:
                updates = torch.empty(len(batch), *shape, dtype=self._dtype, device=device)
            rows = list(map(own_rows, broadcast(updates, owner).float(), batch))
            torch._foreach_add_(list(map(local, batch)), rows, alpha=alpha)


def _muon_and_adamw(weights: Weights, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    matrices = {name: weight for name, weight in weights.items() if ".layers." in name and weight.ndim > 1}
    rest = {name: weight for name, weight in weights.items() if name not in matrices}
    muon = _Muon(list(matrices.values()), recipe, dtype)
    return [muon, *_adamw(rest, recipe, dtype)] if rest else [muon]


def _adamw(weights: Weights, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    rest = dict(weights)
    groups: list[dict[str, Any]] = []
    if factor := recipe.embedding_factor:  # they shrink by the same share an update as the matrices do
        tables = [rest.pop(name) for name in weights if name.endswith("embed_tokens.weight")]
        eps = 1e-10  # weights a hundred times larger have gradients as much smaller
        decay = recipe.weight_decay / factor
        groups.append({"params": tables, "factor": factor, "weight_decay": decay, "eps": eps})
    for decays in (True, False):
        members = [weight for weight in rest.values() if (weight.ndim > 1) == decays]
        decay = recipe.weight_decay if decays else 0.0
        groups.append({"params": members, "factor": recipe.adamw_factor, "weight_decay": decay})
    adamw = torch.optim.AdamW(groups, betas=(recipe.adamw_beta1 or recipe.beta1, recipe.beta2), fused=True)
    for weight in weights.values():
        means = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        adamw.state[weight] = {"step": torch.zeros((), device=weight.device), **means}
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
        group["factor"] = float(group["lr"] / groups[0]["lr"]) if groups[0].get("lr") else 1.0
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
