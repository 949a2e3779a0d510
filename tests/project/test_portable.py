"""What differs between systems. These run on any, and `.ci/windows` runs them with Windows' Python."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from scripts import ROOT, call, spawn
from toys import SHAPE, assert_identical, checkpoints, events

import cli
import storage
from saved_models.weights import write_lora_base

WINDOWS = sys.platform == "win32"
pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.slow
def test_chinese_text_becomes_an_answer_through_a_kill(tmp_path, monkeypatch):
    (tmp_path / "我的 项目/语料").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "我的 项目")
    lines = (ROOT / "data/sample/text.jsonl").read_text("utf-8").splitlines()
    chinese = [text for line in lines if not (text := json.loads(line)["text"]).isascii()]
    Path("语料/羊驼.txt").write_text("<|endoftext|>".join(chinese), "utf-8-sig", newline="\r\n")
    Path("数据").mkdir()
    call("data_process", "语料/*.txt", "--out_dir", "数据", "--vocab_size", 1024)

    flags = ["--data_dir", "数据", *SHAPE, "--max_steps", 30, "--total_batch_size", 4, "--save_interval", 5]
    flags = [*map(str, flags), "--device", "cpu", "--out_dir"]
    call("pretrain", *flags, "完整")
    hang = "import runpy, time, runtime.run as r; save = r.Run.save_if_due\n"
    hang += "r.Run.save_if_due = lambda run: (save(run), run.step == 12 and time.sleep(600))\n"
    hang += "runpy.run_module('pretrain', run_name='__main__')"
    command = [sys.executable, "-c", hang, *flags, "中断 了"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as live:
        try:
            while not Path("中断 了/checkpoints/step_000010").exists():
                assert live.poll() is None
                time.sleep(0.1)
            with pytest.raises(SystemExit, match="in use by a live run"):
                call("pretrain", *flags, "中断 了")
        finally:
            family = [psutil.Process(live.pid)]
            family += family[0].children()  # in a venv on Windows, python.exe starts the real one
            for process in family:
                process.kill()
            psutil.wait_procs(family)
    resumed = spawn("pretrain", "--resume", "--out_dir", "中断 了")
    assert resumed.returncode == 0, resumed.stderr
    assert [event["to_step"] for event in events("中断 了", "resume")] == [10]
    assert_identical("中断 了", "完整")
    assert Path("中断 了/loss.png").exists()
    assert cli.command("sft", "--data", "my_chats.jsonl", "--init_from", "中断 了") in resumed.stdout

    Path("问答.csv").write_text("问题,答案\n你好,羊驼向你问好。\n", "utf-8-sig", newline="\r\n")
    tuning = ["--max_steps", 40, "--max_seq_len", 32, "--learning_rate", 0.02, "--device", "cpu"]
    call("sft", "--init_from", "中断 了", "--data", "问答.csv", *tuning)
    call("export", "--out", "导出")
    answer = spawn("chat", "--model", "导出", "--temperature", 0, input="你好\n", env={"PYTHONUTF8": "0"})
    assert answer.stdout == "羊驼向你问好。\n", answer.stderr


def test_a_stop_signal_saves_the_run(toy, monkeypatch):
    number = signal.SIGBREAK if WINDOWS else signal.SIGTERM
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr("runtime.logger.Log.update", lambda *_: signal.raise_signal(number))
        toy.train("lora", "run")
    assert stopped.value.code == 128 + number and checkpoints("run") == [0, 1]
    assert_identical(toy.train("lora", "run"), toy.unbroken("lora"))


@pytest.mark.parametrize("word", ["out/a", "C:\\数据\\a", "我的 项目", "a&b", "a(1)", "a,b;c", "it's"])
def test_a_suggested_command_survives_the_shell(word):
    Path("echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    line = cli.shell_line(sys.executable, "-S", "echo.py", word, "end")
    assert json.loads(subprocess.run(line, shell=True, capture_output=True).stdout) == [word, "end"]


def test_flushing_changes_no_byte():
    with storage.whole_folder(Path("folder")) as scratch:
        (scratch / "ids").write_bytes(b"\r\n\x1a")
    assert Path("folder/ids").read_bytes() == b"\r\n\x1a"


def test_a_file_that_is_open_for_a_moment_is_still_replaced():
    storage.write_json(path := Path("record.json"), {"launches": 1})
    threading.Timer(0.3, path.open("rb").close).start()
    storage.write_json(path, {"launches": 2})
    assert storage.read_json(path) == {"launches": 2}


def test_a_checkpoint_that_cannot_be_removed_yet_does_not_end_the_run(toy, monkeypatch):
    rename, refusals = Path.rename, iter([True] * 4)

    def held_open(old, new):
        if old.name == "step_000001" and next(refusals, False):
            raise PermissionError(13, "Access is denied")
        return rename(old, new)

    monkeypatch.setattr(Path, "rename", held_open)
    monkeypatch.setattr(storage, "_PAUSES", (0, 0))
    run = toy.train("pretrain", "run", "--save_interval", 1)
    assert (run / "final").exists() and 1 not in checkpoints(run) and not next(refusals, False)


def test_the_way_to_a_lora_base_reads_on_any_system_and_across_drives(monkeypatch):
    def link():
        write_lora_base(Path("run/step"), Path("base"), "")
        return storage.read_json(Path("run/step/lora.json"))["base"]

    Path("run/step").mkdir(parents=True)
    assert link() == "../../base"

    def no_way(*paths):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    monkeypatch.setattr(os.path, "relpath", no_way)
    assert Path(link()) == Path("base").resolve()
