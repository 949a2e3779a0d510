"""Runs that the releases wrote, in a folder for each commit. Never regenerate them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from own_optimizers import Awkward, Lookahead
from safetensors.torch import load_file
from scripts import ROOT, call
from toys import events, final_weights, log, series, snapshot

import pretrain
from training.optimizer import OPTIMIZERS


@pytest.fixture(autouse=True)
def stored(tmp_path, no_curves):
    shutil.copytree(ROOT / "tests/releases/cd3c9b8", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("script, run", [("pretrain", "pretraining"), ("sft", "lora")])
def test_a_stored_unfinished_run_opens_and_continues(script, run):
    call("chat", "--model", run, "--prompt", "hi", "--max_new_tokens", 2)
    call(script, "--resume", "--out_dir", run)
    expected = json.loads(Path("loss_at_step_4.json").read_bytes())[run]
    assert events(run, "resume")[0]["step"] == 3 and Path(run, "final").exists()
    assert series(run, "loss")[4] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "script, run",
    [("pretrain", "pretraining"), ("pretrain", "continued"), ("sft", "sft"), ("sft", "nf4"), ("dpo", "dpo")],
)
def test_a_half_done_run_of_the_second_release_resumes_to_that_releases_losses(script, run):
    shutil.rmtree("pretraining")
    shutil.copytree(ROOT / "tests/releases/afbfa69/runs", ".", dirs_exist_ok=True)
    call(script, "--resume", "--out_dir", run)
    expected = {int(step): loss for step, loss in json.loads(Path("losses.json").read_bytes())[run].items()}
    assert series(run, "loss") == pytest.approx(expected, abs=1e-4)
    assert Path(run, "final").exists() and "reads differently" not in log(run)


def third_release(run):
    """Lay out its runs, and return the losses with which it went on."""
    shutil.rmtree("lora")
    shutil.copytree(ROOT / "tests/releases/afbfa69/runs/base", "base")
    shutil.copy(ROOT / "tests/releases/afbfa69/runs/pairs.jsonl", ".")
    shutil.copytree(ROOT / "tests/releases/fe75682/runs", ".", dirs_exist_ok=True)
    return {int(step): loss for step, loss in json.loads(Path("losses.json").read_bytes())[run].items()}


def assert_goes_on_as_released(run, expected):
    assert {step: series(run, "loss")[step] for step in expected} == pytest.approx(expected, abs=1e-4)
    assert Path(run, "final").exists() and "reads differently" not in log(run)


@pytest.mark.parametrize(
    "script, run", [("pretrain", "two_sources"), ("sft", "sft"), ("sft", "lora"), ("dpo", "dpo")]
)
def test_a_half_done_run_of_the_third_release_resumes_to_that_releases_losses(script, run):
    expected = third_release(run)
    call(script, "--resume", "--out_dir", run)
    assert_goes_on_as_released(run, expected)


def test_a_forks_optimizers_and_registered_state_come_back_from_the_third_release(monkeypatch):
    def two(weights, recipe, dtype):
        table = weights.pop("model.embed_tokens.weight")
        return [Awkward(list(weights.values())), Lookahead([table])]

    count, train = {"updates": 0}, pretrain.train
    stateful = SimpleNamespace(state_dict=lambda: count, load_state_dict=count.update)
    monkeypatch.setitem(OPTIMIZERS, "own", two)
    monkeypatch.setattr(pretrain, "train", lambda run: (run.register_state("count", stateful), train(run)))
    expected = third_release("own")
    call("pretrain", "--resume", "--out_dir", "own")
    assert_goes_on_as_released("own", expected)
    assert count == {"updates": 3}


@pytest.mark.parametrize(
    "file",
    ["tokens/meta.json", "pretraining/settings.json", "pretraining/checkpoints/step_000003/training.json"],
)
def test_a_newer_format_is_refused_and_left_alone(file):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_bytes()) | {"format_version": 2}))
    before = snapshot("pretraining/checkpoints")
    with pytest.raises(SystemExit, match=f"{file} has a newer format_version.*Upgrade"):
        call("pretrain", "--resume", "--out_dir", "pretraining")
    assert snapshot("pretraining/checkpoints") == before


def test_a_stored_run_whose_files_now_read_differently_resumes_and_says_so():
    record = json.loads(Path("lora/settings.json").read_bytes())
    record["identity"]["data"] = "as the first release read them"
    Path("lora/settings.json").write_text(json.dumps(record))
    call("sft", "--resume", "--out_dir", "lora")
    assert Path("lora/final").exists() and "now reads differently" in log("lora")


FOURTH = ROOT / "tests/releases/9634360/runs"
COMMANDS = json.loads((FOURTH / "commands.json").read_bytes())


@pytest.fixture
def fourth_release():
    """What its runs started from."""
    shutil.rmtree("pretraining")
    shutil.rmtree("lora")
    shutil.copytree(ROOT / "tests/releases/afbfa69/runs/base", "base")
    shutil.copy(ROOT / "tests/releases/afbfa69/runs/pairs.jsonl", ".")


def assert_ends_as_released(run):
    released = load_file(FOURTH / "weights" / f"{run}.safetensors")
    torch.testing.assert_close(final_weights(run), released, rtol=0, atol=2e-5)  # CPUs round differently


@pytest.mark.parametrize("run", COMMANDS)
def test_a_new_run_ends_with_the_weights_that_the_fourth_release_gave_it(fourth_release, run):
    if run == "continued":
        call(*COMMANDS["pretraining"].split(), "--out_dir", "pretraining")
    call(*COMMANDS[run].split(), "--out_dir", run)
    assert_ends_as_released(run)


@pytest.mark.parametrize("repeated", [False, True], ids=["resume", "same command"])
@pytest.mark.parametrize("run", COMMANDS)
def test_a_half_done_run_of_the_fourth_release_ends_with_that_releases_weights(fourth_release, run, repeated):
    shutil.copytree(FOURTH, ".", dirs_exist_ok=True)
    script, *flags = COMMANDS[run].split()
    call(script, *(flags if repeated else ["--resume"]), "--out_dir", run)
    assert events(run, "resume") and "reads differently" not in log(run)
    assert_ends_as_released(run)


def test_a_half_done_run_of_the_fourth_release_keeps_its_time_budget(fourth_release):
    shutil.copytree(FOURTH, ".", dirs_exist_ok=True)
    call("pretrain", "--resume", "--out_dir", "hours")
    rates = series("hours", "lr")
    assert list(rates) == [1, 2, 3, 4] and rates[4] == pytest.approx(rates[3] / 2)
