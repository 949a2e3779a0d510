"""Check the default path on this machine's GPU, and write out/gpu-check.md. Without a GPU, at toy size."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from measure import ROOT

from training.devices import unusable_gpu

_MOST_SECONDS = 1800  # for a part: only a hang takes so long


def commands(gpu, nanochat):
    """Each runs in a process of its own, and fails by its exit status."""
    here = ROOT / "benchmarks"
    if gpu:
        size = "--preset base --vocab_size 32000"
        numerics = ""
        speed = "--length 1024 --rows 128 --passes 8"
        memory = "'--shape=--preset base --max_seq_len 1024' --rows 32 --vocab_size 32000"
        race = "--sizes 512x8 --head_dim 64 --length 1024 --rows 32 --tokens 3e7 --scales 1"  # `small`
    else:
        size = "--preset tiny --vocab_size 2001"
        numerics = "--length 32 --backend eager"
        speed = "--length 32 --rows 2 --repeats 1"
        memory = "'--shape=--dim 64 --n_layers 2 --max_seq_len 32' --rows 4 --vocab_size 5001"
        race = "--sizes 32x1 --length 32 --rows 4 --tokens 2560 --scales 1 --source 0.2 512 --eager"
    rival = ["--nanochat", nanochat.resolve()] if nanochat else []
    return {
        "tests": ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/training/test_device.py"],
        "numerics": [here / "numerics.py", *shlex.split(f"{size} {numerics}")],
        "memory": [here / "memory.py", "--defaults_only", *shlex.split(memory)],
        "speed": [
            here / "speed.py",
            "defaults",
            "generation",
            *shlex.split(f"{size} {speed}"),
            *rival,
            "--peers",
        ],
        "packed": [here / "speed.py", "packed", *shlex.split(f"{size} {speed}")],
        "race": [here / "time_to_loss.py", *shlex.split(race), *rival],
    }


def run(command, write):
    """Hand on its output line by line, and return its exit status."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, *command], cwd=folder, env=environment, **output) as process,
    ):
        watchdog = threading.Timer(_MOST_SECONDS, process.kill)
        watchdog.start()
        try:
            for line in process.stdout:
                write(line.rstrip())
        finally:
            watchdog.cancel()
    return process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="tests, numerics, memory, speed, packed or race; all if left out"
    )
    parser.add_argument("--nanochat", type=Path, help="a checkout of karpathy/nanochat, to time beside ours")
    options = parser.parse_args()
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and (fault := unusable_gpu(0)):
        sys.exit(f"error: {fault}")
    if options.nanochat and not (options.nanochat / "nanochat" / "gpt.py").exists():
        parser.error(f"{options.nanochat} has no nanochat/gpt.py. Name the top folder of the checkout.")
    gpu = torch.cuda.is_available()
    parts = commands(gpu, options.nanochat)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not a part. Use {', '.join(parts)}.")
    device = torch.cuda.get_device_name() if gpu else "No GPU was found: the CPU, at toy size"
    failed = []
    report = Path("out/gpu-check.md")
    report.parent.mkdir(exist_ok=True)
    with report.open("w", encoding="utf-8") as file:

        def write(line):
            for stream in (file, sys.stdout):
                print(line, file=stream, flush=True)

        write(f"# {device}, torch {torch.__version__}")
        for name in options.parts or parts:
            start = time.monotonic()
            write(f"\n## {name}\n\n```")
            status = run(parts[name], write)
            if status:
                failed.append(name)
            verdict = f"FAILED ({status})" if status else "ok"
            write(f"```\n\n{name}: {verdict}, {time.monotonic() - start:.0f} s")
    print(f"wrote {report}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
