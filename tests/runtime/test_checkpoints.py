"""Damage, full disks, and which checkpoints are kept."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from faults import interrupt
from safetensors import SafetensorError
from toys import assert_identical, checkpoints, events, final_weights, log, snapshot

pytestmark = pytest.mark.usefixtures("no_curves")
both = pytest.mark.parametrize("kind", ["pretrain", "sft"])


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete", "json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(toy, damage):
    cut = interrupt(toy, "pretrain", "cut", "--save_interval", 3)
    path = (
        cut / "checkpoints/step_000007" / ("training.json" if damage == "json" else "optimizer.safetensors")
    )
    content = path.read_bytes()
    path.write_bytes(content[:-4] + b"\1\2\3\4" if damage == "flip" else content[:50])
    if damage == "delete":
        path.unlink()
    toy.train("pretrain", cut)
    assert events(cut, "resume")[0]["step"] == 6 and "step_000007 is damaged" in log(cut)
    assert_identical(toy.unbroken("pretrain"), cut)


def test_another_runs_checkpoint_is_not_resumed_from(toy):
    other, cut = interrupt(toy, "pretrain", "other", "--seed", 1), interrupt(toy, "pretrain", "cut", batch=2)
    shutil.copytree(other / "checkpoints/step_000007", cut / "checkpoints/step_000007")
    assert_identical(toy.train("pretrain", cut), toy.unbroken("pretrain"))
    assert "step_000007 is another run's" in log(cut)


@both
@pytest.mark.parametrize("where", ["weights", "flush", "log"])
def test_a_full_disk_costs_no_checkpoint(toy, kind, where, monkeypatch):
    cut = interrupt(toy, kind, "cut", "--save_interval", 2)
    before = snapshot(cut / "checkpoints")

    def full(*args, **options):
        if where == "weights":
            raise SafetensorError("I/O error: No space left on device (os error 28)")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match="No space left.*--resume --out_dir cut"),
    ):
        targets = {
            "weights": "saved_models.tensors.save_file",
            "flush": "storage._flush",
            "log": "runtime.logger._append",
        }
        patch.setattr(targets[where], full)
        toy.train(kind, cut, "--save_interval", 2)
    assert snapshot(cut / "checkpoints") == before
    assert_identical(toy.train(kind, cut), toy.unbroken(kind))


def test_everything_is_on_the_disk_before_a_checkpoint_appears_or_an_old_one_goes(toy, monkeypatch):
    order, fsync, rename = [], os.fsync, Path.rename
    monkeypatch.setattr(os, "fsync", lambda file: (order.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(
        Path, "rename", lambda old, new: (order.append((old.name, new.name)), rename(old, new))[1]
    )
    monkeypatch.setattr("runtime.checkpoints._KEEP", 1)
    run = toy.train("pretrain", "run", "--save_interval", 1, steps=3)
    appears = order.index((".step_000003.partial", "step_000003"))
    folder = run / "checkpoints/step_000003"
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= set(order[:appears])
    assert order[appears + 1 :][:2] == [folder.parent.stat().st_ino, ("step_000002", ".step_000002.partial")]


def test_the_best_the_last_before_the_decay_and_the_last_few_are_kept(toy, monkeypatch):
    losses = iter([6.0, 3.0, 5.0, 4.0, 4.5])
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": next(losses)})
    run = toy.train("pretrain", "run", "--save_interval", 2, "--eval_interval", 5, steps=20)
    assert checkpoints(run) == [5, 10, 16, 18, 20]


def test_large_models_are_split_over_files_that_resume_and_open_in_transformers(toy, monkeypatch):
    from transformers import AutoModelForCausalLM

    whole = toy.unbroken("pretrain")
    monkeypatch.setattr("saved_models.tensors._FILE_BYTES", 50_000)
    interrupt(toy, "pretrain", "cut")
    final = toy.train("pretrain", "cut") / "final"
    assert len(list(final.glob("model-*.safetensors"))) > 2
    for folder in (final, "cut/checkpoints/step_000012"):
        opened = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
        torch.testing.assert_close(opened, final_weights(whole), rtol=0, atol=0)
