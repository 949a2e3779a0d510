"""A stock LLaMA in a few lines, to tell whether model.py still computes one. A fork leaves it alone."""

from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Llama, ModelConfig


def plain_logits(weights: dict[str, Tensor], config: ModelConfig, tokens: Tensor) -> Tensor:
    """(T, V), of one sequence."""
    size = config.head_dim
    angles = torch.arange(len(tokens))[:, None] / config.rope_theta ** (torch.arange(0, size, 2) / size)

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").unflatten(1, (-1, size)).transpose(0, 1) for n in "qkv"
        )
        h = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(h.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@torch.no_grad()
def gives_plain_logits(model: Llama, tokens: Tensor) -> bool:
    found, expected = model(tokens[None])[0], plain_logits(model.state_dict(), model.config, tokens)
    return bool((found - expected).norm() < 1e-3 * expected.norm())


@torch.no_grad()
def computes_stock(config: ModelConfig) -> bool:
    """Tried on a narrow copy, with weights large enough to show what a new model's would hide."""
    narrow: dict = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = ModelConfig(**asdict(config) | narrow)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        tokens = torch.randint(64, (min(config.max_position_embeddings, 1024),))
        try:
            model = Llama(config).eval()
            for name, weight in model.named_parameters():
                weight.normal_(float(weight.ndim == 1), 0.12 if ".layers." in name else 1.0)
            return gives_plain_logits(model, tokens)
        except (RuntimeError, KeyError, AssertionError):  # a fork that cannot take this shape
            return False
