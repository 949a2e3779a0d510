"""LoRA, against peft."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scripts import call
from toys import CPU, final_weights, run_config, series, started, toy_config, toy_recipe, trained
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from cli import UserError
from inference.opening import load_model
from saved_models.locate import find_model
from training.config import Plan

pytestmark = pytest.mark.usefixtures("no_curves")


def lora_state(dtype):
    config = run_config(toy_config(), toy_recipe(32, 4, 1, "adamw", 1.0), lora_rank=4)
    return started(config, Plan(CPU, dtype, 4))


def test_lora_logits_and_gradients_match_peft():
    from peft import LoraConfig, get_peft_model

    ours = lora_state(torch.float32)
    base = LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(toy_config())))
    base.load_state_dict({name: w for name, w in ours.model.state_dict().items() if "lora" not in name})
    theirs = get_peft_model(base, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    adapters = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): weight
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    assert adapters.keys() == trained(ours).keys()
    for name, weight in trained(ours).items():
        adapters[name].data.copy_(weight.data.normal_(std=0.1))
    ids = torch.randint(101, (2, 40))
    logits, expected = ours.model(ids), theirs(ids).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    for output in (logits, expected):
        output.square().mean().backward()
    torch.testing.assert_close(
        *({name: w.grad for name, w in side.items()} for side in (trained(ours), adapters))
    )


def test_frozen_matrices_are_held_in_16_bits():
    weights = list(lora_state(torch.bfloat16).model.parameters())
    assert {w.dtype for w in weights if w.ndim == 2 and not w.requires_grad} == {torch.bfloat16}
    assert {w.dtype for w in weights if w.requires_grad} == {torch.float32}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_checkpoints_hold_adapters_and_final_is_the_merged_model(toy, dtype):
    shutil.copytree(toy.base / "final", "base")
    run = toy.train("lora", "run", "--init_from", "base", "--dtype", dtype, "--eval_interval", 1, steps=6)
    checkpoint, losses = run / "checkpoints/step_000006", series(run, "val_loss")
    assert losses[6] < losses[1] and not (checkpoint / "model.safetensors").exists()
    adapters, state = (load_file(checkpoint / f"{name}.safetensors") for name in ("adapter", "optimizer"))
    assert all(".lora_" in name for name in adapters) and len(state) == len(adapters)
    assert final_weights(run).keys() == final_weights(toy.base).keys()
    ids, tolerance = torch.randint(1024, (1, 30)), 1e-4 if dtype == "float32" else 0.05
    merged = AutoModelForCausalLM.from_pretrained(run / "final")(ids).logits
    torch.testing.assert_close(
        load_model(checkpoint, CPU, torch.float32)(ids), merged, rtol=0, atol=tolerance
    )
    # The merged model has the loss that training measured with the adapters apart.
    again = toy.train("sft", "again", "--init_from", run, "--learning_rate", 1e-9, steps=1)
    assert series(again, "val_loss")[1] == pytest.approx(losses[6], abs=tolerance)
    shutil.copy(run / "final/model.safetensors", "base")
    with pytest.raises(UserError, match="gone or has changed"):
        load_model(checkpoint, CPU, torch.float32)


@pytest.mark.download
@pytest.mark.real_data
def test_lora_on_a_published_model_lowers_held_out_loss(real_data):
    from corpus.finetuning import load_finetuning
    from tokenizer.load import load_tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pairs = json.loads((real_data / "sft/alpaca_en_0-3252.json").read_bytes())
    Path("pairs.json").write_text(json.dumps([pair for pair in pairs if len(str(pair)) < 300][:200]))
    flags = ["--lora_rank", 8, "--max_seq_len", 128, "--total_batch_size", 2, "--max_steps", 5]
    call(
        "sft",
        "--init_from",
        name,
        "--data",
        "pairs.json",
        "--out_dir",
        "run",
        "--learning_rate",
        1e-3,
        *flags,
    )
    rows = load_finetuning(
        ["pairs.json"], load_tokenizer(find_model(name)), 128, 0, "utf-8", False
    ).validation
    (rows,) = rows.values()

    @torch.no_grad()
    def held_out_loss(folder):
        model, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
        for index in range(len(rows)):
            inputs, targets, positions = map(torch.tensor, rows[index])
            edges = (positions == 0).nonzero().flatten()[1:]
            for ids, wanted in zip(inputs.tensor_split(edges), targets.tensor_split(edges), strict=True):
                if (wanted >= 0).any():
                    logits = model(ids[None]).logits[0, wanted >= 0]
                    losses += torch.nn.functional.cross_entropy(logits, wanted[wanted >= 0], reduction="none")
        return sum(losses).item() / len(losses)

    after = held_out_loss("run/final")
    assert after < held_out_loss(name) and after == pytest.approx(series("run", "val_loss")[5], abs=1e-3)
