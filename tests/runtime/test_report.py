"""Validations, samples, curves and loggers."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from faults import inject
from safetensors.torch import load_file
from scripts import call
from toys import assert_identical, checkpoints, final_weights, log, series

import compare


def test_validations_and_samples_come_often_and_change_no_weight(toy, no_curves):
    often = toy.train("sft", "often", steps=40)
    assert list(series(often, "val_loss")) == [0, 10, 20, 30, 40]
    said = log(often)
    assert len(re.findall(r"sample: .+ -> ", said)) == 4 and re.search(r"step 9/40 .* 0:\d\d:\d\d left", said)
    assert series(often, "tokens")[40] == 40 * 4 * 96 and series(often, "seconds_left")[40] == 0
    assert_identical(often, toy.train("sft", "seldom", "--eval_interval", 250, steps=40))
    assert list(series("seldom", "val_loss")) == [0, 40]


@pytest.mark.parametrize("kind, step", [("pretrain", 4), ("sft", 12)])
def test_final_is_the_best_validated_model_in_pretraining_and_the_last_in_sft(
    toy, kind, step, monkeypatch, no_curves
):
    losses = iter([7.0, 5.0, 5.5, 6.0])
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": next(losses)})
    run = toy.train(kind, "run", "--eval_interval", 4)
    expected = load_file(run / f"checkpoints/step_{step:06d}/model.safetensors")
    torch.testing.assert_close(final_weights(run), expected, rtol=0, atol=0)
    assert {4, 12} <= set(checkpoints(run)) and log(run).endswith(" run\n") and "warning: val" not in log(run)
    assert compare.main(compare.Settings(("run",))).final_val_loss.item() == series(run, "val_loss")[step]


def test_a_logged_loss_is_the_mean_since_the_last_line(toy, no_curves):
    each = series(toy.unbroken("pretrain"), "loss")
    means = series(toy.train("pretrain", "run", "--log_interval", 5), "loss")
    spans = {1: [1], 5: [2, 3, 4, 5], 10: [6, 7, 8, 9, 10], 12: [11, 12]}
    assert means == pytest.approx(
        {end: sum(each[step] for step in span) / len(span) for end, span in spans.items()}
    )


def test_dpos_speed_counts_both_answers(toy, no_curves, monkeypatch):
    monkeypatch.setattr("runtime.time_budget.Clock.lap", lambda _: 1.0)
    assert series(toy.train("dpo", "run", steps=2), "tokens_per_second")[2] == 2 * 4 * 64


def test_val_data_is_what_sft_validates_on(toy, capsys, no_curves):
    Path("held.csv").write_text("q1,a1\nOne?,Yes.\nTwo?,No.\n")
    Path("all.csv").write_text("q1,a1\nThree?,Maybe.\n")
    flags = ["--data", "all.csv", "--val_data", "held.csv", "--prompt_field", "q1", "--answer_field", "a1"]
    run = toy.train("sft", "run", *flags, steps=1)
    capsys.readouterr()
    call("eval", "--model", run, "--data", "held.csv", *flags[4:], "--json")
    loss = json.loads(capsys.readouterr().out)["results"][0]["loss"]
    assert series(run, "val_loss")[1] == pytest.approx(loss, abs=1e-4)


def test_the_curves_are_drawn_during_the_run_with_events_marked(toy, monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, path: (figures.append(self), save(self, path)))
    with inject(nan_weights=[3]):
        run = toy.train("pretrain", "run", "--eval_interval", 10)
    figures = [one for one in figures if len(one.axes[0].lines[0].get_xdata()) == 10]  # at the validation
    legend = [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()]
    assert legend == ["training", "validation", "skip", "rollback"] and len(figures[0].axes) == 3
    assert list(figures[0].axes[0].lines[0].get_xdata()) == list(range(1, 11))
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_and_wandb_get_the_same_metrics(toy, no_curves, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in (
        ("WANDB_MODE", "offline"),
        ("WANDB_ERROR_REPORTING", "false"),
        ("WANDB_SILENT", "true"),
    ):
        monkeypatch.setenv(name, value)
    run = toy.train("pretrain", "run", "--report_to", "tensorboard", "wandb", steps=3)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    stored = next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    for key in ("loss", "val_loss", "grad_norm"):
        assert {event.step: event.value for event in board.Scalars(key)} == pytest.approx(series(run, key))
        assert all(str(value)[:10].encode() in stored for value in series(run, key).values())
    assert b"total_batch_size" in stored and "sample: " in log(run)
    uploaded = b"".join(
        path.read_bytes() for path in run.glob("wandb/offline-run-*/files/**/*") if path.is_file()
    )
    assert b"sample: " not in stored + uploaded and b"tokens/s" not in stored + uploaded


def test_a_failing_logger_never_ends_a_run(toy, no_curves, monkeypatch):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    run = toy.train("pretrain", "run", "--report_to", "tensorboard", "wandb", steps=3)
    said = log(run)
    assert (run / "final").exists() and said.count("tensorboard failed") == said.count("wandb failed") == 1


def test_a_missing_extra_is_named_before_training(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match="'wandb' extra"):
        toy.train("pretrain", "run", "--report_to", "wandb")
