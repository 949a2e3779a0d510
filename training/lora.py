"""LoRA (Hu et al., 2021): train a low-rank change to each matrix of the blocks, and freeze the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Llama

_SCALE = 2.0  # alpha / rank. Stored adapters rely on it.


class _LoraLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__()
        self.weight = weight
        self.lora_a = nn.Parameter(torch.empty(rank, weight.shape[1]))
        self.lora_b = nn.Parameter(torch.empty(weight.shape[0], rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.lora_a) * _SCALE, self.lora_b)


def add_lora(model: Llama, rank: int, frozen_dtype: torch.dtype) -> None:
    """Rebuild a model that has no values yet."""
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight = nn.Parameter(module.weight.to(frozen_dtype), requires_grad=False)
    model.tie_weights()
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear) and module.bias is None:
            model.model.layers.set_submodule(name, _LoraLinear(module.weight, rank))  # type: ignore[arg-type]


def initial_adapter(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if name.endswith("lora_b"):
        return torch.zeros(shape)  # so that training starts from the base model itself
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merge(name: str, weight: Tensor, adapters: dict[str, Tensor]) -> Tensor:
    """The base weight `name` with its adapter, if it has one, folded in."""
    layer = name.removesuffix("weight")
    if layer + "lora_a" not in adapters:
        return weight
    return torch.addmm(weight.float(), adapters[layer + "lora_b"], adapters[layer + "lora_a"], alpha=_SCALE)
