"""A second launch goes on exactly, or says why it is another run."""

import copy
import shutil
from pathlib import Path

import pytest
import torch.nn.functional as F
from faults import inject, interrupt
from scripts import ROOT, call
from toys import assert_identical, assert_same_up_to_rounding, checkpoints, events, log, series, snapshot

import pretrain
from cli import UserError
from model import SwiGLU

pytestmark = pytest.mark.usefixtures("no_curves")
both = pytest.mark.parametrize("kind", ["pretrain", "sft"])


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("pretrain", []),
        ("pretrain", ["--optimizer", "adamw", "--dtype", "float16"]),
        ("sft", []),
        ("lora", []),
    ],
)
def test_the_same_command_resumes_bit_for_bit(toy, kind, flags, monkeypatch):
    monkeypatch.setattr("training.step._SCALE_GROWTH_INTERVAL", 2)
    whole, cut = toy.train(kind, "whole", *flags), interrupt(toy, kind, "cut", *flags)
    assert checkpoints(cut) == [0, 6, 7]  # the start, the last before the decay, and the signal's
    before = {name: (cut / name).read_bytes() for name in ("train.log", "metrics.jsonl")}
    toy.train(kind, "cut", *flags)
    assert_identical(whole, cut)
    assert [event["step"] for event in events(cut, "resume")] == [7]
    assert events(cut, "loss_scale") == events(whole, "loss_scale")
    assert all((cut / name).read_bytes().startswith(content) for name, content in before.items())


def test_a_forks_dropout_resumes_bit_for_bit(toy, monkeypatch):
    forward = SwiGLU.forward
    monkeypatch.setattr(SwiGLU, "forward", lambda self, x: F.dropout(forward(self, x), 0.3, self.training))
    interrupt(toy, "pretrain", "cut")
    assert_identical(toy.train("pretrain", "whole"), toy.train("pretrain", "cut"))


def test_a_mixed_run_resumes_bit_for_bit_and_validates_each_source(toy):
    flags = ["--data_dir", toy.data, "b", "--data_weights", 3, 1]
    shutil.copytree(toy.data, "b")
    interrupt(toy, "pretrain", "cut", *flags)
    assert_identical(toy.train("pretrain", "whole", *flags), toy.train("pretrain", "cut", *flags))
    assert list(series("cut", "val_loss/b")) == [0, 10, 12] and "b will be read" in log("cut")


@both
@pytest.mark.parametrize("batch", [12, 20])  # inside the trouble, and after the rollback
@pytest.mark.slow
def test_resume_is_exact_across_a_rollback(toy, kind, batch):
    with inject(blow_up=[8]):
        whole = toy.train(kind, "whole", "--save_interval", 5, steps=22)
    with inject(blow_up=[8], sigint=[batch]), pytest.raises(SystemExit, match="130"):
        toy.train(kind, "cut", "--save_interval", 5, steps=22)
    with inject(blow_up=[8]):
        call(kind, "--resume", "--out_dir", "cut")
    assert len(events("cut", "rollback")) == 1
    assert_identical(whole, "cut")


@both
def test_resume_with_a_doubled_batch_size_reaches_the_same_result(toy, kind):
    interrupt(toy, kind, "cut", "--batch_size", 2, "--gradient_accumulation_steps", 2)
    toy.train(kind, "cut", "--batch_size", 4, "--gradient_accumulation_steps", 2, "--recompute", "on")
    assert_same_up_to_rounding(toy.unbroken(kind), "cut")


def test_resume_keeps_the_recorded_micro_batch(toy, capsys):
    interrupt(toy, "pretrain", "cut", "--batch_size", 3)
    capsys.readouterr()
    call("pretrain", "--resume", "--out_dir", "cut")
    assert "--batch_size 3" in capsys.readouterr().out


@both
def test_a_finished_run_is_left_alone(toy, kind, capsys):
    before = snapshot(toy.train(kind, "run"))
    toy.train(kind, "run")
    assert snapshot("run") == before and "is finished" in (said := capsys.readouterr().out.splitlines()[-1])
    assert "--init_from run" in said


@both
def test_a_different_run_is_refused_with_the_settings_named(toy, kind):
    before = snapshot(interrupt(toy, kind, "run"))
    with pytest.raises(SystemExit, match="--max_steps was 12, now 13; --seed was 0, now 5"):
        toy.train(kind, "run", "--seed", 5, steps=13)
    with pytest.raises(SystemExit, match=f"holds a run of {kind}.py"):
        toy.train("sft" if kind == "pretrain" else "pretrain", "run")
    assert snapshot("run") == before


def test_changed_data_is_refused_and_moved_data_is_not(toy):
    shutil.copytree(toy.data, "mine")
    shutil.copy(ROOT / "data/sample/chats.jsonl", "chats.jsonl")
    interrupt(toy, "pretrain", "a", "--data_dir", "mine")
    interrupt(toy, "sft", "b", "--data", "chats.jsonl")
    shard = next(Path("mine").glob("train_*.bin"))
    shard.write_bytes(shard.read_bytes()[2:] + b"\5\0")
    Path("chats.jsonl").write_bytes(Path("chats.jsonl").read_bytes().replace(b"cria", b"calf"))
    for kind, out in (("pretrain", "a"), ("sft", "b")):
        with pytest.raises(SystemExit, match="the data .* has changed"):
            call(kind, "--resume", "--out_dir", out)
        assert (toy.train(kind, out) / "final").exists()


def test_on_resume_a_flag_typed_at_its_default_counts(toy):
    with inject(sigterm=[1]), pytest.raises(SystemExit):
        toy.train("pretrain", "run", "--optimizer", "adamw", "--seed", 3)
    refusal = "--optimizer was adamw, now muon; --seed was 3, now 0"
    with pytest.raises(SystemExit, match=refusal):
        call("pretrain", "--resume", "--out_dir", "run", "--optimizer", "muon", "--seed=0")
    with pytest.raises(UserError, match=refusal):
        pretrain.main(pretrain.Settings(out_dir="run", resume=True, optimizer="muon", seed=0))
    assert (pretrain.main(copy.copy(pretrain.Settings(out_dir="run", resume=True))) / "final").exists()


def test_the_entries_of_data_may_not_change_places(toy):
    lines = (ROOT / "data/sample/chats.jsonl").read_text("utf-8").splitlines(True)
    Path("a.jsonl").write_text("".join(lines[:20]), "utf-8")
    Path("b.jsonl").write_text("".join(lines[20:40]), "utf-8")
    interrupt(toy, "sft", "run", "--data", "a.jsonl", "b.jsonl", "--data_weights", 19, 1, batch=1)
    with pytest.raises(SystemExit, match="different run: --data was a.jsonl b.jsonl"):
        call("sft", "--resume", "--out_dir", "run", "--data", "b.jsonl", "a.jsonl")
