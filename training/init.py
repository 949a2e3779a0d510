"""Building a model without its weights, and giving a new one its starting values.

The values themselves are chosen by `initial_weight`, in model.py.
"""

import zlib
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

import model as network
from cli import UserError
from model import Llama, ModelConfig
from saved_models.miniature import seeded
from saved_models.tensors import is_finite, saved_tensors, weight_aliases


def generator(seed: int, name: str) -> torch.Generator:
    """One for each weight, so that adding a weight changes no other."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def starting_values(config: ModelConfig, seed: int, starting_weights: str = "tuned") -> dict[str, Tensor]:
    """A new model's parameters and stored buffers, on the CPU.

    `initial_weight` replaces PyTorch's defaults. A weight that a constructor has set or changed is kept.
    """
    model, unset = _build(config, seed)
    for name, weight in model.named_parameters():
        if weight in unset:
            start = network.initial_weight(
                name, weight.shape, config, generator(seed, name), starting_weights
            )
            weight.data.copy_(start)

    values = saved_tensors(model)
    faulty = [name for name, tensor in values.items() if not is_finite(tensor)]
    faulty += [name for name, buffer in model.named_buffers() if buffer.isnan().any()]
    if faulty:
        raise UserError(
            f"{faulty[0]} starts with no value, or one that is not finite. Give it one in model.py; "
            "register a buffer that holds infinity with persistent=False."
        )
    return values


def _build(config: ModelConfig, seed: int) -> tuple[Llama, set[Tensor]]:
    """An ordinary model, and those of its weights that hold only PyTorch's default, or no value at all."""
    random_states: dict[nn.Module, Tensor] = {}  # from just before each layer drew PyTorch's default

    def note_random_state(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            random_states.setdefault(module, torch.get_rng_state())

    with seeded(seed):
        with _EmptyIsNan(), register_module_parameter_registration_hook(note_random_state):
            model = Llama(config)
        unset: set[Tensor] = {weight for weight in model.parameters() if weight.isnan().all()}
        for layer, random_state in random_states.items():
            unset.update(_still_default(layer, random_state))
    return model, unset


def _still_default(layer: nn.Module, random_state: Tensor) -> list[Tensor]:
    """Draw PyTorch's default again, and return the weights that equal it."""
    again: Any = deepcopy(layer)
    torch.set_rng_state(random_state)
    kind = nn.Linear if isinstance(layer, nn.Linear) else nn.Embedding
    kind.reset_parameters(again)  # not a subclass's own, which counts as a constructor
    weights = {name: getattr(layer, name, None) for name in ("weight", "bias")}
    return [
        weight
        for name, weight in weights.items()
        if weight is not None and torch.equal(weight, getattr(again, name))
    ]


class _EmptyIsNan(TorchFunctionMode):
    """Inside, `torch.empty` gives NaN and not whatever was in memory, so a value that is never set shows."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, Tensor.new_empty) and result.is_floating_point():
            result.detach().fill_(torch.nan)
        return result


class _NoValuesToDraw(TorchFunctionMode):
    """For a weight without memory `nn.init.normal_` does nothing, yet it takes seconds to import its code."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def without_weights(build: Callable[[], Llama], seed: int = 0) -> Llama:
    """A model whose parameters have shapes and no memory. Buffers and other attributes have their values."""
    replacements: dict[Tensor, nn.Parameter] = {}  # so that a shared weight stays shared

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta:
            return weight
        if weight not in replacements:
            replacements[weight] = nn.Parameter(weight.to("meta"), weight.requires_grad)
            weight.data = weight.new_empty(0)  # as a key it lives on, so let its memory go
        return replacements[weight]

    with seeded(seed), _NoValuesToDraw(), register_module_parameter_registration_hook(to_meta):
        return build()


def allocate(model: Llama, device: torch.device) -> None:
    """Give the parameters memory, and no values. Buffers keep theirs, and shared weights stay shared."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    aliases = weight_aliases(model)
    model.to_empty(device=device)  # which loses both
    for name, buffer in buffers.items():
        _assign(model, name, buffer.to(device))
    for alias, name in aliases.items():
        _assign(model, alias, model.get_parameter(name))


def _assign(model: Llama, name: str, tensor: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)
