"""Real processes on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import faults
import pytest
from faults import inject
from processes import LOOPBACK, free_port, ranks, two_ranks_print
from toys import assert_identical, assert_same_up_to_rounding, checkpoints, events, metrics, series

pytestmark = pytest.mark.usefixtures("no_curves")


def test_torchrun_with_ddp_gives_one_processes_result_and_one_log(toy):
    flags = [
        "--total_batch_size",
        7,
        "--batch_size",
        3,
    ]  # 3 + 1 rows on one rank; 3 and a filler on the other
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    command = launcher + faults.command({}, *toy.command("sft", "two", *flags))[1:]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert_same_up_to_rounding(one := toy.train("sft", "one", *flags), "two")
    assert len(metrics("two")) == len(metrics(one)) and done.stdout.count("step 1/12") == 1


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("pretrain", ["--optimizer", "adamw", "--total_batch_size", 1]),  # a rank with no target
        ("sft", ["--total_batch_size", 5, "--batch_size", 2, "--recompute", "on", "--eval_interval", 5]),
        ("lora", []),
    ],
)
@pytest.mark.slow
def test_fsdp_gives_one_processes_result(toy, kind, flags):
    assert ranks(toy.command(kind, "two", "--fsdp", *flags))[0] == [0, 0]
    assert_same_up_to_rounding(toy.train(kind, "one", *flags), "two")


@pytest.mark.slow
def test_a_run_moves_from_two_ranks_to_one_and_back(toy):
    assert ranks(toy.command("pretrain", "moved", "--fsdp"), sigterm=[2], only_rank=1)[0] == [143, 143]
    with inject(sigterm=[5]), pytest.raises(SystemExit):
        toy.train("pretrain", "moved")
    assert ranks(toy.command("pretrain", "moved", "--fsdp"), sigterm=[8])[0] == [143, 143]
    assert ranks(toy.command("pretrain", "moved", "--batch_size", 1))[0] == [0, 0]
    assert [event["step"] for event in events("moved", "resume")] == [3, 6, 9]
    assert_same_up_to_rounding(toy.train("pretrain", "one"), "moved")


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit(toy):
    """Sums over two ranks come out the same in any order, so it takes three to tell."""
    assert ranks(toy.command("pretrain", "whole", "--save_interval", 2, steps=4), count=3)[0] == [0] * 3
    shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("final", "step_000004"))
    assert ranks(toy.command("pretrain", "cut", steps=4), count=3)[0] == [0] * 3
    assert events("cut", "resume")[0]["step"] == 2
    assert_identical("whole", "cut")


@pytest.mark.parametrize("flags", [["--batch_size", 1], ["--fsdp"]])
@pytest.mark.slow
def test_ranks_skip_and_roll_back_together(toy, flags):
    where = {"nan_output": [2, 9, 10, 11, 12]}
    flags = [*flags, "--save_interval", 5]
    assert ranks(toy.command("pretrain", "two", *flags, steps=15), **where, only_rank=1)[0] == [0, 0]
    with inject(**where):
        one = toy.train("pretrain", "one", *flags, steps=15)
    assert [event["to_step"] for event in events("two", "rollback")] == [7]  # saved before the decay
    assert '"model.layers.1.self_attn"' in Path("two/nonfinite.json").read_text("utf-8")
    assert_same_up_to_rounding(one, "two")


@pytest.mark.slow
def test_when_one_rank_dies_the_other_ends(toy):
    command = toy.command("pretrain", "run", "--save_interval", 2)
    statuses, errors = ranks(command, start="spawn", kill=[5], only_rank=1)
    assert statuses == [1, -9] and "lost the others" in errors[0]
    assert checkpoints("run") == [0, 2, 4] and max(series("run", "loss")) == 5


@pytest.mark.slow
def test_out_of_memory_on_one_rank_stops_all_and_names_the_setting(toy):
    statuses, errors = ranks(toy.command("pretrain", "run"), start="spawn", oom_backward=[3], only_rank=1)
    assert statuses == [1, 1] and "--resume --batch_size 1" in errors[1]


SYNC_CHECK = """
import sys, torch, torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from toys import *
from training.distributed import all_gather, process_group
with process_group("cpu"):
    state, syncs = toy_state(length=208, batch_size=1, optimizer="muon"), []
    count_sync = lambda _, bucket: syncs.append(1) or allreduce_hook(None, bucket)
    state.forward.register_comm_hook(None, count_sync)
    rows = AnswerRows([2, 0, 200, 0, 7, 0, 150, 0], 208)
    for update in range(1, 4):
        assert one_update(state, rows, 0, 0.01).finite and len(syncs) == update
        torch.testing.assert_close(*all_gather(state.model.state_dict()), rtol=0, atol=0)
    print("identical")
"""


@pytest.mark.slow
def test_ddp_syncs_once_per_update_and_ranks_hold_identical_weights():
    assert two_ranks_print(SYNC_CHECK) == [b"identical"] * 2


OBJECTIVE_CHECK = """
import torch
from plain_autograd import check_against_plain_autograd
from training.distributed import process_group
with process_group("cpu"):
    for dtype in (torch.float32, torch.float16):
        check_against_plain_autograd(dtype)
        state, seen = check_against_plain_autograd(dtype, sharded=True), []
        block = state.model.model.layers[0]
        for module in (block.mlp.up_proj, block.input_layernorm):
            module.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
        block.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            state.model(torch.arange(5)[None])
        assert seen == [torch.float32, dtype, torch.float32], seen  # a norm, a matrix, the residual stream
    print("identical")
"""


@pytest.mark.slow
def test_an_added_term_has_autograds_gradient_on_two_ranks_and_fsdp_gathers_16_bits():
    assert two_ranks_print(OBJECTIVE_CHECK) == [b"identical"] * 2


@pytest.mark.slow
def test_data_that_fails_one_rank_is_saved_from_by_all(toy):
    statuses, errors = ranks(
        toy.command("pretrain", "run", "--fsdp"), start="spawn", unreadable=[3], only_rank=1
    )
    assert statuses == [1, 1] and "saved at step 3" in errors[0] and checkpoints("run") == [0, 3]
