"""Run a fork's constructors as PyTorch would, without paying for weights that are about to be replaced.

The starting values themselves are chosen by `initial_weight`, in model.py.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import model as network
from cli import UserError
from model import Llama, ModelConfig
from saved_models.tensors import stored_buffers


def generator(seed: int, name: str) -> torch.Generator:
    """One for each weight, so that adding a weight changes no other."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


@contextmanager
def _constructing(seed: int, initialise: Callable[[nn.Module], None]) -> Iterator[None]:
    """Seeded, with `initialise` in place of PyTorch's default for linear layers and embeddings."""
    defaults = {kind: kind.reset_parameters for kind in (nn.Linear, nn.Embedding)}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            for kind in defaults:
                kind.reset_parameters = lambda layer: initialise(layer)  # type: ignore[assignment, method-assign]
            yield
        finally:
            for kind, default in defaults.items():
                kind.reset_parameters = default  # type: ignore[assignment, method-assign]


def without_weights(
    build: Callable[[], Llama], seed: int = 0, seen: Callable[[nn.Module], None] = lambda layer: None
) -> Llama:
    """A model whose parameters have shapes and no memory. Buffers and other attributes have their values."""
    swapped: dict[int, tuple[Tensor, nn.Parameter]] = {}

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        if weight.is_meta:
            return weight
        empty = nn.Parameter(weight.to("meta"), weight.requires_grad)
        # Emptied but held, so that no other object takes its id, and a shared weight stays shared.
        weight.data = weight.new_empty(0)
        return swapped.setdefault(id(weight), (weight, empty))[1]

    with _constructing(seed, seen), register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return build()


def allocate(model: Llama, device: torch.device) -> None:
    """Give the parameters memory, and no values. Buffers keep theirs, and shared weights stay shared."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first: dict[Tensor, str] = {}  # the first of each weight's names
    owners = {name: first.setdefault(w, name) for name, w in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=device)
    values = {name: model.get_parameter(owner) for name, owner in owners.items() if name != owner}
    for name, value in (values | {name: buffer.to(device) for name, buffer in buffers.items()}).items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, value)


def starting_values(config: ModelConfig, seed: int, small_embeddings: bool = False) -> dict[str, Tensor]:
    """A new model's parameters and stored buffers, on the CPU.

    `initial_weight` stands in for PyTorch's default, and what a constructor then does takes effect as usual.
    `small_embeddings` gives LLaMA's usual starting weights, which a tied model always has.
    """
    asked = replace(config, tie_word_embeddings=True) if small_embeddings else config
    # A module has a name only once the model is whole, so a first build finds the names, in order.
    layers: list[nn.Module] = []
    first = without_weights(lambda: Llama(config), seed, layers.append)
    names = {layer: name for name, layer in first.named_modules()}
    order = iter(layers)

    def start(name: str, weight: Tensor) -> None:
        weight.data.copy_(network.initial_weight(name, weight.shape, asked, generator(seed, name)))

    def initialise(layer: nn.Module) -> None:
        for name, weight in layer.named_parameters(names.get(next(order), "")):
            start(name, weight)

    with _constructing(seed, initialise), ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn")  # which fills uninitialised memory with NaN
        model = Llama(config)
    for name, weight in model.named_parameters():
        if weight.isnan().all():  # made with torch.empty
            start(name, weight)
    values = dict[str, Tensor](model.named_parameters()) | stored_buffers(model)
    for name, tensor in (dict(model.named_buffers()) | values).items():
        if not (tensor.isfinite() if name in values else ~tensor.isnan()).all():
            raise UserError(
                f"{name} starts with no value, or one that is not finite. Give it one in model.py; "
                "register a buffer that holds infinity with persistent=False."
            )
    return values
