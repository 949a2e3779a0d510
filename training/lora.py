"""LoRA (Hu et al., 2021): train a low-rank change to each matrix of the layers, and freeze the rest.

As in QLoRA (Dettmers et al., 2023), the frozen matrices may be held in 4 bits.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cli import UserError, import_extra
from model import Llama
from saved_models.tensors import NamedTensors
from saved_models.weights import LORA_SCALE
from tokenizer.base import Tokenizer
from training.distributed import full_tensor

_BLOCK = 64  # weights in NF4 that share one fp32 scale
_BLOCK_BYTES = _BLOCK // 2 + 4


class _LoraLinear(nn.Module):
    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__()
        self.weight = weight
        self.lora_a = nn.Parameter(torch.empty(rank, weight.shape[1]))
        self.lora_b = nn.Parameter(torch.empty(weight.shape[0], rank))

    def forward(self, x: Tensor) -> Tensor:
        out = self.frozen(x)
        low_rank = F.linear(x, self.lora_a) * LORA_SCALE
        return out + F.linear(low_rank, self.lora_b)

    def frozen(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class _Nf4Linear(_LoraLinear):
    """`weight` is bytes: the 4-bit codes, then the blocks' scales. bitsandbytes makes and reads them."""

    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__(weight, rank)
        self.shape = weight.shape
        self.dtype = weight.dtype
        self.blocks = math.ceil(weight.numel() / _BLOCK)
        packed = torch.empty(self.blocks * _BLOCK_BYTES, dtype=torch.uint8)
        self.weight = nn.Parameter(packed, requires_grad=False)

    def pack(self, matrix: Tensor) -> Tensor:
        quantize = import_extra("bitsandbytes", "nf4").functional.quantize_4bit
        codes, state = quantize(matrix.to(self.weight.device), blocksize=_BLOCK, quant_type="nf4")
        spare = self.blocks * _BLOCK // 2 - codes.numel()  # in the last block, at two codes a byte
        codes = F.pad(codes.flatten(), (0, spare))
        return torch.cat((codes, state.absmax.view(torch.uint8)))

    def frozen(self, x: Tensor) -> Tensor:
        import bitsandbytes as bnb

        codes = self.weight[: (self.shape.numel() + 1) // 2]
        scales = self.weight[-4 * self.blocks :].view(torch.float32)
        state = bnb.functional.QuantState(
            scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=self.dtype
        )
        return bnb.matmul_4bit(x.to(self.dtype), codes, state)  # its backward pass keeps only the codes


def quantized(model: Llama, tensors: NamedTensors) -> NamedTensors:
    """Each tensor as the model holds it, one at a time. One of a wrong shape is left to be refused."""
    layers = {f"{name}.weight": m for name, m in model.named_modules() if isinstance(m, _Nf4Linear)}
    for name, tensor in tensors:
        if name in layers and tensor.shape == layers[name].shape:
            tensor = layers[name].pack(tensor)
        yield name, tensor


def parameter_count(weight: Tensor) -> int:
    """The number of parameters that it stands for."""
    return weight.numel() // _BLOCK_BYTES * _BLOCK if weight.dtype == torch.uint8 else weight.numel()


def add_lora(model: Llama, rank: int, frozen_dtype: torch.dtype, quantize: str | None = None) -> None:
    """Rebuild a model that has no values yet."""
    if quantize:
        import_extra("bitsandbytes", "nf4")
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight = nn.Parameter(module.weight.to(frozen_dtype), requires_grad=False)
    model.tie_weights()
    layer = _Nf4Linear if quantize else _LoraLinear
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear) and module.bias is None:
            model.model.layers.set_submodule(name, layer(module.weight, rank))  # type: ignore[arg-type]


@torch.no_grad()
def check_end_token(model: Llama, tokenizer: Tokenizer) -> None:
    """A frozen output layer can choose a token only if that token's row stands apart from the others.

    Tokens added to a trained model start as the mean of the rows, and unused ones end up alike.
    """
    end = tokenizer.chat.stop_ids[0]
    rows = full_tensor(model.lm_head.weight)
    parts = rows.split(4096)  # so that there is no fp32 copy of the whole
    mean = sum(part.float().sum(0) for part in parts) / len(rows)
    distances = torch.cat([(part.float() - rows[end]).norm(dim=1) for part in parts])
    to_nearest = distances.kthvalue(2).values.item()  # the first is the row itself
    to_mean = (rows[end] - mean).norm().item()
    if min(to_nearest, to_mean) <= 0.1 * distances.median().item():
        raise UserError(
            f"this model has never learnt its end token, {tokenizer.controls.get(end, end)}, and LoRA leaves "
            "the output layer frozen, so its answers would never end. Leave out --lora_rank, or start from a "
            "model that has been tuned for chat."
        )


def initial_adapter(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if name.endswith("lora_b"):
        return torch.zeros(shape)  # so that training starts from the base model itself
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def find_adapters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
