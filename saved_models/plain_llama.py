"""A stock LLaMA in a few lines, to tell whether model.py still computes one. A fork leaves it alone."""

import re
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Llama, ModelConfig
from saved_models.miniature import agree_up_to, miniatures
from saved_models.tensors import weight_aliases

STOCK_WEIGHT = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj"
    r"|(input|post_attention)_layernorm)))\.weight|.*\.lora_[ab]"
)


def plain_logits(weights: dict[str, Tensor], config: ModelConfig, tokens: Tensor) -> Tensor:
    """(B, T, V)."""
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    angles = torch.outer(torch.arange(tokens.shape[1]), 1 / config.rope_theta**exponents)
    cos = angles.cos()
    sin = angles.sin()

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T

    def norm(x: Tensor, name: str) -> Tensor:
        weight = weights[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, config.rms_norm_eps)

    def heads(x: Tensor, name: str) -> Tensor:
        return linear(x, name).unflatten(2, (-1, config.head_dim)).transpose(1, 2)  # (B, H, T, D)

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for number in range(config.num_hidden_layers):
        layer = f"model.layers.{number}"
        h = norm(x, f"{layer}.input_layernorm")
        q = rotate(heads(h, f"{layer}.self_attn.q_proj"))
        k = rotate(heads(h, f"{layer}.self_attn.k_proj"))
        v = heads(h, f"{layer}.self_attn.v_proj")
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@torch.no_grad()
def gives_plain_logits(model: Llama, length: int) -> bool:
    plain = partial(plain_logits, model.state_dict(), model.config)
    try:
        return agree_up_to(length, model, plain)
    except (RuntimeError, KeyError):  # a weight has another shape, or another name
        return False


def computes_stock(config: ModelConfig, step: int = 0) -> bool:
    """Whether other runtimes would compute what model.py does, over the whole context, from a saved file."""
    copies = list(miniatures(config, config.max_position_embeddings, step))
    if not copies:
        return False
    return all(_saves_each_weight(model) and gives_plain_logits(model, length) for model, length in copies)


def _saves_each_weight(model: Llama) -> bool:
    """A shared weight is saved once, and only for tied embeddings would another runtime know to share it."""
    shared = {alias for alias in weight_aliases(model) if STOCK_WEIGHT.fullmatch(alias)}
    return shared == ({"lm_head.weight"} if model.config.tie_word_embeddings else set())
