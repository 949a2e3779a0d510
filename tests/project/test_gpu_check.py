import os
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import ROOT

pytestmark = pytest.mark.slow


def gpu_check(*parts):
    """Its exit status and its report. Modules in the working directory come before installed ones."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path.cwd())}
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", *parts]
    done = subprocess.run(command, capture_output=True, env=environment)
    return done.returncode, Path("out/gpu-check.md").read_text("utf-8")


def test_the_gpu_check_runs_every_part_at_toy_size_without_transformers():
    Path("sitecustomize.py").write_text("import sys\nsys.modules['transformers'] = None")
    status, report = gpu_check()
    assert status == 0, report
    parts = (" passed", "flash_attention", "worst gradient", "x plain", "generation", "x mask", "tokens, ")
    assert all(part in report for part in parts) and report.count("MiB, error") == 3
    assert "ours, --int8" in report and report.count(": ok, ") == 6


def test_the_memory_part_fails_when_the_formula_is_too_low():
    Path("sitecustomize.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import runtime.plan as plan\n"
        "plan.planned_peak = lambda *args, formula=plan.planned_peak: formula(*args) // 2"
    )
    status, report = gpu_check("memory")
    assert status == 1 and "memory: FAILED" in report and report.count("more than 10% under") == 3
