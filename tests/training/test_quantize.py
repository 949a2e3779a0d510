"""--quantize nf4, against transformers with bitsandbytes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from faults import command, inject
from safetensors.torch import load_file
from scripts import ROOT, call
from toys import CPU, assert_identical, final_weights, random_model, run_config, series, started, toy_recipe

from model import PRESETS
from saved_models.weights import save_model
from tokenizer.load import load_tokenizer
from training.config import Plan

pytestmark = pytest.mark.usefixtures("no_curves")
NF4 = ["--quantize", "nf4"]
CARD = ["--dry_run", "--preset", "7b", "--dtype", "bfloat16", "--max_seq_len", 512, "--lora_rank", 16]


@pytest.mark.parametrize("shape", [{}, {"hidden_size": 24, "intermediate_size": 50}])  # a last block not full
def test_logits_and_input_gradients_match_transformers_with_bitsandbytes(toy, shape):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    plain = random_model(vocab_size=1024, **shape)
    save_model(Path("model"), plain, load_tokenizer(toy.base / "final"))
    ours = run_config(
        plain.config,
        toy_recipe(32, 2, 1, "adamw", 0.01),
        Path("model"),
        load_tokenizer(Path("model")),
        lora_rank=4,
        quantize="nf4",
    )
    state = started(ours, Plan(CPU, torch.float32, 2))
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained("model", quantization_config=config, device_map="cpu")
    ids, results = torch.randint(101, (2, 32)), []
    for model in (state.model, theirs.train()):  # in eval mode, some CPUs take a bf16 kernel
        norm = model.model.layers[0].input_layernorm.weight.requires_grad_()
        logits = getattr(output := model(ids), "logits", output)
        results.append((logits, torch.autograd.grad(logits.square().mean(), norm)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (results[0][0] - plain(ids)).abs().max() > 0.01


@pytest.mark.parametrize("script", ["sft", "dpo"])
@pytest.mark.slow
def test_a_stopped_and_a_killed_run_resume_exactly_and_are_merged_into_the_original_weights(toy, script):
    data = ["--data", ROOT / "data/sample/pairs.jsonl", "--max_seq_len", 64]
    whole, cut = ([script, *toy.command("lora", out, *NF4, *data, steps=4)[1:]] for out in ("whole", "cut"))
    call(*whole)
    with inject(sigterm=[1]), pytest.raises(SystemExit):
        call(*cut)
    resume = [script, "--resume", "--out_dir", "cut"]
    assert subprocess.run(command({"kill": [3]}, *resume), capture_output=True).returncode == -signal.SIGKILL
    call(*resume)
    assert_identical("whole", "cut")

    expected, adapters = final_weights(toy.base), load_file("cut/checkpoints/step_000004/adapter.safetensors")
    for layer in (name.removesuffix("lora_a") for name in adapters if name.endswith("lora_a")):
        assert adapters[layer + "lora_b"].any()
        expected[layer + "weight"] += 2 * adapters[layer + "lora_b"] @ adapters[layer + "lora_a"]
    torch.testing.assert_close(final_weights("cut"), expected)
    if script == "dpo":  # its reference is the quantised model
        assert series("cut", "reward_margin")[1] == pytest.approx(0, abs=1e-5)


def test_a_lora_run_that_does_not_fit_names_the_flag():
    with pytest.raises(SystemExit, match="does not fit.*--quantize nf4"):
        call("sft", *CARD, "--memory_gb", 8)


def test_the_plan_counts_4_bit_weights_and_the_same_parameters(monkeypatch, capsys):
    monkeypatch.setitem(PRESETS["7b"], "num_hidden_layers", 1)
    call("sft", *CARD, *NF4, "--memory_gb", 8, "--batch_size", 1)
    printed = capsys.readouterr().out
    matrices, embeddings = 4 * 4096**2 + 3 * 4096 * 11008, 2 * 32000 * 4096
    rest = 3 * 4096 + 16 * (11 * 4096 + 3 * 11008)  # norms and adapters
    assert f"model: {matrices + embeddings + rest:,} parameters" in printed and "warning" not in printed
    assert f"weights {(matrices * 4.5 / 8 + 2 * embeddings + 4 * rest) / 2**30:.3f} GiB" in printed


@pytest.mark.parametrize(
    "kind, flags, message",
    [("sft", [], "needs --lora_rank"), ("lora", ["--fsdp"], "--fsdp"), ("lora", [], "the 'nf4' extra")],
)
def test_refusals(toy, monkeypatch, kind, flags, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(SystemExit, match=message):
        toy.train(kind, "run", *NF4, *flags)
    assert not Path("run").exists()
