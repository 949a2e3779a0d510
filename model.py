"""LLaMA2, with Hugging Face's parameter names and rotary layout, so that saving converts nothing.

To change attention, edit `Attention.attend`: training, packing and generation all call it.
Shapes: B sequences, T positions, C hidden size, H heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

HAS_VARLEN = torch.__version__ >= "2.10"
_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()
# How varlen_attn is told to be causal.
_CAUSAL: dict[str, Any] = {"window_size": (-1, 0)} if torch.__version__ >= "2.11" else {"is_causal": True}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int  # the context
    tie_word_embeddings: bool
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads
        if self.hidden_size % (2 * heads):  # RoPE rotates pairs of features
            raise ValueError(
                f"a hidden size of {self.hidden_size} does not divide into {heads} heads of even size"
            )
        if heads % kv_heads:
            raise ValueError(f"{heads} heads do not divide among {kv_heads} key-value heads")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


def _preset(dim: int, hidden_dim: int, layers: int, heads: int, kv_heads: int = 0) -> dict:
    return {
        "hidden_size": dim,
        "intermediate_size": hidden_dim,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or heads,
    }


# A preset may give any field of ModelConfig. training/shapes.py chooses the context and the tying if not.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _preset(dim=128, hidden_dim=352, layers=4, heads=4),
    "mini": _preset(dim=256, hidden_dim=704, layers=4, heads=4),
    "compact": _preset(dim=384, hidden_dim=1024, layers=6, heads=6),
    "small": _preset(dim=512, hidden_dim=1376, layers=8, heads=8),
    "medium": _preset(dim=768, hidden_dim=2048, layers=10, heads=12),
    "base": _preset(dim=1024, hidden_dim=2752, layers=12, heads=8),
    "big": _preset(dim=1280, hidden_dim=3584, layers=14, heads=10),
    "large": _preset(dim=1536, hidden_dim=4096, layers=16, heads=12),
    "1b": _preset(dim=2048, hidden_dim=5632, layers=22, heads=32, kv_heads=4),
    "7b": _preset(dim=4096, hidden_dim=11008, layers=32, heads=32),
}
_INITIAL_STD = 0.02


def initial_weight(
    name: str, shape: torch.Size, config: ModelConfig, generator: torch.Generator, starting_weights: str
) -> Tensor:
    """The starting value of a linear layer's or an embedding's weight, and of one made with `torch.empty`.

    `starting_weights` is "plain", as in LLaMA, or "tuned". A value that a constructor gives is kept.
    """
    if len(shape) < 2:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    mean = 0.0
    std = _INITIAL_STD
    if name.endswith(("o_proj.weight", "down_proj.weight")):  # these add up along the residual stream
        std /= (2 * config.num_hidden_layers) ** 0.5
    # Large embeddings are not drowned by what the layers add. Tied ones must stay small, as the output layer.
    # The means give every query and key a common part, which RoPE turns into attention to nearby tokens.
    # The numbers come from a sweep on tiny models, not from theory: sweep again after an edit.
    if starting_weights == "tuned" and not config.tie_word_embeddings:
        if name.endswith("embed_tokens.weight"):
            mean = 1.4
            std = 2.0
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            mean = 4.75 / config.head_dim**0.25 / config.hidden_size  # the same scores at any size
    return torch.randn(shape, generator=generator).mul_(std).add_(mean)


def _rotary_angles(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and signed sines, (..., T, D), for features paired as (i, i + D/2)."""
    even = torch.arange(0, config.head_dim, 2, device=positions.device)
    frequencies = 1.0 / config.rope_theta ** (even.float() / config.head_dim)  # (D/2,)
    angles = positions[..., None].float() * frequencies
    cos = torch.cat((angles.cos(), angles.cos()), -1)
    sin = torch.cat((-angles.sin(), angles.sin()), -1)
    return cos, sin


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = x.roll(x.shape[-1] // 2, -1)  # each feature's other half of its pair
    return torch.addcmul(x * cos, partners, sin).to(x.dtype)


def _flash_takes_groups(q: Tensor, mask: Tensor | None) -> bool:
    """Flash attention reads grouped keys and values as they are. The memory-efficient kernel needs copies."""
    if mask is not None:
        return False
    if not q.is_cuda:
        return True
    is_ampere_or_later = torch.cuda.get_device_properties(q.device).major >= 8
    return _HAS_FLASH and is_ampere_or_later and q.dtype != torch.float32


def _packing_mask(positions: Tensor) -> Tensor:
    """(B, 1, T, T): a token at position p sees itself and the p tokens before it."""
    index = torch.arange(positions.shape[1], device=positions.device)
    first_seen = (index - positions)[:, None, :, None]  # where each token's conversation starts
    return (first_seen <= index) & (index <= index[:, None])


def conversation_bounds(positions: Tensor, device: torch.device) -> Tensor:
    """varlen_attn's `cu_seqlens`: where each conversation starts in the flattened batch, and the last ends.

    They are found on the CPU, so that nothing waits for the GPU.
    """
    is_start = positions == 0
    is_start[:, 0] = True  # a sequence may begin in the middle of a conversation
    starts = is_start.flatten().nonzero()[:, 0]
    bounds = F.pad(starts, (0, 1), value=positions.numel())
    cu_seqlens = bounds.int().to(device, non_blocking=True)
    torch._dynamo.mark_dynamic(cu_seqlens, 0)  # one compilation serves any number of conversations
    return cu_seqlens


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Stock causal attention, in a kernel that computes no score between conversations."""
    from torch.nn.attention.varlen import varlen_attn  # takes seconds to import

    batch, heads, length, _ = q.shape

    def by_token(x: Tensor) -> Tensor:
        x = x.transpose(1, 2).flatten(0, 1)  # (B * T, H, D)
        return x.to(v.dtype)  # autocast does not know this kernel

    q, k, v = map(by_token, (q, k, v))
    out: Any = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, length, length, **_CAUSAL)
    return out.view(batch, length, heads, -1).transpose(1, 2)


def make_logits(products: Tensor) -> Tensor:
    """From the output layer's products, on every path: training, validation, scoring and generation.

    A soft-cap or a scale goes here. Training calls this a few rows at a time, and never calls `lm_head`.
    """
    return products


class KVCache:
    """Keys and values of one stream, allocated once. Set `length` back to reuse a prefix."""

    def __init__(self, config: ModelConfig, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (config.num_hidden_layers, 1, config.num_key_value_heads, capacity, config.head_dim)
        self._keys = torch.empty(shape, device=device, dtype=dtype).unbind()
        self._values = torch.empty(shape, device=device, dtype=dtype).unbind()
        self.cos, self.sin = _rotary_angles(config, torch.arange(capacity, device=device))
        self.length = 0

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new positions, and return all so far."""
        end = self.length + k.shape[2]
        keys = self._keys[layer].narrow(2, 0, end)
        values = self._values[layer].narrow(2, 0, end)
        keys[:, :, self.length :] = k
        values[:, :, self.length :] = v
        return keys, values


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()  # squares overflow in 16 bits
        mean_square = (wide * wide).mean(-1, keepdim=True)
        normalised = wide * torch.rsqrt(mean_square + self.eps)
        return normalised.to(x.dtype) * self.weight


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        self.group = config.num_attention_heads // config.num_key_value_heads  # queries for each key
        kv_size = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, kv_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, kv_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Attention itself: a window, a bias, a scale or dropout goes here.

        q is (B, H, T, D), for the last T of the S positions in k and v. S is larger than T over a KV cache.
        `mask`, (..., T, S), is true where a query may see a key. None means causal, and lets flash run.
        """
        is_causal = mask is None and q.shape[2] > 1  # a single new token sees all that is cached
        has_cached_keys = k.shape[2] > q.shape[2]  # which are too many to copy for each new token
        if self.group > 1 and not has_cached_keys and not _flash_takes_groups(q, mask):
            k = k.repeat_interleave(self.group, 1)
            v = v.repeat_interleave(self.group, 1)
        is_grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)

    def attend_varlen(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Needs no edit: runtime/packing.py lets it stand in for `attend` only while the two agree."""
        if self.group > 1:
            k = k.repeat_interleave(self.group, 1)
            v = v.repeat_interleave(self.group, 1)
        return varlen_attention(q, k, v, cu_seqlens)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | None,
        cache: KVCache | None,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        q = self._split_heads(self.q_proj(x))  # (B, H, T, D)
        k = self._split_heads(self.k_proj(x))
        v = self._split_heads(self.v_proj(x))
        q = _rotate(q, cos, sin)
        k = _rotate(k, cos, sin)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v)
        out = self.attend(q, k, v, mask) if cu_seqlens is None else self.attend_varlen(q, k, v, cu_seqlens)
        return self.o_proj(out.transpose(1, 2).flatten(2))  # (B, T, C)

    def _split_heads(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        return x.view(batch, length, -1, self.head_dim).transpose(1, 2)


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | None,
        cache: KVCache | None,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask, cache, cu_seqlens)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # gradient checkpointing: keep each layer's input alone, and run it again
        self.varlen = False  # packed sequences go through varlen_attn, which needs a GPU and 16 bits
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, cache: KVCache | None = None
    ) -> Tensor:
        length = tokens.shape[1]
        device = tokens.device
        mask = None
        cu_seqlens = None
        if cache is not None:  # generation: `tokens` follow those in the cache
            start = cache.length
            cos = cache.cos[start : start + length]
            sin = cache.sin[start : start + length]
            if start and length > 1:  # SDPA's is_causal would line them up with the first keys
                mask = torch.ones(length, start + length, dtype=torch.bool, device=device).tril(start)
        elif positions is None:  # plain `model(x)`, with which the other two must agree
            cos, sin = _rotary_angles(self.config, torch.arange(length, device=device))
        else:  # packed conversations: `positions` restarts at each, and comes on the CPU
            on_device = positions.to(device, non_blocking=tokens.is_cuda)
            cos, sin = _rotary_angles(self.config, on_device[:, None])  # (B, 1, T, D)
            if self.varlen:
                cu_seqlens = conversation_bounds(positions, device)
            else:
                mask = _packing_mask(on_device)

        # The residual stream stays in the norms' precision, also over embeddings frozen in 16 bits.
        x = self.embed_tokens(tokens).to(self.norm.weight.dtype)  # (B, T, C)
        for block in self.layers:
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, cos, sin, mask, cache, cu_seqlens, use_reentrant=False)
            else:
                x = block(x, cos, sin, mask, cache, cu_seqlens)
        if cache is not None:
            cache.length += length
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.autocast_dtype = torch.float32  # the run's mixed precision, which `autocast(model)` applies
        self.step = 0  # the run's, for an objective or a layer that changes over time
        self.rehearsal = False  # True in passes that make no update, such as the NaN guard's
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Logits, (B, T, V). With a cache, those of the last position only.

        Training passes `loss(hidden, output_weight)` and gets its result instead: the full logits are
        then never built, and under FSDP the output weights are whole only inside this call.
        """
        hidden = self.model(tokens, positions, cache)
        if loss is not None:
            return loss(hidden, self.lm_head.weight)
        if cache is not None:
            hidden = hidden[:, -1:]
        return make_logits(self.lm_head(hidden))
