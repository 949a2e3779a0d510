"""Two ways to run a script: in this process (quick), or as a user does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cli

ROOT = Path(__file__).resolve().parents[2]


def call(script, *args):
    """Run `script` ("sft") here. A user's error raises SystemExit("error: ...")."""
    module = importlib.import_module(script)
    with mock.patch.object(sys, "argv", [f"{script}.py", *map(str, args)]):
        cli.launch(module.main, module.Settings)


def spawn(script, *args, env=None, **options):
    command = [sys.executable, str(ROOT / f"{script}.py"), *map(str, args)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=environment, timeout=300, **options
    )
