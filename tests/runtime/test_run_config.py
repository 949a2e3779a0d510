"""A run's length and recipe, new or continued, and the advice that comes with them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from faults import inject, interrupt
from scripts import ROOT, call
from toys import SHAPE, final_weights, recorded, series, snapshot

import compare

pytestmark = pytest.mark.usefixtures("no_curves")


HYPERPARAMETERS = (
    "learning_rate",
    "weight_decay",
    "warmup_ratio",
    "decay_ratio",
    "grad_clip",
    "beta1",
    "beta2",
)


def assert_like_an_unbroken_run(toy, kind, run):
    settings = recorded(run)
    flags = [word for name in HYPERPARAMETERS for word in (f"--{name}", settings[name])]
    unbroken = toy.train(kind, f"{run}_unbroken", *flags, steps=settings["max_steps"])
    torch.testing.assert_close(final_weights(run), final_weights(unbroken), rtol=0, atol=1e-6)


def test_epochs_and_accumulation_set_the_length(toy, no_curves):
    flags = ["--batch_size", 8, "--gradient_accumulation_steps", 3, "--epochs", 0.25, "--out_dir", "run"]
    call("pretrain", "--data_dir", toy.data, *SHAPE, *flags)
    tokens = next(toy.data.glob("train_*.bin")).stat().st_size // 2
    assert max(series("run", "loss")) == -(-(tokens // 32) // (4 * 24))


def test_too_little_text_is_said_but_not_of_the_sample(toy, capsys):
    toy.train("pretrain", "own", steps=1)
    assert "too little text" in capsys.readouterr().out
    call("pretrain", *SHAPE, "--max_steps", 1)
    assert "too little text" not in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["pretrain", "sft", "lora"])
def test_a_finished_run_continued_has_the_weights_of_an_unbroken_one(toy, kind):
    before = snapshot(
        toy.train(kind, "first", "--warmup_ratio", 0.25, "--weight_decay", 0.3, "--save_interval", 2)
    )
    script = toy.command(kind, "")[0]
    with inject(sigterm=[8]), pytest.raises(SystemExit):
        call(script, "--continue_from", "first", "--max_steps", 24, "--out_dir", "second")
    assert snapshot("first") == before and min(series("second", "loss")) == 7
    shutil.rmtree("first")
    call(script, "--resume", "--out_dir", "second")
    assert_like_an_unbroken_run(toy, kind, "second")


def test_the_printed_command_wraps_up_a_stopped_run(toy, capsys):
    interrupt(toy, "pretrain", "long", "--weight_decay", 0.3, "--beta1", 0.8, batch=15, steps=200)
    (wrap_up,) = (
        shlex.split(line) for line in capsys.readouterr().out.splitlines() if "--continue_from" in line
    )
    call("pretrain", *wrap_up[2:], "--out_dir", "short")
    rates = series("short", "lr")
    assert list(rates) == [17, 18, 19, 20] and rates[17] == series("long", "lr")[16] == pytest.approx(
        4 * rates[20]
    )
    assert_like_an_unbroken_run(toy, "pretrain", "short")
    assert list(compare._read(Path("short"))[1].loss.dropna().index) == list(range(1, 21))


def test_a_run_continues_on_new_data_from_its_start(toy):
    lines = (ROOT / "data/sample/text.jsonl").read_text("utf-8").splitlines(True)
    Path("more.jsonl").write_text("".join(lines[:40]), "utf-8")
    call("data_process", "more.jsonl", "--tokenizer", toy.base, "--out_dir", "more", "--workers", 1)
    call("pretrain", "--continue_from", toy.base, "--data_dir", "more", "--epochs", 0.5, "--out_dir", "run")
    record = json.loads(Path("run/settings.json").read_bytes())
    rows = (Path("more/train_00000.bin").stat().st_size // 2 - 1) // 32
    assert record["first_position"] == 0 and recorded("run")["max_steps"] == 10 - (-rows // 8)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--max_steps 10", "goes on from step 10"),
        ("--dim 64", "cannot change --dim"),
        ("--init_from x", "takes the place of --init_from"),
        ("--hours 1 --max_steps 50", "takes the place of --max_steps"),
    ],
)
def test_what_a_continued_run_cannot_do_is_named(toy, flags, message):
    with pytest.raises(SystemExit, match=message):
        call("pretrain", "--continue_from", toy.base, *flags.split())
    assert not Path("out").exists()


def test_init_from_on_the_sources_own_data_names_continue_from(toy, capsys):
    call("pretrain", "--init_from", toy.base, "--data_dir", toy.data, "--dry_run")
    assert f"use --continue_from {toy.base}" in capsys.readouterr().out
