"""An objective's name is only a label, and a script's loop is ordinary PyTorch."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from faults import interrupt
from scripts import ROOT, call
from toys import assert_identical, log, recorded, series

import pretrain
from training.step import autocast

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize("script", ["pretrain", "sft", "dpo"])
def test_a_copy_of_a_script_under_another_name_gets_the_same_recipe_and_weights(toy, script, monkeypatch):
    source = (ROOT / f"{script}.py").read_text("utf-8")
    assert f'"{script}"' in source
    Path(f"renamed_{script}.py").write_text(source.replace(f'"{script}"', '"mine"'), "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    call(f"renamed_{script}", *toy.flags[script], "--max_steps", 12)
    (run,) = Path("out/mine").iterdir()
    assert recorded(run) | {"out_dir": None} == recorded(toy.unbroken(script)) | {"out_dir": None}
    assert_identical(run, toy.unbroken(script))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_autocast_works_inside_train(toy, dtype, monkeypatch):
    seen, train = [], pretrain.train

    def probing(run):
        with torch.no_grad(), autocast(run.model):
            seen.append(run.model.lm_head(torch.ones(32)).dtype)
        train(run)

    monkeypatch.setattr(pretrain, "train", probing)
    toy.train("pretrain", "run", "--dtype", dtype, steps=1)
    assert seen == [getattr(torch, dtype)]


def test_a_batch_may_grow_during_a_run(toy, monkeypatch):
    train = pretrain.train

    def doubled(run):
        run.recipe.total_batch_size = 8
        train(run)
        assert run.position == 16

    expected = toy.train("pretrain", "whole", "--total_batch_size", 8, steps=2)
    monkeypatch.setattr(pretrain, "train", doubled)
    assert series(toy.train("pretrain", "run", steps=2), "loss")[1] == pytest.approx(
        series(expected, "loss")[1]
    )


@pytest.mark.parametrize("edited", [False, True])
def test_a_resume_says_when_the_code_has_changed(toy, edited, monkeypatch):
    interrupt(toy, "pretrain", "run")
    if edited:
        monkeypatch.setattr("runtime.launches._imported_files", lambda: [ROOT / "model.py"])
    call("pretrain", "--resume", "--out_dir", "run")
    assert ("the code has changed since the last launch" in log("run")) == edited


def test_a_script_logs_a_tensor_of_its_own(toy, monkeypatch):
    train = pretrain.train
    monkeypatch.setattr(
        pretrain, "train", lambda run: (run.log.record(0, {"own": torch.tensor(2.5)}), train(run))
    )
    assert series(toy.train("pretrain", "run", steps=1), "own") == {0: 2.5}


def test_a_validation_that_an_error_cut_short_is_made_on_resuming(toy):
    failing = mock.patch("runtime.run.validate", side_effect=[{}, OSError("gone")])
    with failing, pytest.raises(SystemExit, match="saved at step 2"):
        toy.train("pretrain", "run", "--eval_interval", 2, steps=3)
    assert list(series(toy.train("pretrain", "run", "--eval_interval", 2, steps=3), "val_loss")) == [2, 3]
