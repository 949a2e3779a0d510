"""AdamW, and Muon for the blocks' matrices. All state exists from the start, and is loaded in place."""

from typing import Any

import torch
from torch import Tensor, nn

from training.distributed import local, own_rows, whole
from training.recipe import ADAM_BETA2, WEIGHT_DECAY, Recipe


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1, by Keller Jordan's quintic Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-20)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class _Muon(torch.optim.Optimizer):
    """Not torch.optim.Muon: that always iterates in bf16, which is slow on most CPUs and on older cards."""

    def __init__(self, matrices: list[nn.Parameter], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "factor": 1.0, "momentum": momentum})
        self._dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        for matrix in matrices:
            self.state[matrix] = {"momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - group["momentum"])
            # Under FSDP each rank works on the whole matrix, so the update is the one a single process makes.
            direction = whole(matrix.grad.lerp_(momentum, group["momentum"]))  # Nesterov's look-ahead
            update = own_rows(_orthogonalise(direction.to(self._dtype)), matrix)
            # Sized like an AdamW step (Liu et al., 2025), so that one rate serves both.
            rate = group["lr"] * 0.2 * max(matrix.shape) ** 0.5
            local(matrix).mul_(1 - group["lr"] * WEIGHT_DECAY).add_(update, alpha=-rate)


def build_optimizers(
    weights: dict[str, nn.Parameter], recipe: Recipe, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Each group's `factor` is its rate over the schedule's."""
    optimizers: list[torch.optim.Optimizer] = []
    rest = dict(weights)
    if recipe.optimizer == "muon":
        matrices = [rest.pop(name) for name in weights if ".layers." in name and weights[name].ndim == 2]
        optimizers.append(_Muon(matrices, recipe.momentum, dtype))
    if rest:
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in rest.values() if weight.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [weight for weight in rest.values() if weight.ndim < 2], "weight_decay": 0.0},
        ]
        adamw = torch.optim.AdamW(groups, betas=(recipe.momentum, ADAM_BETA2), fused=True)
        for group in adamw.param_groups:
            group["factor"] = recipe.adamw_factor
        for weight in rest.values():
            adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        optimizers.append(adamw)
    return optimizers
