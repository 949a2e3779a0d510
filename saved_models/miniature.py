"""Narrow copies of a model, on which to try what model.py's code computes.

They have all the layers and config fields, but fixed random weights in fp32. So two ways of computing agree
to a rounding error or not at all, at little cost, whatever the real model's size, precision and training.
probe.json stores what they give: a change to their shapes, weights or tokens would refuse every saved fork.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model import Llama, ModelConfig

LONGEST_MASKED = 8192  # tokens. A mask, and attention under one, cost the square of this.
_SHORT = 64  # tokens
_VOCABULARY = 64
_TOLERANCE = 1e-3  # relative, at each position. Rounding gives a few hundredths of this.
_BLOCK = 32  # positions that see each other under `_LocalAttention`


def miniatures(config: ModelConfig, length: int, step: int = 0, seed: int = 0) -> Iterator[tuple[Llama, int]]:
    """Each with the length to try it at: one with the real head size, and a narrower one for all of `length`.

    There are none if the code runs only at its real size and that is large, or only on a GPU.
    `step` is the real model's, for a layer that changes over time.
    `seed` is for whatever a constructor draws at random, other than parameters.
    """
    heads = min(config.num_attention_heads, max(2, 128 // config.head_dim))
    if 1 < config.num_key_value_heads < config.num_attention_heads:
        # With a single key-value head, no query could be paired with the wrong one.
        shapes = [_narrowed(config, heads=4, head_dim=config.head_dim, kv_heads=2)]
    else:
        shapes = [_narrowed(config, heads, config.head_dim)]
    if config.num_hidden_layers * config.hidden_size**2 <= 2**24:  # up to `base`
        shapes.append(asdict(config))  # for a fork that has a size written into its code
    short = _first_that_runs(shapes, step, seed)
    if short is None:
        return
    yield short, min(length, _SHORT)
    if length > _SHORT:
        narrowest = _narrowed(config, min(2, heads), head_dim=8)
        yield _first_that_runs([narrowest], step, seed) or short, length


def _narrowed(config: ModelConfig, heads: int, head_dim: int, kv_heads: int = 1) -> dict[str, Any]:
    is_grouped = config.num_key_value_heads < config.num_attention_heads
    return asdict(config) | {
        "vocab_size": _VOCABULARY,
        "hidden_size": heads * head_dim,
        "intermediate_size": 32,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads if is_grouped else heads,
    }


@torch.no_grad()
def _first_that_runs(shapes: list[dict[str, Any]], step: int, seed: int) -> Llama | None:
    for shape in shapes:
        with suppress(Exception), seeded(seed):  # a fork that cannot take a shape may raise anything
            model = Llama(ModelConfig(**shape)).eval()
            model.step = step
            for name, weight in model.named_parameters():
                weight.copy_(_random_weight(name, weight.shape, model.config.num_hidden_layers))
            tokens = random_tokens(min(8, model.config.max_position_embeddings))
            if model(tokens).isfinite().all():
                return model
    return None


def _random_weight(name: str, shape: torch.Size, layers: int) -> Tensor:
    """Large enough to show what a new model's weights would hide, such as a cap on scores or logits."""
    unit = (_random_bytes(name, shape) - 127.5) / 73.9  # a mean of 0, and a variance of 1
    if len(shape) < 2:
        return 1 + unit / 8
    if ".layers." not in name:
        return unit
    # Layers that added more to the residual stream would magnify each other's rounding.
    adds_to_it = name.endswith(("o_proj.weight", "down_proj.weight"))
    gain = 0.5 / math.sqrt(layers) if adds_to_it else 2.0
    return gain * unit / math.sqrt(shape[-1])


def random_tokens(length: int, seed: int = 0) -> Tensor:
    """(1, length)."""
    return _random_bytes(f"tokens {seed}", torch.Size((1, length))).long() % _VOCABULARY


def _random_bytes(name: str, shape: torch.Size) -> Tensor:
    """From a hash, since torch's own random numbers may change with its version."""
    digest = hashlib.shake_128(name.encode()).digest(shape.numel())
    return torch.frombuffer(bytearray(digest), dtype=torch.uint8).view(shape)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For what is drawn on the CPU. The caller's random numbers are left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether logits, (..., V), are the same at every position but for rounding."""
    if found.shape != expected.shape:
        return False
    gaps = (found - expected).norm(dim=-1)
    return bool((gaps <= _TOLERANCE * expected.norm(dim=-1)).all())


def agree_up_to(length: int, found: Callable[[Tensor], Tensor], expected: Callable[[Tensor], Tensor]) -> bool:
    """Whether two functions of tokens agree. With stock attention in both, the cost is linear in `length`."""

    def agree_on(length: int, cheaply: bool) -> bool:
        tokens = random_tokens(length)
        with _LocalAttention() if cheaply else nullcontext():
            with seeded(0):
                one = found(tokens)
            with seeded(0):  # so that the same dropout drops the same values
                return agree(one, expected(tokens))

    tried = min(length, LONGEST_MASKED)
    cheaply = agree_on(tried, cheaply=True)
    # One side may write the same attention in another way, and then only the full computation can tell.
    if not (cheaply or agree_on(tried, cheaply=False)):
        return False
    while tried < length:  # by doubling, so that a window shows before a mask over a long context is made
        tried = min(length, 2 * tried)
        if not agree_on(tried, cheaply):
            return False
    return True


class _LocalAttention(TorchFunctionMode):
    """Inside, causal SDPA without a mask sees only blocks of positions. Other attention is left whole.

    Two models that agree even so make the same calls to it, and so they would agree without this too.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or not kwargs.get("is_causal"):
            return function(*args, **kwargs)
        q, k, v, *rest = args
        if any(isinstance(option, Tensor) for option in (*rest, *kwargs.values())):  # a mask as well
            return function(*args, **kwargs)
        batch, _, length, _ = q.shape

        def in_blocks(x: Tensor) -> Tensor:
            blocks = F.pad(x, (0, 0, 0, -length % _BLOCK)).unflatten(2, (-1, _BLOCK))
            return blocks.transpose(1, 2).flatten(0, 1)  # (B * blocks, H, _BLOCK, D)

        out = function(in_blocks(q), in_blocks(k), in_blocks(v), *rest, **kwargs)
        out = out.unflatten(0, (batch, -1)).transpose(1, 2)
        return out.flatten(2, 3)[:, :, :length]
