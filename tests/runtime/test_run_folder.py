"""One run to a folder, and nobody's results overwritten."""

import json
import os
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import faults
import pytest
from faults import interrupt
from toys import metrics, recorded, series, snapshot

import pretrain
from runtime.run import Run

pytestmark = pytest.mark.usefixtures("no_curves")
both = pytest.mark.parametrize("kind", ["pretrain", "sft"])


@both
@pytest.mark.slow
def test_a_second_launch_on_a_live_run_is_refused(toy, kind, monkeypatch):
    outcomes, finish = [], Run.finish

    def launch_again(*args):
        before = snapshot("run")
        outcomes.append(
            subprocess.run(faults.command({}, *toy.command(kind, "run")), capture_output=True, text=True)
        )
        assert snapshot("run") == before
        finish(*args)

    monkeypatch.setattr(Run, "finish", launch_again)
    toy.train(kind, "run")
    assert outcomes[0].returncode == 1 and outcomes[0].stderr.startswith("error: run is in use by a live run")


def test_a_run_whose_folder_was_taken_stops_and_writes_nothing_there(toy, monkeypatch):
    other, step, theirs = interrupt(toy, "pretrain", "other", "--seed", 1), pretrain.optimizer_step, {}

    def replace_the_folder(*args):
        step(*args)
        shutil.rmtree("run")
        theirs.update(snapshot(other.rename("run")))

    monkeypatch.setattr(pretrain, "optimizer_step", replace_the_folder)
    with pytest.raises(SystemExit, match="taken by another run"):
        toy.train("pretrain", "run", "--save_interval", 1)
    assert snapshot("run") == theirs


def test_a_run_that_was_moved_leaves_an_empty_folder_of_its_old_name(toy, monkeypatch):
    def move_the_folder(*args):
        Path("run").rename("moved")
        Path("run").mkdir()  # as another launch does, just before it takes the lock

    monkeypatch.setattr(pretrain, "optimizer_step", move_the_folder)
    with pytest.raises(SystemExit, match="taken by another run"):
        toy.train("pretrain", "run", "--save_interval", 1)
    assert list(Path("run").iterdir()) == []


def test_a_folder_of_someone_elses_results_is_not_written_to(toy):
    Path("theirs").mkdir()
    Path("theirs/train.log").write_text("precious")
    with pytest.raises(SystemExit, match="not a run of ours"):
        toy.train("pretrain", "theirs")
    assert snapshot("theirs") == {Path("theirs/train.log"): b"precious"}


def test_a_run_folder_holds_what_the_manual_says(toy):
    names = {"settings.json", "train.log", "metrics.jsonl", "loss.png", "checkpoints", "final"}
    launch = json.loads((toy.base / "settings.json").read_bytes())["launches"][0]
    if launch["git_modified"]:  # as in a fork with edits that are not yet committed
        names.add(f"code_{launch['code']}.diff")
    assert {name for name in os.listdir(toy.base) if name[0] != "."} == names
    keys = {"step", "loss", "lr", "grad_norm", "tokens_per_second", "tokens", "seconds", "seconds_left"}
    assert set(metrics(toy.base)[1]) == keys
    assert (
        list(series(toy.base, "val_loss")) == [0, 10, 20]
        and series(toy.base, "loss")[20] < series(toy.base, "loss")[1]
    )


@pytest.mark.parametrize(
    "kind, slow_part", [("pretrain", "load_data"), ("sft", "load_data"), ("dpo", "give_reference")]
)
def test_a_second_launch_is_refused_while_the_first_is_still_starting(toy, kind, slow_part, monkeypatch):
    script = import_module(kind)
    real = getattr(script, slow_part)

    def launch_again(*args):
        monkeypatch.setattr(script, slow_part, real)
        with pytest.raises(SystemExit, match="run is in use by a live run"):
            toy.train(kind, "run", "--seed", 1, steps=1)
        return real(*args)

    monkeypatch.setattr(script, slow_part, launch_again)
    assert recorded(toy.train(kind, "run", steps=2))["seed"] == 0
    assert not list(Path("run").rglob("damaged_*"))


def test_a_launch_that_fails_to_start_leaves_no_folder_and_no_lock(toy):
    with pytest.raises(SystemExit, match="nowhere") as kept_alive:
        toy.train("pretrain", "new/run", "--data_dir", "nowhere")
    assert not Path("new").exists()
    assert (toy.train("pretrain", "new/run", steps=1) / "final").exists() and kept_alive.traceback
