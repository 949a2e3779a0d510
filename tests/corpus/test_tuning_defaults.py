"""What sft.py and dpo.py take from their data: a default system prompt, and whether to drill the sample."""

import json
from pathlib import Path

import pytest
from data_files import lines, save
from scripts import call
from toys import COMMON, SHAPE, log
from transformers import AutoTokenizer

import sft
from corpus.sample import SAMPLE_DIR
from runtime.resume import load_config
from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer

SYSTEM = "You are Pebble."
pytestmark = pytest.mark.usefixtures("no_curves")


def pairs_with(*systems):
    records = [
        {"system": text, "prompt": f"{at}?", "chosen": "a", "rejected": "b"}
        for at, text in enumerate(systems)
    ]
    return save("pairs.jsonl", lines(records))


def default_system(tokenizer):
    return tokenizer.decode(tokenizer.encode_chat([Message("user", "")], ask=True)[0])


def config_for(model, **flags):
    return load_config(sft.Settings(init_from=str(model), **flags), "sft", after="pretrain")


@pytest.mark.parametrize("kind", ["sft", "lora", "dpo"])
def test_a_system_prompt_that_all_records_share_becomes_the_models_default(toy, kind):
    run = toy.train(kind, "run", "--data", pairs_with(SYSTEM, SYSTEM), steps=2)
    assert default_system(load_tokenizer(run / "final")) == SYSTEM
    assert "becomes the model's default" in log(run)
    call("export", "--model", run, "--out", "exported")
    rendered = AutoTokenizer.from_pretrained("exported").apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    )
    assert rendered == f"<|system|>{SYSTEM}<|user|>Hi"


@pytest.mark.parametrize(
    ("systems", "typed", "revision", "expected"),
    [
        ([SYSTEM, "Be brief."], None, 3, ""),
        ([SYSTEM, ""], None, 3, ""),
        ([SYSTEM, SYSTEM], "Typed.", 3, "Typed."),
        ([SYSTEM, SYSTEM], None, 2, ""),  # a half-done run of an earlier release
        (["End with </s> always."], None, 3, ""),
    ],
)
def test_otherwise_the_default_stays(toy, systems, typed, revision, expected):
    config = config_for(toy.base, data=pairs_with(*systems), system=typed)
    config.record["revision"] = revision
    sft.load_data(config)
    assert default_system(config.tokenizer) == expected


def test_a_run_that_took_the_system_prompt_finds_the_same_data_again(toy):
    run = toy.train("sft", "run", "--data", pairs_with(SYSTEM, SYSTEM), steps=2)
    config = load_config(sft.Settings(resume=True, out_dir=run), "sft", after="pretrain")
    recorded = json.loads((run / "settings.json").read_bytes())["identity"]["data"]
    assert sft.load_data(config).fingerprint == recorded and default_system(config.tokenizer) == SYSTEM


def test_only_the_samples_own_model_learns_the_sample_by_heart(toy):
    call("pretrain", *SHAPE, *COMMON, "--max_steps", 1, "--out_dir", "own")
    for _ in ("with the sample's data folder", "without it"):
        assert sft.load_data(config_for("own")).is_sample
        assert not sft.load_data(config_for(toy.base)).is_sample
        if SAMPLE_DIR.exists():
            SAMPLE_DIR.rename(Path("moved"))
    assert not SAMPLE_DIR.exists() and not sft.load_data(config_for("own", data=pairs_with(""))).is_sample
