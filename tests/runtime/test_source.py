"""A run outlives the model that it started from."""

import os
import shutil
from pathlib import Path

import pytest
from faults import inject, interrupt
from scripts import call
from toys import assert_identical, events, log, recorded

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize("kind", ["sft", "lora"])
def test_a_run_outlives_the_checkpoint_that_it_started_from(toy, kind):
    source = interrupt(toy, "pretrain", "source", batch=3) / "checkpoints/step_000004"
    whole = toy.train(kind, "whole", "--init_from", source)
    cut = interrupt(toy, kind, "cut", "--init_from", source)
    shutil.rmtree("source")
    call("chat", "--model", cut, "--prompt", "hi", "--max_new_tokens", 1)
    assert_identical(whole, toy.train(kind, cut, "--init_from", source))
    assert (cut / "start").exists() == (kind == "lora")


def test_a_full_run_resumes_with_its_finished_source_gone_and_can_roll_back_to_its_start(toy):
    shutil.copytree(toy.base / "final", "base")
    whole, cut = toy.unbroken("sft"), interrupt(toy, "sft", "cut", "--init_from", "base", batch=3)
    shutil.rmtree("base")
    with inject(nan_output=range(4, 8)):
        call("sft", "--resume", "--out_dir", shutil.copytree(cut, "poisoned"))
    assert events("poisoned", "rollback")[0]["to_step"] == 0 and Path("poisoned/final").exists()
    shutil.copytree(cut / "checkpoints/step_000004", cut / "checkpoints/step_000005")
    os.truncate(cut / "checkpoints/step_000005/tokenizer.model", 9)
    call("sft", "--resume", "--out_dir", cut)
    assert_identical(whole, cut)


def test_a_copied_lora_run_finds_its_hub_base_by_name_and_revision(toy, monkeypatch):
    cached, asked = Path("cache/models--org--my-model/snapshots/0123abc"), []
    shutil.copytree(toy.base / "final", cached)
    whole, cut = toy.unbroken("lora"), interrupt(toy, "lora", "cut", "--init_from", cached)
    Path("cache").rename("elsewhere")

    def download(name, revision, **_):
        asked.append((name, revision))
        return "elsewhere" / cached.relative_to("cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    moved = Path(shutil.copytree(cut, "far/away"))
    call("chat", "--model", moved, "--prompt", "hi", "--max_new_tokens", 1)
    call("sft", "--resume", "--out_dir", moved)
    assert set(asked) == {("org/my-model", "0123abc")}
    assert_identical(whole, moved)


@pytest.mark.parametrize("builder", ["sft --init_from", "pretrain --init_from", "export --out x --model"])
def test_an_unfinished_run_is_built_on_only_by_naming_a_checkpoint(toy, builder):
    with inject(blow_up=[7], sigterm=[7]), pytest.raises(SystemExit):
        toy.train("pretrain", "run", "--save_interval", 4, steps=100)
    with pytest.raises(
        SystemExit, match="(?s)--resume --out_dir run.*healthy checkpoint, run/checkpoints/step_000004"
    ):
        call(*builder.split(), "run")
    assert not Path("out").exists() and not Path("x").exists()
    call("chat", "--model", "run", "--prompt", "hi", "--max_new_tokens", 1)
    call("export", "--out", "x", "--model", "run/checkpoints/step_000004")
    assert Path("x/config.json").exists()


@pytest.mark.parametrize("fault", ["is unfinished", "has diverged"])
def test_an_older_run_is_not_tuned_in_place_of_a_newer_one_that_has_not_ended_well(toy, fault):
    toy.train("pretrain", "out/old", steps=2)
    faults = {"sigterm": [1]} if "unfinished" in fault else {"nan_output": range(999)}
    with inject(**faults), pytest.raises(SystemExit):
        toy.train("pretrain", "out/new")
    for command in (["sft"], ["export", "--out", "x"]):
        with pytest.raises(SystemExit, match=f"out/new, the newest run, {fault}"):
            call(*command)
    toy.train("pretrain", "out/newest", steps=2)
    call("sft", "--max_steps", 1, "--out_dir", "chat")
    assert "starting from out/newest/final" in log("chat")


@pytest.mark.parametrize("kind", ["sft", "lora"])
def test_a_command_repeated_without_init_from_keeps_the_runs_base(toy, kind):
    whole, cut = toy.unbroken(kind), interrupt(toy, kind, "cut")
    script, flag, _, *rest = toy.command(kind, cut)
    assert flag == "--init_from"
    call(script, *rest)
    assert_identical(whole, cut)
    assert recorded(cut)["init_from"] == recorded(whole)["init_from"]
