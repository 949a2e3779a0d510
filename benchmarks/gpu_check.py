"""Everything that needs a card, in one report: out/gpu-check.md. Without a card, the same at toy size."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import ROOT

from model import PRESETS, Llama, ModelConfig
from training.devices import pick_device, pick_dtype


def kernels():
    device, shape = pick_device(), PRESETS["base" if torch.cuda.is_available() else "tiny"]
    model = Llama(ModelConfig(vocab_size=512, **shape | {"num_hidden_layers": 1})).to(device)
    ids, dtype = torch.arange(512, device=device)[None], pick_dtype("auto", device)
    for name, positions in (("pretraining", None), ("packed rows", ids % 100)):
        with torch.profiler.profile() as profile, torch.autocast(device.type, dtype, dtype != torch.float32):
            model(ids, positions)
        print(
            name,
            sorted({event.key for event in profile.key_averages() if "_scaled_dot_product" in event.key}),
        )


def main():
    card, here = torch.cuda.is_available(), ROOT / "benchmarks"
    toy = [] if card else ["--preset", "tiny", "--vocab_size", "512", "--rows", "1", "--repeats", "1"]
    shape = "--preset base" if card else "--dim 64 --n_layers 2 --max_seq_len 64"
    parts = {  # the limits, in seconds, add up to less than 8 minutes
        "Tests": (75, ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/test_device.py"]),
        "Attention kernels": (20, [__file__, "kernels"]),
        "Memory plan against real peaks": (
            170,
            [here / "memory.py", "real", f"--shape={shape}", "--rows", "32" if card else "4"],
        ),
        "Speed, eager": (50, [here / "speed.py", "pretraining", *toy]),
    }
    if card:
        parts["Speed, compiled"] = (155, [here / "speed.py", "pretraining", "--compile"])
    lines = [f"# {torch.cuda.get_device_name() if card else 'CPU, at toy size'}, torch {torch.__version__}"]
    failed, report = [], Path("out/gpu-check.md")
    report.parent.mkdir(exist_ok=True)
    for title, (limit, command) in parts.items():
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
            options = {
                "cwd": folder,
                "env": os.environ | {"PYTHONUNBUFFERED": "1"},
                "stdout": output,
                "stderr": output,
            }
            try:
                status = subprocess.run(
                    [sys.executable, *command], timeout=limit if card else None, **options
                ).returncode
            except subprocess.TimeoutExpired:
                status = "out of time"
            output.seek(0)
            text = output.read().strip()
        failed += [title] * bool(status or "FAILED" in text)
        verdict = f"FAILED ({status})" if title in failed else "ran"
        lines += [f"## {title}: {verdict}, {time.monotonic() - start:.0f} s", f"```\n{text}\n```"]
        report.write_text("\n\n".join(lines) + "\n", "utf-8")
        print(*lines[-2:], sep="\n", flush=True)
    print(f"wrote {report}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    kernels() if sys.argv[1:] == ["kernels"] else main()
