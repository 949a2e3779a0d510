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
_CONSTANTS = (".mask", "freqs_cos", "freqs_sin")


def load_pth(path: Path, n_heads: int, context: int) -> Llama:
    weights = _read(path)
    try:
        vocab_size, hidden = weights["model.embed_tokens.weight"].shape
        tied = torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
        kv_size = len(weights["model.layers.0.self_attn.k_proj.weight"])
        inner = len(weights["model.layers.0.mlp.up_proj.weight"])
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{path}: not a baby-llama2-chinese state dict ({error!r}).") from error
    if hidden % (2 * n_heads) or kv_size % (hidden // n_heads) or hidden % kv_size:
        raise UserError(f"--n_heads {n_heads} does not fit {path}, of hidden size {hidden}. Correct it.")
    layers = sum(name.endswith("q_proj.weight") for name in weights)
    config = ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=n_heads,
        num_key_value_heads=n_heads * kv_size // hidden,
        max_position_embeddings=context,
        tie_word_embeddings=tied,
        rms_norm_eps=1e-5,
        rope_theta=10_000.0,
    )
    if tied:
        del weights["lm_head.weight"]
    model = Llama(config)
    fill(dict(model.named_parameters()), weights.items(), path)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # They rotate feature 2i with 2i + 1; we rotate i with i + head_dim / 2.
            pairs = weight.data.reshape(-1, config.head_dim // 2, 2, hidden)
            weight.data = pairs.transpose(1, 2).reshape(-1, hidden)
    return model.eval()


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
        name = re.sub(r"^(_orig_mod\.|module\.)+", "", str(key))
        if name.endswith(_CONSTANTS):
            continue
        if not weight.isfinite().all():
            raise UserError(f"{path}: {name} holds NaN or infinity. Use an earlier checkpoint.")
        name = re.sub("|".join(map(re.escape, _NAMES)), lambda found: _NAMES[found[0]], name)
        weights["lm_head.weight" if name == "output.weight" else f"model.{name}"] = weight
    return weights
