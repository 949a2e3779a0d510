"""The plan's formula beside the real peak of whole runs. Fails if the formula is more than 10% under."""

import argparse
import contextlib
import importlib
import io
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from measure import peak_bytes

import pretrain
import runtime.plan
from cli import launch
from runtime.logger import Log
from training.devices import pick_device

MOST_UNDER = 0.1


def one(command, vocab_size):
    """Run a real script to its end, validation and saving included."""
    name, *flags = command.split()
    script, shape = importlib.import_module(name), pretrain.choose_shape

    def widened(*args):  # a model may have more embeddings than its tokenizer has pieces
        return replace(config := shape(*args), vocab_size=vocab_size or config.vocab_size)

    def event(log, step, kind, message, **_):
        if kind != "loss_scale":  # such as out of memory, or no compiling: the plan was not what ran
            sys.exit(message)

    with (
        mock.patch.object(sys, "argv", [f"{name}.py", *flags]),
        mock.patch.object(runtime.plan, "planned_peak", wraps=runtime.plan.planned_peak) as formula,
        mock.patch.object(pretrain, "choose_shape", widened),
        mock.patch.multiple(Log, event=event, draw=mock.DEFAULT),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        files = list(Path().glob("*/final/*.safetensors"))
        real = peak_bytes(lambda: launch(script.main, script.Settings), pick_device(), files)
    planned = runtime.plan.planned_peak(*formula.call_args.args)  # the last call is for the chosen plan
    if os.environ.get("RANK", "0") == "0":
        print(
            f"  plan {planned / 2**20:.1f} MiB, real {real / 2**20:.1f} MiB, error {planned / real - 1:+.1%}"
        )
        if planned < (1 - MOST_UNDER) * real:
            sys.exit(f"the plan is more than {MOST_UNDER:.0%} under the real peak")


def main(options):
    """Compiled on a GPU, as a run is by default."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
        torchrun += ["--master_port", str(probe.getsockname()[1])]
    rows, gpus, failed = options.rows, torch.cuda.device_count(), False
    common = f"--max_steps 2 --memory_gb 24 --total_batch_size {rows}"
    first, tune = f"pretrain {options.shape} {common}", f"sft --init_from base {common}"
    runs = [
        ([], f"{first} --out_dir base"),
        ([], f"{tune} --batch_size {min(8, rows // 2)}"),
        ([], f"{tune} --lora_rank 8"),
    ]
    if not options.defaults_only:
        runs += [([], f"{first} --optimizer adamw --batch_size {rows // 4}"), ([], f"{first} --recompute on")]
    if gpus > 1 or not (gpus or options.defaults_only):
        runs += [(torchrun, f"{first} --batch_size {rows // 4}"), (torchrun, f"{first} --fsdp")]
        runs += [(torchrun, f"{tune} --fsdp --batch_size 1 --recompute on")]
    with tempfile.TemporaryDirectory() as folder:
        for number, (launcher, command) in enumerate(runs):
            print("2 ranks: " * bool(launcher) + command.replace(f" {common}", ""), flush=True)
            command += f" --out_dir run{number}" * bool(number)
            program = [
                sys.executable,
                *launcher,
                __file__,
                f"--one={command}",
                f"--vocab_size={options.vocab_size}",
            ]
            environment = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "32768"} if launcher else {})
            failed |= bool(subprocess.run(program, env=environment, cwd=folder).returncode)
    sys.exit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", help="a script and its flags, in place of the usual cases")
    parser.add_argument("--shape", default="--dim 256 --n_layers 6 --max_seq_len 256")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--vocab_size", type=int, default=0, help="the sample's if left out")
    parser.add_argument("--defaults_only", action="store_true", help="no AdamW or gradient checkpointing")
    options = parser.parse_args()
    one(options.one, options.vocab_size) if options.one else main(options)
