"""--hours, on a clock that the test moves."""

import contextlib
import random
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults import inject
from scripts import call
from toys import SHAPE, checkpoints, log, recorded, series, toy_recipe

import pretrain
from model import PRESETS
from runtime import run as running
from runtime import time_budget
from runtime.plan import preset_for_hours
from runtime.progress import Progress, current_recipe
from training.recipe import warmup_stable_decay

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def clock(monkeypatch):
    """Start-up takes 200 s, and an update `pace(now)`."""
    clock = SimpleNamespace(now=0.0, pace=lambda now: 50.0)
    step = pretrain.optimizer_step

    def launch_time():
        clock.now += 200
        return clock.now - 200

    def timed(*args):
        clock.now += clock.pace(clock.now)
        step(*args)

    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("runtime.resume.launch_time", launch_time)
    monkeypatch.setattr("runtime.run.SAVE_SECONDS", 10**9)
    monkeypatch.setattr(pretrain, "optimizer_step", timed)
    return clock


def flags(toy):
    return ["--data_dir", toy.data, *SHAPE, "--total_batch_size", 4, "--log_interval", 1, "--hours", 1]


def assert_never_rises_after_its_peak(rates):
    last_peak = len(rates) - rates[::-1].index(max(rates))
    assert all(later <= earlier + 1e-12 for earlier, later in pairwise(rates[last_peak - 1 :]))


def assert_on_time_and_decayed(run, seconds):
    rates, steps = series(run, "lr"), recorded(run)["max_steps"]
    assert 0.95 * 3600 < seconds <= 1.02 * 3600
    assert max(rates) == steps and rates[steps] < 0.15 * max(rates.values())


@pytest.mark.parametrize("later", [50.0, 150.0, 30.0])
def test_it_ends_on_time_with_its_decay_complete_when_the_machine_changes_halfway(toy, clock, later):
    clock.pace = lambda now: 50.0 if now < 1800 else later
    call("pretrain", *flags(toy), "--out_dir", "run")
    assert_on_time_and_decayed("run", clock.now)


@pytest.mark.parametrize("fault", ["sigterm", "exception"])
def test_the_budget_covers_all_launches_and_not_the_pause_between_them(toy, clock, fault):
    with inject(**{fault: [20]}), contextlib.suppress(SystemExit, ZeroDivisionError):
        call("pretrain", *flags(toy), "--out_dir", "run")
    clock.now += 10**5
    call("pretrain", *flags(toy), "--out_dir", "run")
    assert_on_time_and_decayed("run", clock.now - 10**5)


def test_it_keeps_a_checkpoint_to_continue_from_and_a_continued_run_counts_from_now(toy, clock):
    call("pretrain", *flags(toy), "--out_dir", "run")
    rates, clock.now = series("run", "lr"), 0.0
    call("pretrain", "--continue_from", "run", "--hours", 1, "--out_dir", "more")
    branch = min(series("more", "lr")) - 1
    assert branch in checkpoints("run") and branch > 25 and rates[branch] == max(rates.values())
    assert_on_time_and_decayed("more", clock.now)


def test_it_ends_sooner_when_the_text_runs_out(toy, clock, capsys):
    clock.pace = lambda now: 1.0
    call("pretrain", *flags(toy), "--epochs", 0.1, "--out_dir", "run")
    rows = (toy.data / "train_00000.bin").stat().st_size // 2 // 32
    assert recorded("run")["max_steps"] == pytest.approx(rows / 40, abs=1)
    assert "the text may run out sooner" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(20))
def test_any_changes_of_pace_end_within_the_budget_at_the_end_of_a_decay(clock, seed):
    generator, progress = random.Random(seed), Progress(deadline=3600)
    recipe = toy_recipe(8, 1, int(10 ** generator.uniform(1, 5)), "muon", 1.0, most_steps=10**6)
    timer, pace, rates = time_budget.Clock(0.0), 2.0, []
    while progress.step < recipe.max_steps:
        pace = generator.uniform(1, 6) if generator.random() < 0.01 else pace
        clock.now += pace * generator.uniform(0.8, 1.2) + 100 * (progress.step == 0)  # the first compiles
        rates.append(warmup_stable_decay(progress.step, recipe))
        timer.end_update()
        progress.step += 1
        timer.set_length(recipe, progress, 0)
        recipe = current_recipe(recipe, progress)
    assert clock.now == pytest.approx(3600, rel=0.01) and rates[-1] < 0.02 and max(rates) == 1
    assert_never_rises_after_its_peak(rates)


def test_more_time_buys_a_larger_preset():
    shapes = {name: pretrain.choose_shape(pretrain.Settings(preset=name), None) for name in PRESETS}
    settings = (pretrain.Settings(hours=hours, dry_run=True, gpu="3090") for hours in (0.001, 1, 100))
    chosen = [list(PRESETS).index(preset_for_hours(one, shapes)[0]) for one in settings]
    assert 0 == chosen[0] < chosen[1] < chosen[2]


@pytest.mark.parametrize("at", [0, 10, 40])
def test_a_pause_in_a_validation_costs_only_its_length(toy, clock, at, monkeypatch):
    def paused(state, *rest):
        clock.now += 1440 * (state.model.step == at)
        return {"val_loss": 100 - state.model.step}

    clock.pace = lambda now: 25.0
    monkeypatch.setattr(running, "validate", paused)
    call("pretrain", *flags(toy), "--eval_interval", 10, "--out_dir", "run")
    assert_on_time_and_decayed("run", clock.now)


@pytest.mark.parametrize("at", [1, 2, 3, 20, 50])
def test_one_slow_update_costs_only_its_length_and_does_not_move_the_schedule(toy, clock, at):
    paces = iter([25.0] * at + [1465.0] + [25.0] * 999)
    clock.pace = lambda now: next(paces)
    call("pretrain", *flags(toy), "--out_dir", "run")
    assert_on_time_and_decayed("run", clock.now)
    rates = list(series("run", "lr").values())
    falling = [step for step, (before, now) in enumerate(pairwise(rates)) if now < before]
    assert falling == list(range(falling[0], len(rates) - 1))  # once it falls, it falls at every update
    assert falling[0] >= max(at, len(rates) / 2 - 2)


@pytest.mark.parametrize("before, decay", [(40, 5), (4, 3)])
def test_a_pause_past_the_deadline_still_leaves_a_short_decay(toy, clock, before, decay):
    paces = iter([25.0] * before + [10**5] + [25.0] * 999)
    clock.pace = lambda now: next(paces)
    call("pretrain", *flags(toy), "--out_dir", "run")
    rates = list(series("run", "lr").values())
    assert len(rates) == before + 1 + decay and rates[-1] == pytest.approx(max(rates) / decay)


def test_a_budget_that_start_up_uses_up_is_an_error_and_the_command_can_be_repeated(toy, clock, monkeypatch):
    load = pretrain.load_data

    def slowly(config):
        clock.now += 3300
        return load(config)

    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match="start-up took 0:58:20 of the 1:00:00"),
    ):
        patch.setattr(pretrain, "load_data", slowly)
        call("pretrain", *flags(toy), "--out_dir", "run")
    assert not Path("run/settings.json").exists()
    clock.now = 0.0
    call("pretrain", *flags(toy), "--out_dir", "run")
    assert_on_time_and_decayed("run", clock.now)


def test_a_length_is_announced_only_once_updates_have_been_timed(toy, clock):
    call("pretrain", *flags(toy), "--out_dir", "run")
    before, _, after = log("run").partition("at this speed the run makes about ")
    assert "step 2/? " in before and " steps" not in before and "will be read" not in before
    assert "will be read" in after and int(after.split()[0]) == pytest.approx(max(series("run", "lr")), abs=1)
