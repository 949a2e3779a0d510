import dataclasses

import pytest
import torch
import torch.nn.functional as F
from toys import CPU, random_model
from transformers import LlamaConfig, LlamaForCausalLM

from model import PRESETS, KVCache, Llama, ModelConfig
from training.loss import ChunkedLoss


def chunked(where, targets, scale=1.0, chunking=(256, 2**20)):
    return ChunkedLoss(where, targets, torch.tensor(scale), torch.float32, *chunking)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "preset, vocab, count",
    [
        ("small", 64793, 58_479_616),
        ("base", 64793, 218_155_008),
        ("7b", 32000, 6_738_415_616),
        ("1b", 32000, 1_100_048_384),
    ],
)
def test_presets_have_the_published_sizes(preset, vocab, count):
    with torch.device("meta"):
        model = Llama(ModelConfig(vocab_size=vocab, **PRESETS[preset]))
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_preset_widths_suit_llama_cpp():
    assert all(
        shape[key] % 32 == 0 for shape in PRESETS.values() for key in ("hidden_size", "intermediate_size")
    )


@pytest.mark.parametrize("kv_heads, tied, recompute", [(4, True, False), (2, False, False), (1, True, True)])
def test_logits_and_gradients_match_transformers(kv_heads, tied, recompute):
    ours = random_model(num_key_value_heads=kv_heads, tie_word_embeddings=tied)
    ours.model.recompute = recompute
    theirs = LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(ours.config)))
    theirs.load_state_dict(ours.state_dict())
    ids = torch.randint(101, (2, 161))
    expected = theirs(ids, labels=ids)
    expected.loss.backward()
    torch.testing.assert_close(ours(ids), expected.logits, rtol=0, atol=1e-4)

    total = ours(ids[:, :-1], loss=chunked(torch.arange(320), ids[:, 1:].flatten(), scale=1 / 320))
    total.backward()
    assert total.item() / 320 == pytest.approx(expected.loss.item(), abs=1e-4)
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_chunked_loss_matches_plain_cross_entropy(seed):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(3, 20, 16, requires_grad=True), torch.randn(53, 16, requires_grad=True)
    where = torch.randperm(60)[: (0, 1, 60, 7, 33, 59, 12, 45)[seed]].sort().values
    targets = torch.randint(53, where.shape)
    plain = F.cross_entropy((hidden @ weight.T).flatten(0, 1)[where], targets, reduction="sum")
    loss = chunked(
        where, targets, scale=0.25, chunking=[int(torch.randint(1, most, ())) for most in (70, 900)]
    )
    ours = loss(hidden, weight)
    torch.testing.assert_close(ours.float(), plain)
    expected = torch.autograd.grad(plain * 0.5, (hidden, weight))
    torch.testing.assert_close(torch.autograd.grad(ours * 2, (hidden, weight)), expected)
    with torch.no_grad():
        torch.testing.assert_close(loss(hidden, weight).float(), plain)


@pytest.mark.parametrize("kv_heads", [4, 2])
@torch.no_grad()
def test_cached_logits_match_uncached_for_any_split(kv_heads):
    model = random_model(num_key_value_heads=kv_heads)
    ids = torch.randint(101, (1, 140))
    expected, cache = model(ids), KVCache(model.config, 140, CPU, torch.float32)
    for start, end in ((0, 30), (30, 31), (31, 32), (32, 139), (139, 140), (10, 50), (0, 1)):
        cache.length = start
        torch.testing.assert_close(
            model(ids[:, start:end], cache=cache)[:, 0], expected[:, end - 1], rtol=0, atol=1e-4
        )


def test_pretraining_passes_no_mask_so_that_the_flash_kernel_can_run(monkeypatch):
    calls, attention = [], F.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        calls.append((mask, options["is_causal"]))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    random_model()(torch.randint(101, (2, 9)))
    assert calls == [(None, True)] * 2
