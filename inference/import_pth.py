"""Converts baby-llama2-chinese's .pth files: bare state dicts under Meta's names, with no config."""

import re
from pathlib import Path

import torch

from cli import UserError
from model import Llama, ModelConfig
from training.build import fill

_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_CONSTANTS = (".mask", "freqs_cos", "freqs_sin")  # stored with the weights; our model computes them


def load_pth(path: Path, n_heads: int, context: int) -> Llama:
    weights = _read(path)
    config = _config_of(weights, n_heads, context, path)
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    model = Llama(config)
    fill(dict(model.named_parameters()), weights.items(), path)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # They rotate feature 2i with 2i + 1; we rotate i with i + head_dim / 2.
            pairs = weight.data.unflatten(0, (-1, config.head_dim // 2, 2))  # (H, D / 2, 2, C)
            weight.data = pairs.transpose(1, 2).flatten(0, 2)
    return model.eval()


def _config_of(weights: dict[str, torch.Tensor], n_heads: int, context: int, path: Path) -> ModelConfig:
    try:
        embedding = weights["model.embed_tokens.weight"]
        vocab_size, hidden_size = embedding.shape
        tied = torch.equal(weights["lm_head.weight"], embedding)
        kv_size = len(weights["model.layers.0.self_attn.k_proj.weight"])
        intermediate_size = len(weights["model.layers.0.mlp.up_proj.weight"])
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{path}: not a baby-llama2-chinese state dict ({error!r}).") from error
    head_dim = hidden_size // n_heads
    if hidden_size % (2 * n_heads) or kv_size % head_dim or hidden_size % kv_size:
        raise UserError(f"--n_heads {n_heads} does not fit {path}, of hidden size {hidden_size}. Correct it.")
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=sum(name.endswith("q_proj.weight") for name in weights),
        num_attention_heads=n_heads,
        num_key_value_heads=kv_size // head_dim,
        max_position_embeddings=context,
        tie_word_embeddings=tied,
        rms_norm_eps=1e-5,
        rope_theta=10_000.0,
    )


def _read(path: Path) -> dict[str, torch.Tensor]:
    """The file's tensors, under our names."""
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"{path}: damaged, or holds more than tensors, which could run code.") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path}: not a bare state dict. Save model.state_dict() alone.")
    weights = {}
    for key, weight in state.items():
        name = re.sub(r"^(_orig_mod\.|module\.)+", "", str(key))  # from torch.compile and DDP
        if name.endswith(_CONSTANTS):
            continue
        if not weight.isfinite().all():
            raise UserError(f"{path}: {name} holds NaN or infinity. Use an earlier checkpoint.")
        weights[_our_name(name)] = weight
    return weights


def _our_name(name: str) -> str:
    if name == "output.weight":
        return "lm_head.weight"
    for theirs, ours in _NAMES.items():
        name = name.replace(theirs, ours)
    return f"model.{name}"
