"""Whether packed conversations are computed as each would be alone: with a mask, and with varlen_attn."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Attention, Llama, ModelConfig, conversation_bounds, varlen_attention
from saved_models.miniature import LONGEST_MASKED, agree, agree_up_to, miniatures, random_tokens
from training.config import Plan, TrainConfig
from training.distributed import all_gather

_TRIES = 3  # a fault shows on every input, but rounding may tip a choice, as of an expert, on one
_KERNEL_ERROR = 0.05  # relative. bf16's rounding gives under 1%.


@torch.no_grad()
def mask_fault(config: ModelConfig, length: int) -> str | None:
    """How packing with a mask fails to give each conversation its own logits, if it does."""
    for model, tried in miniatures(config, min(length, LONGEST_MASKED)):
        inputs = (random_tokens(tried, seed) for seed in range(_TRIES))
        try:
            agrees = any(agree(_packed(model, tokens), _alone(model, tokens)) for tokens in inputs)
        except Exception as error:  # code that was not written for a mask may raise anything
            return f"raises {error!r:.200}"
        if not agrees and not _is_random(model, tried):
            return "differs from model(x)"
    return None


def _is_random(model: Llama, length: int) -> bool:
    """Such as with dropout that never switches off. Then only the check of gradients can judge it."""
    tokens = random_tokens(length)
    return not agree(model(tokens), model(tokens))


def choose_varlen(config: TrainConfig, plan: Plan, model: Llama) -> str | None:
    """Leave varlen_attn on only if it computes the model's own attention. Returns why not, for the log."""
    if not plan.varlen:
        return None
    fault = _code_fault(model.config, config.recipe.max_seq_len) or _kernel_fault(model.config, plan)
    fault = next(filter(None, all_gather(fault)), None)  # so that all ranks take the same path
    model.model.varlen = not fault
    return fault


@torch.no_grad()
def _code_fault(config: ModelConfig, length: int) -> str | None:
    """On miniatures, with plain attention in the kernel's place."""
    copies = list(miniatures(config, length))
    try:
        agrees = bool(copies) and all(_takes_stock_attention(model, tried) for model, tried in copies)
    except Exception:  # as may an attention that has no use for cu_seqlens
        agrees = False
    return None if agrees else "does not compute this model's attention"


def _takes_stock_attention(model: Llama, length: int) -> bool:
    varlen = deepcopy(model)
    varlen.model.varlen = True
    for module in varlen.modules():
        if isinstance(module, Attention):
            module.attend_varlen = _plain_varlen  # type: ignore[method-assign]
    if not agree_up_to(length, partial(_packed, varlen), partial(_alone, model)):
        return False

    # Dropout shows only in training. In a single conversation, both draw any other dropout alike.
    def as_one_conversation(tokens: Tensor) -> Tensor:
        return varlen(tokens, torch.arange(tokens.shape[1])[None])

    varlen.train()
    return agree_up_to(length, as_one_conversation, model.train())


def _kernel_fault(config: ModelConfig, plan: Plan) -> str | None:
    """The kernel itself, forward and backward, on the run's device and in its precision."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, 1, 2, 96, config.head_dim, generator=generator)  # 4 x (B, H, T, D)
    values = values.to(plan.device, plan.dtype)
    cu_seqlens = conversation_bounds(_positions(random_tokens(96)), plan.device)

    def results(attention: Callable[..., Tensor], values: Tensor) -> list[Tensor]:
        q, k, v, upstream = (value.clone().requires_grad_() for value in values)
        out = attention(q, k, v, cu_seqlens)
        return [out, *torch.autograd.grad(out, (q, k, v), upstream)]

    try:
        found = results(varlen_attention, values)
    except Exception as error:  # its interface has changed in most releases of torch
        return f"raises {error!r:.200}"
    for ours, exact in zip(found, results(_plain_varlen, values.float()), strict=True):
        is_close = (ours - exact).norm() < _KERNEL_ERROR * exact.norm()  # false for NaN
        if not is_close:
            return "differs from plain attention"
    return None


def _plain_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """What varlen_attn should give for a batch of one sequence."""
    lengths = cu_seqlens.diff().tolist()
    conversations = zip(q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return torch.cat([attend(*conversation) for conversation in conversations], 2)


def _conversations(tokens: Tensor) -> list[Tensor]:
    """A short one, and one that starts at an odd place and is long enough to meet a window."""
    first = min(5, tokens.shape[1] // 2)
    return [part for part in tokens.tensor_split([first], 1) if part.numel()]


def _positions(tokens: Tensor) -> Tensor:
    return torch.cat([torch.arange(part.shape[1]) for part in _conversations(tokens)])[None]


def _packed(model: Llama, tokens: Tensor) -> Tensor:
    return model(tokens, _positions(tokens))


def _alone(model: Llama, tokens: Tensor) -> Tensor:
    return torch.cat([model(part) for part in _conversations(tokens)], 1)
