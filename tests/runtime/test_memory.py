"""The plan's logic. benchmarks/memory.py compares its figures with real peaks."""

import os
import re

import pytest
import torch
from faults import inject
from scripts import call
from toys import assert_same_up_to_rounding, events, log, run_config, toy_config, toy_data, toy_recipe

from model import SwiGLU
from runtime.plan import choose_plan

pytestmark = pytest.mark.usefixtures("no_curves")
CARD = ["--dry_run", "--memory_gb", 24, "--dtype", "bfloat16", "--max_seq_len", 512]
SMALL = ["--dry_run", "--preset", "tiny", "--vocab_size", 1000, "--total_batch_size", 64]
SMALL += ["--max_seq_len", 256, "--tie_embeddings", "on"]


def planned(capsys):
    out = capsys.readouterr().out
    size, recompute = re.findall(r"--batch_size (\d+) --recompute (\w+)", out)[-1]
    return float(re.findall(r"^peak memory: ([\d.]+) GiB", out, re.M)[-1]), int(size), recompute


@pytest.mark.parametrize("script, recompute, most", [("sft", "off", 15), ("pretrain", "on", 5)])
def test_base_at_batch_32_fits_and_a_dry_run_writes_nothing(script, recompute, most, capsys):
    shape = ["--preset", "base", "--vocab_size", 64793, "--batch_size", 32, "--total_batch_size", 32]
    call(script, *CARD, *shape, "--recompute", recompute)
    peak, *choice = planned(capsys)
    assert most / 2 < peak <= most and choice == [32, recompute] and not os.listdir()


def test_what_cannot_fit_names_lora_and_gpus():
    with pytest.raises(SystemExit, match=r"does not fit.*--lora_rank 16.*8 such GPUs.*--fsdp"):
        call("sft", *CARD, "--preset", "7b")


def test_the_formula_refuses_nothing(toy, capsys):
    call("pretrain", *SMALL, "--memory_gb", 0.2, "--batch_size", 64, "--recompute", "off")
    assert "this may not fit" in capsys.readouterr().out
    said = log(toy.train("pretrain", "run", "--memory_gb", 0.002, "--recompute", "off", steps=1))
    assert "this may not fit" in said and re.search(r"measured peak: [\d.]+ GiB", said) and "finished" in said


def test_the_micro_batch_shrinks_with_memory_and_recomputation_comes_last(capsys):
    choices = []
    for capacity in (24, 0.2, 0.022):
        call("pretrain", *SMALL, "--memory_gb", capacity)
        peak, *choice = planned(capsys)
        assert peak <= capacity * 20 / 24 + 0.001
        choices.append(choice)
    assert (
        choices[0] == [64, "off"]
        and 1 < choices[1][0] < 64
        and [choices[1][1], choices[2][1]] == ["off", "on"]
    )


def test_a_forks_weights_are_counted(monkeypatch):
    build = SwiGLU.__init__

    def with_a_table(self, config):
        build(self, config)
        self.table = torch.nn.Parameter(torch.empty(2**15, 2**15))

    monkeypatch.setattr(SwiGLU, "__init__", with_a_table)
    with pytest.raises(SystemExit, match="does not fit.*alone take 48.0 GiB"):
        call("pretrain", *SMALL, "--memory_gb", 24)


@pytest.mark.parametrize("kind", ["pretrain", "sft"])
@pytest.mark.parametrize("fault", ["oom_forward", "oom_backward"])
def test_running_out_of_memory_leaves_the_result_unchanged(toy, kind, fault):
    with inject(**{fault: [3, 3, 7]}):
        tight = toy.train(kind, "tight")
    messages = [event["message"] for event in events(tight, "out_of_memory")]
    assert "--batch_size 2" in messages[0] and "--batch_size 1 --recompute on" in messages[2]
    assert_same_up_to_rounding(tight, toy.unbroken(kind))


def test_running_out_of_memory_with_nothing_left_to_try_is_a_clear_error(toy):
    with inject(oom_forward=[1] * 9), pytest.raises(SystemExit, match="out of memory at --batch_size 1"):
        toy.train("pretrain", "run")


@pytest.mark.parametrize(
    "rows, fits, typed, chosen",
    [(32, 32, None, 32), (32, 13, None, 8), (60, 9, None, 6), (31, 13, None, 11), (32, 13, 11, 11)],
)
def test_micro_batches_are_equal_if_we_choose_and_a_near_divisor_exists(
    rows, fits, typed, chosen, monkeypatch
):
    monkeypatch.setattr(
        "runtime.plan.planned_peak", lambda config, plan, *_: 2**40 * (plan.batch_size > fits)
    )
    config = run_config(
        toy_config(), toy_recipe(32, rows, 10, "muon", 1e-2), dry_run=True, memory_gb=24, batch_size=typed
    )
    plan = choose_plan(config, toy_data())
    assert plan.batch_size == chosen


def test_running_out_of_memory_before_the_first_update_is_survived_too(toy, monkeypatch):
    forward = SwiGLU.forward

    def cramped(self, x):
        if len(x) > 1:
            raise torch.OutOfMemoryError("injected")
        return forward(self, x)

    roomy = toy.unbroken("sft")
    monkeypatch.setattr(SwiGLU, "forward", cramped)
    assert_same_up_to_rounding(toy.train("sft", "tight", "--batch_size", 4), roomy)
