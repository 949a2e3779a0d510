"""Opening model folders: published, damaged or edited."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from scripts import call
from toys import CPU, random_model
from transformers import LlamaConfig, LlamaForCausalLM

from cli import UserError
from inference.opening import load_model

pytestmark = pytest.mark.usefixtures("no_curves")


def publish(folder, **changes):
    ours = random_model(tie_word_embeddings=False, rope_theta=5e4)
    theirs = LlamaForCausalLM(LlamaConfig(**dataclasses.asdict(ours.config)))
    theirs.load_state_dict(ours.state_dict())
    theirs.save_pretrained(folder, max_shard_size=30_000)
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return theirs


def test_a_sharded_folder_from_transformers_gives_its_logits():
    theirs, ids = publish("theirs"), torch.randint(101, (1, 140))
    assert Path("theirs/model.safetensors.index.json").exists()
    torch.testing.assert_close(
        load_model(Path("theirs"), CPU, torch.float32)(ids), theirs(ids).logits, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "qwen2"}, "qwen2"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rotary scaling"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rotary scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rotary scaling"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 16}, "head_dim"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"format_version": 2}, "Upgrade crialm"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(change, named):
    publish("theirs", **change)
    with pytest.raises(UserError, match=named):
        load_model(Path("theirs"), CPU, torch.float32)


def test_pickled_weights_are_never_opened():
    publish("theirs")
    Path("theirs/model.safetensors.index.json").rename("theirs/pytorch_model.bin")
    with pytest.raises(UserError, match="can run code"):
        load_model(Path("theirs"), CPU, torch.float32)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_poisoned_weights_are_refused_by_name(toy, value):
    folder = toy.train("pretrain", "run", steps=1) / "final"
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(weights, folder / "model.safetensors")
    for command in (["sft", "--init_from", folder], ["chat", "--model", folder, "--prompt", "hi"]):
        with pytest.raises(SystemExit, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
            call(*command)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.model"])
def test_a_changed_final_is_refused_by_name_until_the_edit_is_accepted(toy, file):
    path = Path(shutil.copytree(toy.base / "final", "final"), file)
    content = path.read_bytes()
    if file == "model.safetensors":
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    else:
        shutil.copy(Path(__file__).parents[1] / "releases/cd3c9b8/tokens/tokenizer.model", path)
    for command in (
        ["chat", "--prompt", "hi", "--model"],
        ["export", "--out", "x", "--model"],
        ["sft", "--init_from"],
    ):
        with pytest.raises(SystemExit, match=f"final/{file} is damaged.*delete final/checksums.json"):
            call(*command, "final")
    os.remove("final/checksums.json")
    assert load_model(Path("final"), CPU, torch.float32).config.vocab_size == 1024


@pytest.mark.parametrize("value", ["32", None, -1, 1.5e300, [1], {"a": 1}, True])
def test_any_wrong_type_in_config_json_is_one_message_or_harmless(toy, value):
    os.remove(Path(shutil.copytree(toy.base / "final", "final"), "checksums.json"))
    config = json.loads(Path("final/config.json").read_bytes()) | {"rope_scaling": None, "fork_fields": []}
    ids, refused = torch.arange(9)[None], set()
    expected = load_model(Path("final"), CPU, torch.float32)(ids)
    for name in config:
        Path("final/config.json").write_text(json.dumps(config | {name: value}))
        try:
            assert torch.equal(load_model(Path("final"), CPU, torch.float32)(ids), expected), name
        except UserError:
            refused.add(name)
    assert {"hidden_size", "rope_theta", "rms_norm_eps", "num_hidden_layers"} <= refused
