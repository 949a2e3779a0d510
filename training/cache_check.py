"""Whether generation over a KV cache computes what plain `model(x)` does. After an edit it may not."""

import torch

from model import KVCache, Llama, ModelConfig
from saved_models.miniature import agree, miniatures, random_tokens

_CPU = torch.device("cpu")


def cache_agrees(config: ModelConfig, length: int, step: int = 0, device: torch.device = _CPU) -> bool:
    """For texts of up to `length` tokens. The cost grows with its square, so a long one wants the GPU."""
    copies = list(miniatures(config, length, step))
    try:
        return bool(copies) and all(_agrees(model.to(device), tried, device) for model, tried in copies)
    except Exception:  # code that was not written for a cache may raise anything
        return False


@torch.no_grad()
def _agrees(model: Llama, length: int, device: torch.device) -> bool:
    tokens = random_tokens(length).to(device)
    expected = model(tokens)
    cache = KVCache(model.config, length, device, torch.float32)
    for end in (length - 6, length - 2, length - 1, length):  # a prompt, a chat's next turn, single tokens
        if end > 0:
            found = model(tokens[:, cache.length : end], cache=cache)
            if not agree(found[:, -1], expected[:, end - 1]):
                return False
    return True
