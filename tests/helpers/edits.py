"""Edits to the text of model.py, as a researcher would make them, applied in this process."""

import inspect
from contextlib import contextmanager

import pytest

import model

SDPA = "return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)"
FIRST_LINE = "        is_causal = mask is None and"  # of `attend`
DISTANCE = """
        index = torch.arange(k.shape[2], device=q.device)
        distance = index[-q.shape[2] :, None] - index
        seen = distance >= 0 if mask is None else mask
"""


def window(size, layers="True"):
    """Where the guide says, for every path."""
    edit = f"{DISTANCE}        if {layers}:\n            mask = seen & (distance < {size})\n"
    return [(FIRST_LINE, edit + FIRST_LINE)]


def window_in_the_plain_branch(size):
    line = "cos, sin = _rotary_angles(self.config, torch.arange(length, device=device))\n"
    mask = f"torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - {size})"
    return [(line, f"{line}            mask = {mask}\n")]


def in_sdpa(option):
    return [(SDPA, f"{SDPA[:-1]}, {option})")]


def rotation(expression):
    return [("return torch.addcmul(x * cos, partners, sin).to(x.dtype)", f"return {expression}")]


def by_hand(scores):
    """Attention written out, with `scores` as an expression of the usual ones."""
    edit = f"""k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)){DISTANCE}
        scores = q @ k.mT / self.head_dim**0.5
        return ({scores}).masked_fill(~seen, -torch.inf).softmax(-1) @ v"""
    return [(SDPA, edit)]


LAYERS = "nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))"
SHARED_LAYERS = [(LAYERS, "nn.ModuleList([Block(config, 0)] * config.num_hidden_layers)")]
LOOPED_LAYERS = [("for block in self.layers:", "for block in [*self.layers, *self.layers]:")]
NO_POSITIONS = rotation("x")
PARTIAL_ROPE = rotation("torch.where(torch.arange(x.shape[-1]) % 2 == 0, x * cos + partners * sin, x)")
ALIBI = NO_POSITIONS + by_hand("scores - distance / 2 ** torch.arange(1, q.shape[1] + 1)[:, None, None]")
SINKS = [(FIRST_LINE, f"{DISTANCE}        mask = seen & ((distance < 8) | (index < 2))\n{FIRST_LINE}")]
TOKEN_SHIFT = [("self.mlp(self.post_attention_layernorm(x))", "self.mlp(F.pad(x, (0, 0, 1, -1)) + x)")]
ATTENTION_DROPOUT = in_sdpa("dropout_p=0.1 if self.training else 0.0")
MLP = "self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))"
MLP_DROPOUT = [(MLP, f"F.dropout({MLP}, 0.3, self.training)")]


@contextmanager
def edited(replacements):
    """Inside, model.py's functions and methods have the code that these replacements give them."""
    source = inspect.getsource(model)
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    fork = {"__name__": "model"}
    exec(compile(source, "edited model.py", "exec"), fork)
    with pytest.MonkeyPatch.context() as patch:
        for name, ours in vars(model).items():
            if getattr(ours, "__module__", None) != "model" or ours is model.ModelConfig:
                continue
            pairs = [(ours, fork[name])]
            if inspect.isclass(ours):
                pairs = [(vars(ours)[key], vars(fork[name])[key]) for key in vars(fork[name])]
            for function, changed in pairs:
                if inspect.isfunction(function):
                    patch.setattr(function, "__code__", changed.__code__)
        yield
