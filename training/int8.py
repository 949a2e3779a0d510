"""--int8: the layers' matrix products in training, quantised on the fly by torchao. Weights stay in fp32."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cli import UserError, import_extra

_KERNEL_ERROR = 0.05  # relative. On random numbers, rounding to int8 gives about 1%.


class _Products(NamedTuple):
    """Which are in int8. torchao's own config is a dataclass, at which torch.compile breaks the graph."""

    output: bool = True
    grad_input: bool = True
    grad_weight: bool = True


@functools.cache
def _int8_linear() -> type:
    torchao = import_extra("torchao.prototype.quantized_training.int8_mixed_precision", "int8")

    class Int8Linear(torchao.Int8MixedPrecisionTrainingLinear):  # type: ignore[name-defined]
        def forward(self, x: Tensor) -> Tensor:
            if not self.training:  # validation and sampling compute what the saved model will
                return nn.functional.linear(x, self.weight, self.bias)
            # torchao computes in its input's precision, and does not follow autocast.
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            return super().forward(x.contiguous())

    return Int8Linear


def use_int8(layers: nn.Module) -> None:
    """In place, so that the weights and their names stay as they are."""
    kind = _int8_linear()
    for module in layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = kind
            module.config = _Products()  # type: ignore[assignment]


def switch_on_int8(model: nn.Module) -> None:
    """In a model that is otherwise in eval mode, where its layers would compute without it."""
    for module in model.modules():
        if isinstance(module, _int8_linear()):
            module.train()  # type: ignore[attr-defined]


def check_int8_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """On one layer of random numbers, where rounding is small. In a trained model it need not be."""
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = torch.randn(3, 128, 128, generator=generator).to(device)
    layer = nn.Linear(128, 128, bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    use_int8(layer)
    expected = {
        "output": x @ weight.T,
        "input's gradient": upstream @ weight,
        "weight's gradient": upstream.T @ x,
    }

    way_out = "Install the torchao that matches this torch, or give the command again without --int8."
    inputs = x.to(dtype, copy=True).requires_grad_()
    try:
        out = layer(inputs)
        found = [out, *torch.autograd.grad(out, (inputs, layer.weight), upstream.to(out.dtype))]
    except RuntimeError as error:
        raise UserError(f"--int8 fails on a single layer ({error!r:.200}). {way_out}") from error
    for ours, (name, exact) in zip(found, expected.items(), strict=True):
        gap = ((ours - exact).norm() / exact.norm()).item()
        if not gap < _KERNEL_ERROR:  # also if NaN
            raise UserError(f"--int8 differs from a plain layer, by {gap:.0%} in the {name}. {way_out}")
