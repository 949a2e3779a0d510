"""The memory plan: its table for large models (`table`), and its error against real runs (`real`)."""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from unittest import mock

import torch
from measure import ROOT, peak_bytes
from plain import PEERS
from sweep import trial
from torch._subclasses.fake_tensor import FakeTensorMode

from model import PRESETS, ModelConfig
from training import fit
from training.devices import GIB, pick_device
from training.memory import _Tracker

CARD = "--dry_run --memory_gb 24 --dtype bfloat16 --max_seq_len 512"
BASE = "--preset base --vocab_size 64793 --batch_size 32 --total_batch_size 32"
TABLE = [
    f"pretrain {BASE} --recompute off",
    f"sft {BASE} --recompute off",
    f"pretrain {BASE} --recompute on",
    f"sft {BASE} --recompute on",
    "pretrain --preset 1b",
    "sft --preset 7b --lora_rank 16 --batch_size 1 --recompute on",
    "pretrain --preset 7b --fsdp --world_size 8 --batch_size 1 --recompute on",
    "sft --preset 7b",
]


def plain_peak():
    """The plain recipe's forward and backward pass at BASE, traced as the plan is, with AdamW's state."""
    with FakeTensorMode():
        model, loss_of = PEERS["plain"](ModelConfig(vocab_size=64793, **PRESETS["base"]))
        weights, ids = list(model.parameters()), torch.zeros(32, 512, dtype=torch.int64)
        with _Tracker(weights) as passes:
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, ids, ids)
            loss.backward()
    return 3 * sum(weight.nbytes for weight in weights) + passes.peak


def table():
    print(f"the plain recipe, {BASE} -> peak memory: {plain_peak() / GIB:.1f} GiB")
    for command in TABLE:
        script, *flags = f"{command} {CARD}".split()
        done = subprocess.run([sys.executable, ROOT / f"{script}.py", *flags], capture_output=True, text=True)
        print(command, "->", *re.findall(r"--batch_size.*|peak memory.*", done.stdout), done.stderr.strip())


def one(command):
    """Run a real script to its end, validation and saving included, and print its plan beside its peak."""
    device, plans, describe = pick_device(), [], fit._describe
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, 24 * GIB / torch.cuda.mem_get_info()[1]))

    def spy(memory, *rest):
        plans.append(memory.peak)
        return describe(memory, *rest)

    with mock.patch.object(fit, "_describe", spy), mock.patch("training.step._VALIDATION_TOKENS", 4096):
        real = peak_bytes(lambda: trial(command), device)
    if os.environ.get("RANK", "0") == "0":
        print(
            f"plan {plans[-1] / 2**20:8.1f} MiB, real {real / 2**20:8.1f} MiB,",
            f"error {plans[-1] / real - 1:+.1%}",
        )


def real(shape, rows):
    cards = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
        torchrun += ["--master_port", str(probe.getsockname()[1])]
        probe.close()
        common = f"--max_steps 2 --memory_gb 24 --compile off --total_batch_size {rows}"
        pretrain, sft = f"pretrain {shape} {common}", f"sft --init_from base {common}"
        for launcher, command in [
            ([], f"{pretrain} --out_dir base"),
            ([], f"{pretrain} --optimizer adamw --batch_size {rows // 4}"),
            ([], f"{pretrain} --recompute on"),
            ([], f"{sft} --batch_size {rows // 2}"),
            ([], f"{sft} --lora_rank 8"),
            (torchrun, f"{pretrain} --batch_size {rows // 4} --out_dir ddp"),
            (torchrun, f"{pretrain} --fsdp --out_dir sharded"),
            (torchrun, f"{sft} --fsdp --batch_size 1 --recompute on --out_dir sharded_sft"),
        ]:
            if launcher and (cards == 1 or rows < 8):
                continue
            done = subprocess.run(
                [sys.executable, *launcher, __file__, "one", command],
                env=os.environ | ({"MALLOC_MMAP_THRESHOLD_": "32768"} if launcher else {}),
                cwd=folder,
                capture_output=True,
                text=True,
            )
            label = ("2 ranks: " if launcher else "") + re.sub(
                r" --out_dir \w+", "", command.replace(f" {common}", "")
            )
            print(done.stdout.strip() or f"FAILED {done.stderr[-600:]}", " ", label, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table", "real", "one"])
    parser.add_argument("command", nargs="?")
    parser.add_argument("--shape", default="--dim 256 --n_layers 6 --max_seq_len 256")
    parser.add_argument("--rows", type=int, default=8)
    options = parser.parse_args()
    {"table": table, "one": lambda: one(options.command), "real": lambda: real(options.shape, options.rows)}[
        options.part
    ]()
