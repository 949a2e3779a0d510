"""The defaults. How well they learn is measured by benchmarks/time_to_loss.py and benchmarks/sweep.py."""

import json
import re
from dataclasses import MISSING, fields, replace
from itertools import pairwise

import pytest
import torch
from scripts import call
from toys import CPU, run_config, started, toy_config, toy_data, toy_recipe, trained

import pretrain
import sft
from cli import flags_for
from corpus.prepare import VOCAB_SIZES
from model import PRESETS, Llama
from training.config import Plan
from training.init import generator
from training.recipe import LEAST_UPDATES, Recipe, pretraining_recipe, tuning_recipe, warmup_stable_decay
from training.shapes import largest_preset, preset_shape


def preset(name, vocab=32_000):
    return preset_shape(name, vocab, tie_word_embeddings=False)


def blocks(config):
    with torch.device("meta"):
        return sum(weight.numel() for weight in Llama(config).model.layers.parameters())


def recipe_for(config, tokens, stage="pretrain", **flags):
    data, flags = toy_data(1024, rows=int(tokens) // 1024), {"max_seq_len": 1024, "epochs": 1, **flags}
    if stage == "pretrain":
        return pretraining_recipe(pretrain.Settings(**flags), config, data)
    return tuning_recipe(sft.Settings(lora_rank=8 if stage == "lora" else None, **flags), config, data)


def choose_preset(tokens):
    return largest_preset(tokens)[0]


def test_each_preset_is_larger_than_the_last_by_under_seven_times():
    sizes = [blocks(preset(name)) for name in PRESETS]
    assert all(1 < larger / smaller < 7 for smaller, larger in pairwise(sizes))


def test_a_growing_corpus_passes_through_every_preset_up_to_base():
    chosen = {choose_preset(int(1.3**power)): int(1.3**power) for power in range(100, 30, -1)}
    assert list(chosen)[::-1] == list(PRESETS)[: list(PRESETS).index("base") + 1]
    assert all(tokens > 3.5 * blocks(preset(name)) for name, tokens in chosen.items() if name != "tiny")


@pytest.mark.parametrize("most_bytes, vocab", VOCAB_SIZES)
def test_the_default_vocabulary_does_not_outweigh_the_blocks(most_bytes, vocab):
    config = preset(choose_preset(most_bytes // 5))
    assert vocab * config.hidden_size < blocks(config)


@pytest.mark.parametrize(
    "tokens, context", [(10**5, 256), (2 * 10**6, 512), (7 * 10**6, 1024), (10**11, 1024)]
)
def test_the_context_grows_with_the_corpus(tokens, context):
    assert preset_shape("tiny", 2048, tokens).max_position_embeddings == context


@pytest.mark.parametrize("vocab, tables", [(4096, 2), (32_000, 1)])
def test_embeddings_are_tied_only_where_they_dwarf_the_blocks(vocab, tables, capsys):
    call("pretrain", "--dry_run", "--preset", "tiny", "--total_batch_size", 1, "--vocab_size", vocab)
    count = blocks(preset("tiny")) + 128 + tables * 128 * vocab
    assert re.search(f"{count:,} parameters.*of 1,?024 per update", capsys.readouterr().out, re.S)


def test_an_untied_run_with_the_released_recipe_starts_small_and_keeps_one_rate():
    state = started(
        run_config(
            toy_config(tie_word_embeddings=False), toy_recipe(32, 4, 10, "muon", 1e-2, adamw_factor=4.0)
        ),
        Plan(CPU, torch.float32, 1),
    )
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"):
        weight = trained(state)[name].detach()
        assert torch.equal(weight, 0.02 * torch.randn(weight.shape, generator=generator(0, name)))
    assert {group["factor"] for group in state.optimizers[1].param_groups} == {4.0}


def test_only_embeddings_that_start_from_random_values_get_their_own_rate(toy):
    assert json.loads((toy.base / "settings.json").read_bytes())["settings"]["embedding_factor"] > 10
    assert recipe_for(preset("tiny"), 1e6, "tune").embedding_factor is None
    assert recipe_for(replace(preset("tiny"), tie_word_embeddings=True), 1e6).embedding_factor is None


@pytest.mark.parametrize(
    "name, tokens, stage, optimizer, published",
    [
        ("base", 4e9, "pretrain", "muon", 1.1e-3),  # nanochat at this batch, in AdamW's units
        ("1b", 2e10, "pretrain", "adamw", 4e-4),  # TinyLlama
        ("7b", 1.4e11, "pretrain", "muon", 3e-4),  # LLaMA 2
        ("7b", 1.4e11, "pretrain", "adamw", 3e-4),
        ("small", 1e7, "tune", "adamw", 1e-3),  # SmolLM2-135M
        ("7b", 1e7, "tune", "adamw", 2e-5),  # Alpaca
        ("7b", 1e7, "tune", "muon", 2e-5),
        ("1b", 1e7, "lora", "muon", 4.9e-4),  # Tinker
        ("7b", 1e7, "lora", "muon", 2.9e-4),
        ("7b", 1e7, "lora", "adamw", 2.9e-4),
    ],
)
def test_rates_at_real_sizes_are_within_twice_the_published(name, tokens, stage, optimizer, published):
    assert 0.5 <= recipe_for(preset(name), tokens, stage, optimizer=optimizer).learning_rate / published <= 2


@pytest.mark.parametrize("steps", [1, 2, 7, 1000])
def test_schedule_rises_to_the_peak_and_never_wastes_an_update(steps):
    rates = [warmup_stable_decay(index, toy_recipe(8, 1, steps, "muon", 0.5)) for index in range(steps)]
    top = rates.index(0.5)
    assert min(rates) > 0 and rates[: top + 1] == sorted(rates[: top + 1])
    assert rates[top:] == sorted(rates[top:], reverse=True)
    assert steps < 1000 or max(rates[0], rates[-1]) < 0.05


@pytest.mark.parametrize("tokens, preset", [(10**5, "tiny"), (2 * 10**8, "small"), (6 * 10**10, "base")])
def test_the_preset_follows_the_corpus(tokens, preset):
    assert choose_preset(tokens) == preset


@pytest.mark.parametrize("preset", ["small", "base", "1b"])
@pytest.mark.parametrize("steps", [4, 20, 100])
def test_a_short_trial_of_a_wide_model_starts_gently(preset, steps):
    settings = pretrain.Settings(preset=preset, max_steps=steps, total_batch_size=2)
    shape = pretrain.choose_shape(settings, None)
    recipe = pretraining_recipe(settings, shape, toy_data(1024))
    # AdamW's first step moves each weight by its learning rate, and so a logit by up to this many nats.
    nats = warmup_stable_decay(0, recipe) * recipe.adamw_factor * shape.hidden_size
    assert nats < 2


@pytest.mark.parametrize("tokens, chosen", [(10**4, "tiny"), (2 * 10**7, "mini"), (2 * 10**8, "small")])
def test_a_small_preset_that_a_fork_appends_is_taken_only_by_name(monkeypatch, tokens, chosen):
    monkeypatch.setitem(PRESETS, "nano", PRESETS["tiny"] | {"hidden_size": 64})
    assert choose_preset(tokens) == chosen


def test_whatever_a_preset_says_takes_effect(monkeypatch, capsys):
    own = {"max_position_embeddings": 96, "tie_word_embeddings": True, "num_hidden_layers": 1}
    monkeypatch.setitem(PRESETS, "mini", PRESETS["mini"] | own)
    call("pretrain", "--dry_run", "--preset", "mini", "--vocab_size", 512)
    assert re.search("1 layers.* tied embeddings.* sequences of 96 ", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    "constant, field",
    [
        ("MAX_GRAD_NORM", "grad_clip"),
        ("WEIGHT_DECAY", "weight_decay"),
        ("WARMUP_RATIO", "warmup_ratio"),
        ("DECAY_RATIO", "decay_ratio"),
        ("BETA2", "beta2"),
    ],
)
def test_each_default_has_one_place_and_an_edit_there_takes_effect(monkeypatch, constant, field):
    assert all(spec.default is MISSING for spec in fields(Recipe))
    monkeypatch.setattr(f"training.recipe.{constant}", 0.123)
    assert getattr(recipe_for(preset("tiny"), 1e6, "tune"), field) == 0.123


def chat_recipe(rows, length=2048, **flags):
    """For a model as wide as SmolLM2-135M, with its context."""
    shape = preset_shape("small", 49_152, hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    data = replace(toy_data(length, packed=True, rows=rows), length=length)
    return tuning_recipe(sft.Settings(**flags), replace(shape, max_position_embeddings=8192), data)


@pytest.mark.parametrize("lora_rank", [None, 8])
@pytest.mark.parametrize("rows", [1, 2, 7, 19, 20, 21, 39, 40, 41, 60, 77, 78, 79, 80, 81, 500])
def test_a_small_set_gets_smaller_batches_before_it_gets_more_passes(rows, lora_rank):
    recipe = chat_recipe(rows, lora_rank=lora_rank)
    passes = recipe.max_steps * recipe.total_batch_size / rows
    assert recipe.max_steps >= LEAST_UPDATES
    assert passes < 2.1 or (recipe.total_batch_size, recipe.max_steps) == (1, LEAST_UPDATES)


@pytest.mark.parametrize("rows, batch, steps", [(100, 4, 50), (10**4, 8, 2500), (10**6, 64, 31_250)])
def test_a_large_set_is_tuned_in_two_passes_at_the_usual_batch_and_learning_rate(rows, batch, steps):
    recipe = chat_recipe(rows)
    assert (recipe.total_batch_size, recipe.max_steps, recipe.learning_rate) == (batch, steps, 5.4e-4)


@pytest.mark.parametrize("rows, length, lr", [(2, 256, 9.6e-5), (15, 320, 5.6e-5)], ids=["ten", "fifty"])
def test_ten_chats_get_the_rate_that_learns_them_and_fifty_one_that_does_not_overfit(rows, length, lr):
    assert chat_recipe(rows, length).learning_rate == lr


def test_flags_overrule_the_rule_for_small_sets():
    assert chat_recipe(2, epochs=3).max_steps == 6
    assert chat_recipe(2, total_batch_size=4).max_steps == 1
    assert chat_recipe(2, max_steps=3).total_batch_size == 4
    assert chat_recipe(2, learning_rate=1e-3).learning_rate == 1e-3


@pytest.mark.parametrize("steps, batch", [(1, 2**16), (5, 1024), (10**6, 1)])
def test_whatever_a_recipe_chooses_can_be_given_back_as_a_flag_as_a_resume_does(steps, batch):
    recipe = recipe_for(preset("1b"), 1e10, max_steps=steps, total_batch_size=batch)
    settings = pretrain.Settings(**flags_for(pretrain.Settings, recipe))
    assert settings.weight_decay == recipe.weight_decay
