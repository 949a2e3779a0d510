import dataclasses

import pytest
import torch
import torch.nn.functional as F
from toys import CPU, random_model, toy_config
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from model import PRESETS, KVCache, Llama, initial_weight
from training.batches import MicroBatch
from training.init import generator
from training.loss import cross_entropy_sum
from training.shapes import preset_shape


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
        tied = preset in ("small", "base")  # as in baby-llama2-chinese
        model = Llama(preset_shape(preset, vocab, tie_word_embeddings=tied))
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

    batch = MicroBatch(ids[:, :-1], None, torch.arange(320), ids[:, 1:].flatten())
    total = ours(batch.inputs, loss=cross_entropy_sum(batch))
    (total / 320).backward()
    assert total.item() / 320 == pytest.approx(expected.loss.item(), abs=1e-4)
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=0, atol=1e-4)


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


@pytest.mark.parametrize("width, heads", [(128, 4), (1024, 8)])
def test_attention_starts_out_favouring_nearby_tokens(width, heads):
    config = toy_config(hidden_size=width, num_attention_heads=heads, tie_word_embeddings=False)
    x, q, k = (
        initial_weight(f"{name}.weight", torch.Size((rows, width)), config, generator(0, name), "tuned")
        for name, rows in (("embed_tokens", 256), ("q_proj", width), ("k_proj", width))
    )
    x = torch.rms_norm(x, (width,))
    angles = LlamaRotaryEmbedding(LlamaConfig(**dataclasses.asdict(config)))(x, torch.arange(256)[None])
    q, k = ((x @ weight.T).view(1, 256, heads, -1).transpose(1, 2) for weight in (q, k))
    (q,), (k,) = apply_rotary_pos_emb(q, k, *angles)
    attention = (q[:, -1:] @ k.mT / config.head_dim**0.5).softmax(-1).mean((0, 1))
    assert 0.2 < attention[-8:].sum() < 0.9  # uniform attention would give 0.03
