"""bf16 and fp16, in every trainer. CI also runs this file under the oldest torch that we allow."""

import json
import re
from pathlib import Path

import pytest
import torch
from faults import inject
from scripts import call
from stand_in import DEVICE, stand_in
from toys import RandomMatrices, events, series

from training import loss

pytestmark = pytest.mark.usefixtures("no_curves")
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


@each_dtype
@pytest.mark.parametrize("script", ["pretrain", "sft", "sft --lora_rank 8", "dpo"])
def test_the_memory_plan_is_made_in_16_bits(script, dtype, capsys):
    flags = f"--preset tiny --vocab_size 1001 --total_batch_size 8 --dry_run --memory_gb 24 --dtype {dtype}"
    call(*script.split(), *flags.split())
    said = capsys.readouterr().out
    assert "warning" not in said and "--batch_size 8 " in said and re.search("peak memory: .* GiB", said)


@pytest.mark.parametrize("kind", ["pretrain", "sft", "lora", "dpo"])
def test_real_updates_in_16_bits_follow_fp32(toy, kind):
    def losses(dtype):
        toy.train(kind, dtype, "--dtype", dtype, steps=4)
        assert not events(dtype, "skip")
        return series(dtype, "loss")

    expected = losses("float32")
    assert losses("bfloat16") == pytest.approx(expected, abs=0.02)
    assert losses("float16") == pytest.approx(expected, abs=0.005)


def loss_scale(run, step):
    return json.loads(Path(run, f"checkpoints/step_{step:06d}/training.json").read_bytes())["loss_scale"]


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["--resume --out_dir run", "--continue_from first --out_dir run"])
def test_a_run_that_goes_on_in_fp16_gets_a_loss_scale(toy, first, way):
    with inject(sigterm=[1]), pytest.raises(SystemExit):
        toy.train("pretrain", "run" if "resume" in way else "first", "--dtype", first, steps=4)
    call("pretrain", *way.split(), "--dtype", "float16")
    assert loss_scale("run", 4) > 1000


def test_muon_iterates_in_fp16_whatever_the_size_of_the_gradient():
    for size in (1e-9, 1.0, 1e6):  # each end is beyond fp16's range
        exact, half = (RandomMatrices(dtype, size).change() for dtype in (torch.float32, torch.float16))
        assert 0 < (half - exact).norm() < 0.01 * exact.norm()


def test_before_ampere_no_bf16_product_is_asked_for_an_fp32_result():
    with stand_in(major=7) as gpu:
        a, b = (torch.empty(16, 16, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
        loss._add_product(torch.empty(16, 16, device=DEVICE), a, b)
    assert sum(operation.flops for operation in gpu.operations) == 2 * 16**3
