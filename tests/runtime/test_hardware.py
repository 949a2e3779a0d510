"""Choosing a device and a precision, and how much of its memory to count on."""

import importlib
import re
import shutil
from pathlib import Path

import pytest
import torch
from scripts import ROOT
from toys import CPU, run_config, toy_config, toy_data, toy_recipe, toy_state

import pretrain
from cli import UserError
from runtime import nan_guard
from runtime.plan import choose_plan
from runtime.progress import Progress
from training import devices
from training.config import Plan

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    """Call it to say what torch and the driver report."""

    def set_up(built=True, available=True, capability=(8, 6), smi=True):
        cuda = {
            "device_count": lambda: int(built),
            "is_available": lambda: built and available,
            "get_device_capability": lambda device: capability,
            "get_device_name": lambda device: "Tesla V100" if capability == (7, 0) else "another",
            "get_arch_list": lambda: CUDA_13,
        }
        for name, function in cuda.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if built else None)
        monkeypatch.setattr(shutil, "which", lambda name: name if smi else None)

    devices._warn_once.cache_clear()
    return set_up


@pytest.mark.parametrize(
    "reports, message",
    [
        ({"built": False}, "is a CPU build.*Install a CUDA build"),
        ({"available": False}, "CUDA 13.0.*does not support.*Update the driver.*pip install torch==2.9.1"),
        ({"capability": (7, 0)}, r"no kernels for the Tesla V100 \(sm_70\).*pip install torch==2.9.1"),
        ({"capability": (6, 1)}, r"\(sm_61\).*Look for a build"),  # which torch 2.9 lacks too
    ],
)
def test_an_unusable_gpu_is_named_with_its_cure(reports, message, machine, capsys, monkeypatch):
    machine(**reports)
    assert devices.pick_device("auto") == devices.pick_device("auto") == CPU
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.match(f"warning: running on the CPU.*{message}", warning)
    with pytest.raises(UserError, match=message):
        devices.pick_device("cuda")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("gpu_check").main()


@pytest.mark.parametrize(
    "reports, kind",
    [
        ({"capability": (8, 9)}, "cuda"),  # runs sm_86's kernels
        ({"capability": (13, 0)}, "cuda"),  # compiles the PTX
        ({"built": False, "smi": False}, "cpu"),
    ],
)
def test_a_usable_gpu_or_none_at_all_gets_no_warning(reports, kind, machine, capsys):
    machine(**reports)
    assert devices.pick_device("auto").type == kind
    assert not capsys.readouterr().err


@pytest.mark.parametrize("capability, advice", [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_bf16_is_advised_only_on_a_gpu_that_has_it(capability, advice, machine):
    diverged = toy_state()
    diverged.plan = Plan(torch.device("cuda"), torch.float16, 1)
    machine(capability=capability)
    verdict = nan_guard.out_of_tries(diverged, Progress(rollbacks=99), "NaN")
    assert re.findall(r"--dtype (\w+)", verdict) == [advice]


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_auto_dtype_goes_by_compute_capability(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.pick_dtype("auto", torch.device("cuda")) == dtype
    assert devices.pick_dtype("auto", torch.device("cpu")) == torch.float32


@pytest.fixture
def gpu_of_24_gib(monkeypatch):
    """With 6 GiB of it in this process's own tensors, such as a teacher's."""
    fractions = [1.0]
    reports = {
        "mem_get_info": lambda device: (17 * devices.GIB, 24 * devices.GIB),
        "memory_reserved": lambda device: 7 * devices.GIB,
        "memory_allocated": lambda device: 6 * devices.GIB,
        "get_per_process_memory_fraction": lambda device: fractions[-1],
        "set_per_process_memory_fraction": lambda fraction, device: fractions.append(fraction),
        "get_device_capability": lambda device: (8, 9),
        "get_device_name": lambda device: "NVIDIA GeForce RTX 4090",
    }
    for name, function in reports.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("runtime.hardware.pick_device", lambda name: torch.device("cuda", 0))
    return fractions


@pytest.mark.parametrize("memory_gb, usable", [(None, "14.0"), (12, "4.00")])
def test_tensors_already_on_the_gpu_do_not_count_as_free(gpu_of_24_gib, memory_gb, usable):
    config = run_config(toy_config(), toy_recipe(32, 4, 1, "muon", 1.0), memory_gb=memory_gb)
    plan = choose_plan(config, toy_data())
    assert plan.summary[-1].endswith(f"{usable} GiB usable)")


@pytest.mark.parametrize("own_cap, cap", [(1.0, 0.97), (0.5, 0.5)])
def test_a_run_may_not_spill_out_of_the_gpus_memory(gpu_of_24_gib, own_cap, cap):
    gpu_of_24_gib[0] = own_cap
    with devices.cap_memory(torch.device("cuda", 0)):
        assert gpu_of_24_gib[-1] == pytest.approx(cap)
    assert gpu_of_24_gib[-1] == own_cap


def test_a_gpu_that_torch_cannot_use_refuses_real_data_unless_the_cpu_is_asked_for(toy, machine, no_curves):
    machine(built=False)
    with pytest.raises(SystemExit, match="Install a CUDA build.*--device cpu"):
        toy.train("pretrain", "run", "--device", "auto")
    assert not Path("run").exists() and (toy.train("pretrain", "run", steps=1) / "final").exists()
    assert (pretrain.main(pretrain.Settings(dim=32, n_layers=1, max_steps=1)) / "final").exists()


@pytest.mark.parametrize(
    "flags, varlen",
    [
        ({"gpu": "3090"}, True),
        ({"gpu": "T4"}, False),
        ({"gpu": "3090", "dtype": "float32"}, False),
        ({}, False),
    ],
)
def test_varlen_attn_is_used_only_where_flash_attention_runs(flags, varlen):
    config = run_config(toy_config(), toy_recipe(32, 4, 1, "muon", 1.0), dry_run=True, device="cpu", **flags)
    assert choose_plan(config, toy_data(packed=True)).varlen == (varlen and torch.__version__ >= "2.10")
