"""What Apple's GPU needs, without one."""

from functools import partial

import numpy as np
import pytest
import torch
from stand_in import DEVICE, stand_in
from toys import CPU, AnswerRows, accumulate, run_config, started, toy_config, toy_data, toy_recipe, toy_state

import dpo
import pretrain
import sft
from cli import UserError
from corpus.packing import PairRow
from runtime.memory import count_memory, planned_peak
from runtime.plan import choose_plan
from training import devices, step
from training.batches import collate
from training.config import Plan
from training.loss import CHUNKING
from training.pairs import collate_pairs

MPS = torch.device("mps")
ANSWERS, POSITIONS = np.indices((2, 32))
PAIR = PairRow(0 * POSITIONS, 0 * POSITIONS, POSITIONS, ANSWERS, np.arange(1), np.zeros((1, 2)))
SCRIPTS = {  # the step, a micro-batch and any adapters' rank
    "pretrain": (pretrain.forward_backward, collate([toy_data().train[0]] * 2), None),
    "sft": (sft.forward_backward, collate([toy_data(packed=True).train[0]] * 2), 4),
    "dpo": (partial(dpo.forward_backward, beta=0.1), collate_pairs([PAIR] * 2), None),
}


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: major <= 15)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * devices.GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)


def test_it_is_taken_only_on_request_and_planned_for(mac):
    assert devices.pick_device("auto").type != "mps"
    config = run_config(toy_config(), toy_recipe(32, 8, 10, "muon", 1e-2), device="mps")
    plan = choose_plan(config, toy_data())
    assert plan == Plan(MPS, torch.float32, 8) and plan.summary[-1].endswith("(of 10.0 GiB usable)")


@pytest.mark.parametrize("lacking", ["is_available", "is_macos_or_newer", "one process"])
def test_what_it_lacks_is_named(lacking, mac, monkeypatch):
    if lacking == "one process":
        monkeypatch.setenv("WORLD_SIZE", "2")
    else:
        monkeypatch.setattr(torch.backends.mps, lacking, lambda *_: False)
    with pytest.raises(UserError, match=lacking if lacking == "one process" else "macOS 15"):
        devices.pick_device("mps")


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_update_needs_no_float64_foreach_kernel_or_strided_output_on_the_device(script, monkeypatch):
    forward_backward, batch, lora_rank = SCRIPTS[script]
    config = run_config(toy_config(), toy_recipe(32, 2, 10, "muon", 1e-2), lora_rank=lora_rank)
    with stand_in() as gpu, monkeypatch.context() as patch:
        patch.setattr("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", list)
        state = started(config, Plan(DEVICE, torch.float32, 2))
        step.run_passes(state, [batch], 0, forward_backward)
        step.optimizer_step(state.optimizers, 1e-2)
    dtypes = {dtype for operation in gpu.operations for _, dtype in operation.outputs}
    assert torch.float32 in dtypes and torch.float64 not in dtypes
    assert devices.widest_float(MPS) == devices.widest_float(DEVICE)
    assert not {MPS.type, DEVICE.type} & CHUNKING.keys()  # so both take CUDA's


def test_the_plan_counts_the_attention_scores_that_it_keeps():
    shape, length = toy_config(), 512
    config = run_config(shape, toy_recipe(length, 1, 10, "muon", 1e-2))
    plans = [Plan(device, torch.float32, 1) for device in (CPU, MPS)]
    fused, plain = (planned_peak(config, plan, count_memory(config, plan), False) for plan in plans)
    assert plain - fused > 4 * shape.num_hidden_layers * shape.num_attention_heads * length**2


def test_its_way_of_running_out_of_memory_is_recognised():
    def cramped(model, batch, scale):
        if len(batch.inputs) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")
        return sft.forward_backward(model, batch, scale)

    result = accumulate(state := toy_state(), AnswerRows([5]), 0, cramped)
    assert result.finite and [event for event, _ in state.events] == ["out_of_memory"] * 2
