"""Damage, full disks, and which checkpoints are kept."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from faults import interrupt
from safetensors import SafetensorError
from scripts import call
from toys import assert_identical, checkpoints, events, final_weights, log, snapshot

import pretrain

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


@pytest.mark.parametrize("batch", [2, 8], ids=["newer than its own", "older"])
def test_another_runs_checkpoint_is_refused_and_left_where_it_is(toy, batch):
    other = interrupt(toy, "pretrain", "other", "--seed", 1)
    cut = interrupt(toy, "pretrain", "cut", batch=batch)
    foreign = shutil.copytree(other / "checkpoints/step_000007", cut / "checkpoints/step_000007")
    before = snapshot(cut)
    with pytest.raises(SystemExit, match="step_000007 is another run's. Move it away"):
        toy.train("pretrain", cut)
    assert snapshot(cut) == before
    shutil.rmtree(foreign)
    assert_identical(toy.train("pretrain", cut), toy.unbroken("pretrain"))


def test_a_sound_final_that_appears_during_a_run_is_not_set_aside(toy, monkeypatch):
    train = pretrain.train
    monkeypatch.setattr(
        pretrain, "train", lambda run: (train(run), shutil.copytree(toy.base / "final", "run/final"))
    )
    with pytest.raises(SystemExit, match="final has appeared, and is not this run's"):
        toy.train("pretrain", "run", steps=1)
    torch.testing.assert_close(final_weights("run"), final_weights(toy.base), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["pretrain", "lora"])
@pytest.mark.parametrize("cut_short, step", [(None, 7), ("optimizer.safetensors", 6), ("tokenizer.model", 6)])
def test_a_checkpoint_without_checksums_is_used_if_it_reads_whole(toy, kind, cut_short, step):
    cut = interrupt(toy, kind, "cut")
    for path in cut.rglob("checksums.json"):
        path.unlink()
    if cut_short:
        os.truncate(cut / "checkpoints/step_000007" / cut_short, 100)
    toy.train(kind, cut)
    assert events(cut, "resume")[0]["step"] == step
    assert_identical(toy.unbroken(kind), cut)


@pytest.mark.parametrize("loss", ["all damaged", "all but the first damaged", "all deleted"])
def test_a_run_that_has_made_updates_never_starts_again_unasked(toy, loss):
    cut = interrupt(toy, "pretrain", "cut")
    for checkpoint in sorted(cut.glob("checkpoints/*"))["but" in loss :]:
        if "deleted" in loss:
            shutil.rmtree(checkpoint)
        else:
            os.truncate(checkpoint / "model.safetensors", 100)
    before = snapshot(cut)
    with pytest.raises(SystemExit, match="had reached step 7, .* remove cut or choose another --out_dir"):
        toy.train("pretrain", cut)
    assert snapshot(cut) == before


@pytest.mark.parametrize("flushes", range(0, 24, 3))
def test_after_a_full_disk_at_the_first_launch_the_advice_and_the_same_command_both_work(
    toy, flushes, monkeypatch
):
    def flush(path, left=iter(range(flushes))):  # noqa: B008
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left") as stop:
        patch.setattr("storage._flush", flush)
        toy.train("pretrain", "run", steps=2)
    if "repeat the command" not in str(stop.value):
        assert "--resume --out_dir run" in str(stop.value)
        call("pretrain", "--resume", "--out_dir", shutil.copytree("run", "copy"))
        assert Path("copy/final").exists()
    assert (toy.train("pretrain", "run", steps=2) / "final").exists()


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
    assert order[appears + 1] == folder.parent.stat().st_ino
    assert order.index(("step_000002", ".step_000002.partial")) > appears + 1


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
