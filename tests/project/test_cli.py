import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import ROOT

from cli import UserError, import_extra, notice

PROGRAM = """
import dataclasses, os, pathlib, signal, sys, cli
@dataclasses.dataclass
class Settings:
    signal: int = 0
def main(settings):
    try:
        print("x" * 100_000)
        cli.notice("y")
        if settings.signal:
            os.kill(os.getpid(), settings.signal)
    finally:
        pathlib.Path("unwound").touch()
cli.launch(main, Settings)
"""


def run(*flags, **options):
    command = [sys.executable, "-c", PROGRAM, *map(str, flags)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options).returncode


def test_a_closed_pipe_does_not_end_a_job():
    reading, writing = os.pipe()
    os.close(reading)
    assert run(stdout=writing, stderr=writing) == 0
    os.close(writing)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_lets_a_job_clear_up_and_then_ends_it(number):
    default = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL), "capture_output": True}
    assert run("--signal", int(number), **default) == -number and Path("unwound").exists()


def test_an_ignored_sighup_stays_ignored():
    nohup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN), "capture_output": True}
    assert run("--signal", int(signal.SIGHUP), **nohup) == 0


def test_escape_bytes_are_shown_escaped(capsys):
    notice("a\x1b[2J\x9b\r字\n\tb")
    assert capsys.readouterr().err == "a\\x1b[2J\\x9b\\r字\n\tb\n"


def test_an_extra_that_is_absent_is_told_from_one_that_does_not_suit_this_torch(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "too_new.py").write_text("from os import something_newer")
    with pytest.raises(UserError, match="Run: pip install absent"):
        import_extra("absent.part", "int8")
    with pytest.raises(UserError, match="too_new is installed, but does not load.*something_newer"):
        import_extra("too_new", "int8")
