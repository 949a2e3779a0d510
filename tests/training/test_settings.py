"""Flags, from the command line and from Python."""

import json
import re
import threading
from dataclasses import dataclass, fields, replace
from importlib import import_module
from pathlib import Path

import pytest
from faults import inject
from scripts import call
from toys import assert_identical, final_weights, series

import pretrain
from cli import UserError, flag, parse_flags

pytestmark = pytest.mark.usefixtures("no_curves")


def test_main_takes_plain_strings_and_new_fields_in_a_thread_and_returns_the_folder(toy):
    @dataclass(frozen=True)
    class Settings(pretrain.Settings):
        dropout: float = 0.0

    shape = {"dim": 32, "n_layers": 1, "hidden_dim": 48, "tie_embeddings": "off", "max_seq_len": 32}
    settings, returned = Settings(out_dir="run", data_dir=str(toy.data), max_steps=2, **shape), []
    thread = threading.Thread(target=lambda: returned.append(pretrain.main(settings)))
    thread.start()
    thread.join()
    assert returned == [Path("run")] and final_weights("run")["model.layers.0.mlp.up_proj.weight"].shape == (
        48,
        32,
    )
    assert "lm_head.weight" in final_weights("run")
    assert json.loads(Path("run/settings.json").read_bytes())["settings"]["dropout"] == 0
    with pytest.raises(UserError, match="--dropout was 0.0, now 0.5"):
        pretrain.main(Settings(out_dir="run", resume=True, dropout=0.5))


def test_hyperparameters_are_flags_and_outlive_a_change_of_defaults(toy, monkeypatch):
    flags = {
        "weight_decay": 0,
        "warmup_ratio": 0.5,
        "decay_ratio": 0,
        "grad_clip": 0,
        "beta1": 0,
        "beta2": 0.5,
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    run = toy.train("pretrain", "flags", *words, "--learning_rate", 0.004, steps=4)
    assert flags.items() <= json.loads((run / "settings.json").read_bytes())["settings"].items()
    assert list(series(run, "lr").values()) == [0.002, 0.004, 0.004, 0.004]

    whole = toy.unbroken("pretrain")
    with inject(sigterm=[4]), pytest.raises(SystemExit):
        toy.train("pretrain", "cut")
    monkeypatch.setattr("training.recipe.WARMUP_RATIO", 0.5)
    assert_identical(whole, toy.train("pretrain", "cut"))
    assert series(toy.train("pretrain", "new"), "lr")[1] < series(whole, "lr")[1]


@pytest.mark.parametrize("wrong", [{"preset": "huge"}, {"dtype": "bf16"}, {"max_steps": "10"}, {"dim": 1.5}])
def test_a_wrong_value_from_python_is_refused_as_the_flag_would_be(wrong):
    with pytest.raises(UserError, match=f"--{min(wrong)} "):
        pretrain.Settings(**wrong)
    settings = pretrain.Settings(compile=False, max_steps=1e1)
    assert (settings.compile, repr(settings.max_steps)) == ("off", "10")


@pytest.mark.parametrize(
    "flag",
    [
        "n_layers 1000",
        "vocab_size 2000000000",
        "learning_rate 1e39",
        "dim 10000000",
        "beta2 1",
        "epochs 1e300",
    ],
)
def test_an_absurd_number_is_refused_with_its_limit(flag):
    with pytest.raises(SystemExit, match=rf"--{flag.split()[0]} must be .* up to \d"):
        call("pretrain", "--dry_run", *f"--{flag}".split())


@pytest.mark.parametrize("script", ["pretrain", "sft", "dpo"])
def test_help_has_every_flag_once_with_its_text_and_the_everyday_ones_first(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        call(script, "--help")
    text = capsys.readouterr().out
    listed = re.findall(r"^. --(\w+)", text, re.MULTILINE)
    hidden = {"typed", "answer_field"} if script == "dpo" else {"typed"}
    assert sorted(listed) == sorted({spec.name for spec in fields(import_module(script).Settings)} - hidden)
    assert text.index("everyday") < text.index("--hours {") < text.index("training options")
    assert "A time budget" in text and "other options" not in text


def test_a_flag_at_its_default_value_counts_as_typed_from_python_and_from_a_shell():
    for typed in (pretrain.Settings(seed=0), parse_flags(pretrain.Settings, ["--seed=0"])):
        assert typed.was_typed("seed") and not typed.was_typed("optimizer")
        assert replace(typed, optimizer="adamw").was_typed("optimizer")
        assert not replace(typed, optimizer="adamw").was_typed("dtype")


@pytest.mark.parametrize("typed, expected", [({}, 2e4), ({"rope_theta": 5e4}, 5e4)])
def test_a_forks_flag_reaches_the_field_of_its_name(toy, typed, expected):
    @dataclass(frozen=True)
    class Settings(pretrain.Settings):
        rope_theta: float = flag("shape", 2e4)

    run = pretrain.main(Settings(data_dir=toy.data, dim=32, n_layers=1, max_seq_len=32, max_steps=1, **typed))
    assert json.loads((run / "final/config.json").read_bytes())["rope_theta"] == expected
    with pytest.raises(UserError, match="Leave out --rope_theta"):
        pretrain.main(Settings(data_dir=toy.data, init_from=run, rope_theta=1e3))


def test_a_lower_limit_holds_without_an_upper_one():
    @dataclass(frozen=True)
    class Settings(pretrain.Settings):
        window: int = flag(default=0, least=0)

    assert Settings(window=10**9).window == 10**9
    with pytest.raises(UserError, match="--window must be a number from 0"):
        Settings(window=-1)
