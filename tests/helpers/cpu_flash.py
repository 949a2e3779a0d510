"""CPU kernels for aten's two flash operators, so that torch's own varlen_attn runs without a GPU."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from model import HAS_VARLEN


def attention(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, scale=None, **options):
    """The kernel takes (tokens, heads, head size), int32 bounds from 0 to all tokens, and the longest."""
    assert q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype and q.stride(-1) == 1
    assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k) and cu_q[[0, -1]].tolist() == [0, len(q)]
    assert options.pop("window_size_left", None) in (None, -1) and dropout_p == 0
    is_causal |= options.pop("window_size_right", None) == 0
    assert all(option is None for option in options.values()), options  # one that we do not implement
    weights = torch.zeros(q.shape[1], len(q), len(q))
    scale = scale or q.shape[-1] ** -0.5
    for start, end in pairwise(cu_q.tolist()):
        assert 0 < end - start <= min(max_q, max_k)
        scores = torch.einsum("thd,shd->hts", q[start:end].float(), k[start:end].float()) * scale
        if is_causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        weights[:, start:end, start:end] = scores.softmax(-1)
    return weights, scale


def forward(q, k, v, *arguments, **options):
    weights, _ = attention(q, k, v, *arguments[:6], **options)
    out = torch.einsum("hts,shd->thd", weights.double(), v.double())  # which autocast leaves alone
    unused = (torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0))
    return torch.empty_like(q).copy_(out), torch.zeros(q.shape[1], len(q)), *unused


def backward(upstream, q, k, v, out, logsumexp, *arguments, **options):
    """Written out, as autograd is switched off inside a kernel."""
    weights, scale = attention(q, k, v, *arguments[:6], **options)
    weights, upstream = weights.double(), upstream.double()
    of_weights = torch.einsum("thd,shd->hts", upstream, v.double())
    of_scores = scale * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    return (
        torch.empty_like(q).copy_(torch.einsum("hts,shd->thd", of_scores, k.double())),
        torch.empty_like(k).copy_(torch.einsum("hts,thd->shd", of_scores, q.double())),
        torch.empty_like(v).copy_(torch.einsum("hts,thd->shd", weights, upstream)),
    )


@contextmanager
def cpu_flash(forward=forward, backward=backward):
    """Inside, a plan on the CPU chooses varlen_attn too. Yields a list that grows with each forward call."""
    if not HAS_VARLEN:
        pytest.skip("this torch has no varlen_attn")
    calls = []

    def counted(*arguments, **options):
        calls.append(1)
        return forward(*arguments, **options)

    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        library.impl("_flash_attention_forward", counted, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        patch.setattr("runtime.hardware.Hardware.runs_flash", lambda self, head_dim: True)
        yield calls
