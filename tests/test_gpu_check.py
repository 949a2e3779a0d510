import os
import subprocess
import sys
from pathlib import Path

from scripts import ROOT


def test_the_gpu_check_runs_every_part_at_toy_size():
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    report = Path("out/gpu-check.md").read_text("utf-8")
    assert done.returncode == 0, report
    assert all(part in report for part in (" passed", "flash_attention", "MiB, error", "x plain"))
