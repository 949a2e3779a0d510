"""Signals, kills and errors in the midst of a run."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import faults
import pytest
from faults import inject, interrupt
from scripts import ROOT, call
from toys import assert_identical, checkpoints, log, pretraining_data

import pretrain
from runtime.curves import read_metrics

pytestmark = pytest.mark.usefixtures("no_curves")
both = pytest.mark.parametrize("kind", ["pretrain", "sft"])


@both
@pytest.mark.slow
def test_sigkill_leaves_no_lock_and_a_torn_line_harms_no_other(toy, kind):
    command = toy.command(kind, "cut", "--save_interval", 4)
    assert (
        subprocess.run(faults.command({"kill": [5]}, *command), capture_output=True).returncode
        == -signal.SIGKILL
    )
    with open("cut/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    call(*command)
    assert_identical(toy.unbroken(kind), "cut")
    assert [record["step"] for record in read_metrics(Path("cut")) if record.get("event") == "resume"] == [4]


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
def test_sighup_saves_and_stops_unless_it_is_ignored(toy, handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with inject(sighup=[3]):
            toy.train("pretrain", "run")
    except SystemExit as stop:
        assert stop.code == 129 and checkpoints("run") == [0, 4] and "stopped, and saved" in log("run")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert Path("run/final").exists() == (handler == signal.SIG_IGN)


@both
def test_the_printed_command_continues_and_so_does_resume_alone(toy, kind, capsys):
    for name in ("a", "b"):
        interrupt(toy, kind, f"out/{name} 甲")
    printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert printed[:2] == ["python", f"{kind}.py"]
    call(kind, *printed[2:])
    assert not Path("out/a 甲/final").exists()
    call(kind, "--resume")
    assert_identical("out/a 甲", "out/b 甲")
    with pytest.raises(SystemExit, match="no unfinished run"):
        call(kind, "--resume")


@pytest.mark.parametrize("fault, error", [("exception", ZeroDivisionError), ("unreadable", SystemExit)])
def test_any_exception_saves_sound_state_on_the_way_out(toy, fault, error):
    with inject(**{fault: [8]}), pytest.raises(error):
        toy.train("pretrain", "run")
    assert checkpoints("run")[-1] == 8 and "The run is saved at step 8." in log("run")
    assert_identical(toy.train("pretrain", "run"), toy.unbroken("pretrain"))


def test_a_half_made_update_is_not_saved(toy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pretrain, "optimizer_step", lambda optimizers, rate: (optimizers[0].step(), 1 / 0))
        toy.train("pretrain", "run")
    assert checkpoints("run") == [0] and "No update was saved." in log("run")


def test_a_bad_held_out_id_is_found_before_training(toy):
    shard = Path(shutil.copytree(toy.data, "data"), "val_00000.bin")
    shard.write_bytes(b"\xff\xff" + shard.read_bytes()[2:])
    with pytest.raises(SystemExit, match="val_00000.bin, token 0: id 65535"):
        toy.train("pretrain", "run", "--data_dir", "data")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_stopped_by_a_bad_training_id_resumes_once_the_shard_is_repaired(toy):
    """The file is too long to be checked whole at the start."""
    shard, flags = Path("long.bin"), ["--data_dir", "long.bin", "--tokenizer", toy.base]
    shard.write_bytes(sound := (toy.data / "train_00000.bin").read_bytes() * 200)
    rows = pretraining_data(shard, tokenizer=toy.data, length=32).train
    at = 2 * (int(rows.locate(4 * 8).split("tokens ")[1].split()[0].replace(",", "")) + 5)
    shard.write_bytes(sound[:at] + b"\xff\xff" + sound[at + 2 :])
    with pytest.raises(SystemExit, match="id 65535.*saved at step 8"):
        toy.train("pretrain", "run", *flags)
    shard.write_bytes(sound)
    assert_identical(toy.train("pretrain", "run", *flags), toy.train("pretrain", "whole", *flags))


@pytest.mark.slow
def test_after_ctrl_c_a_shell_does_not_go_on_to_the_next_command(toy):
    script, *flags = map(str, toy.command("pretrain", "run", steps=10**6))
    lines = shlex.join([sys.executable, str(ROOT / f"{script}.py"), *flags]) + "\ntouch went_on"
    terminal = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(["bash", "-c", lines], stdout=subprocess.PIPE, text=True, **terminal) as shell:
        next(line for line in shell.stdout if line.startswith("step 3/"))
        os.killpg(shell.pid, signal.SIGINT)
        assert "stopped, and saved" in shell.stdout.read()
    assert shell.returncode == -signal.SIGINT and not Path("went_on").exists()
