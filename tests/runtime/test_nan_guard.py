"""NaN and divergence, injected into the real scripts."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from faults import inject
from safetensors.torch import load_file
from scripts import call
from toys import CPU, AnswerRows, assert_identical, checkpoints, events, log, series, toy_state

import sft
from inference.opening import load_model
from runtime import nan_guard
from runtime.progress import Progress
from training.step import Update

pytestmark = pytest.mark.usefixtures("no_curves")
both = pytest.mark.parametrize("kind", ["pretrain", "sft"])


@both
@pytest.mark.parametrize(
    "fault, what",
    [("nan_output", "output"), ("nan_gradient", "gradient"), ("huge_gradient", "gradient norm")],
)
def test_a_poisoned_batch_is_skipped_and_explained(toy, kind, fault, what):
    with inject(**{fault: [3, 7]}):
        run = toy.train(kind, "run")
    assert [event["step"] for event in events(run, "skip")] == [4, 8] and not events(run, "rollback")
    report = json.loads((run / "nonfinite.json").read_text("utf-8"))
    assert (report["step"], report["non_finite"], report["dtype"]) == (4, what, "float32")
    assert report["module"].startswith("model.layers.1.self_attn")
    assert [row["index"] for row in report["rows"]] == [12, 13, 14, 15]
    assert all(len(row["text"]) > 20 for row in report["rows"])
    assert (".bin" if kind == "pretrain" else "chats.jsonl") in report["rows"][0]["place"]
    assert (run / "final").exists()


def test_a_nan_that_does_not_recur_blames_no_module(toy):
    with inject(nan_once=[3]):
        run = toy.train("pretrain", "run")
    report = json.loads((run / "nonfinite.json").read_text("utf-8"))
    assert (report["step"], report["module"], report["non_finite"]) == (4, None, None)
    assert "showed no module at fault" in log(run)


# Adapters cannot raise an untrained toy's loss by much, since the frozen final norm bounds the logits.
@pytest.mark.parametrize(
    "kind, fault",
    [*itertools.product(["pretrain", "sft"], ["blow_up", "nan_weights"]), ("lora", "nan_weights")],
)
def test_damaged_weights_are_rolled_back(toy, kind, fault):
    with inject(**{fault: [9]}):  # just before the save at step 10, which must not count as healthy
        run = toy.train(kind, "run", "--save_interval", 5, steps=30)
    (rollback,) = events(run, "rollback")
    assert rollback["to_step"] == 5 and "lowered" not in rollback["message"]
    assert series(run, "val_loss")[30] < math.log(1024)
    for path in run.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(path).values())


def test_the_start_counts_as_healthy_and_a_second_rollback_lowers_the_rate(toy):
    with inject(nan_output=range(2, 10)):
        run = toy.train("pretrain", "run", "--learning_rate", 0.01, steps=20)
    first, second = events(run, "rollback")
    assert (first["to_step"], second["to_step"]) == (0, 0) and "lowered to 0.003" in second["message"]
    assert max(series(run, "lr").values()) == pytest.approx(0.003)


def test_timed_saves_do_not_change_where_a_rollback_lands(toy, monkeypatch):
    with inject(blow_up=[8]):
        calm = toy.train("pretrain", "calm", "--save_interval", 5, steps=25)
        monkeypatch.setattr("runtime.run.SAVE_SECONDS", 0)
        busy = toy.train("pretrain", "busy", "--save_interval", 5, steps=25)
    assert events(busy, "rollback")[0]["to_step"] == 5 and {23, 24} < set(checkpoints(busy))
    assert_identical(calm, busy)


@both
def test_endless_nan_stops_with_the_cause_and_no_final(toy, kind, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("runtime.logger.draw_curves", drawn.append)
    with inject(nan_output=range(1000)), pytest.raises(SystemExit, match="NaN or infinite.*--learning_rate"):
        toy.train(kind, "out/run")
    assert len(events("out/run", "rollback")) == 5 and not (tmp_path / "out/run/final").exists()
    assert drawn == [Path("out/run")]
    with pytest.raises(SystemExit, match="no unfinished run"):
        call(kind, "--resume")
    assert "error: the run diverged" in (tmp_path / "out/run/train.log").read_text("utf-8")


@both
@pytest.mark.parametrize("steps", [1, 4, 40])
def test_an_absurd_rate_never_ends_as_a_success(toy, kind, steps, tmp_path):
    with pytest.raises(SystemExit, match="diverged"):
        toy.train(kind, "run", "--learning_rate", 300, steps=steps)
    assert not (tmp_path / "run/final").exists()


def test_damage_in_the_very_last_update_is_caught(toy):
    with inject(blow_up=[11]):
        run = toy.train("pretrain", "run")
    assert len(events(run, "rollback")) == 1 and series(run, "val_loss")[12] < math.log(1024)


def test_harder_data_is_not_mistaken_for_divergence():
    state, rows, progress = toy_state(rows=1), AnswerRows([9]), Progress()
    progress.start = nan_guard.first_probe(state, rows, progress)
    for index, extra in enumerate([0] + [5] * 40):
        update = Update(index, progress.start[1] + extra, 1.0, 9)
        nan_guard.watch(progress, update, 1.0)
        assert nan_guard.find_divergence(state, rows, progress, update) is None
    assert progress.strikes == 0


def test_after_a_rollback_the_data_goes_on(toy, monkeypatch):
    positions, accumulate = [], sft.accumulate_gradients
    monkeypatch.setattr(
        sft, "accumulate_gradients", lambda run, step: positions.append(run.position) or accumulate(run, step)
    )
    with inject(nan_output=range(2, 6)):
        run = toy.train("sft", "run", steps=8)
    assert events(run, "rollback")[0]["to_step"] == 0 and positions == list(range(0, 4 * (6 + 8), 4))


def test_fp16_back_off_is_not_divergence(toy, monkeypatch):
    monkeypatch.setattr("training.build._FIRST_LOSS_SCALE", 2.0**40)
    run = toy.train("pretrain", "run", "--dtype", "float16", steps=4)
    assert len(events(run, "loss_scale")) > 12 and not events(run, "skip") + events(run, "rollback")
    assert list(series(run, "loss")) == [1, 2, 3, 4] and not (run / "nonfinite.json").exists()


@pytest.mark.parametrize("batch", [7, 28])
def test_a_dead_model_is_neither_rolled_back_to_nor_finished(toy, batch):
    with inject(zero_weights=[batch]):  # the loss is then exactly ln(vocabulary), and the gradient 0
        run = toy.train("pretrain", "run", "--save_interval", 5, steps=30)
    assert events(run, "rollback")[0]["to_step"] <= batch and series(run, "val_loss")[30] < math.log(1024)
    assert load_model(run / "final", CPU, torch.float32)(torch.arange(9)[None]).std(1).mean() > 0.01


@pytest.mark.parametrize(
    "flags, steps", [([300, "--save_interval", 5, "--dim", 64], 80), ([3e4, "--optimizer", "adamw"], 6)]
)
def test_a_rate_that_kills_the_model_fails_the_run(toy, flags, steps):
    with pytest.raises(SystemExit, match="diverged"):
        toy.train("pretrain", "run", "--learning_rate", *flags, steps=steps)
    assert not Path("run/final").exists()


def test_ending_a_little_worse_than_the_start_is_said(toy, monkeypatch):
    step = sft.optimizer_step
    monkeypatch.setattr(
        sft, "optimizer_step", lambda *args: ([w.grad.neg_() for w in weights(args[0])], step(*args))
    )

    def weights(optimizers):
        return [weight for one in optimizers for group in one.param_groups for weight in group["params"]]

    monkeypatch.setattr("runtime.nan_guard._MARGIN_OVER_START", 9)
    monkeypatch.setattr("runtime.nan_guard._MARGIN", 9)
    assert "ends worse than it began on its own training data" in log(toy.train("sft", "run", steps=6))
    assert "warning: the model" not in log(toy.base)
