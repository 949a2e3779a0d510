"""settings.json."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults import interrupt
from scripts import ROOT, call
from toys import assert_identical

pytestmark = pytest.mark.usefixtures("no_curves")


def test_settings_record_the_command_versions_and_commit(toy):
    record = json.loads((toy.base / "settings.json").read_text("utf-8"))
    (launch,) = record["launches"]
    head = subprocess.run(
        ["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True
    ).stdout.strip()
    assert "--max_steps 20" in launch["command"] and launch["versions"]["torch"].startswith("2.")
    assert (launch["git_commit"] or "") == head
    assert record["settings"]["learning_rate"] > 0 and record["settings"]["dim"] == 32


def test_a_launch_records_its_commit_and_whether_the_source_was_modified(toy, monkeypatch):
    Path("fork").mkdir()
    Path("fork/model.py").write_text("stock")
    git = ["git", "-C", "fork", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "all"], ["rev-parse", "HEAD"]):
        head = subprocess.run([*git, *step], capture_output=True, text=True, check=True).stdout.strip()
    monkeypatch.setattr("runtime.launches._SOURCE_TREE", Path("fork").resolve())
    monkeypatch.setitem(sys.modules, "fork_model", SimpleNamespace(__file__=f"{Path.cwd()}/fork/model.py"))
    interrupt(toy, "pretrain", "run", batch=0, steps=2)
    Path("fork/model.py").write_text("edited")
    launches = json.loads((toy.train("pretrain", "run", steps=2) / "settings.json").read_bytes())["launches"]
    assert [(one["git_commit"], one["git_modified"]) for one in launches] == [(head, False), (head, True)]


@pytest.mark.parametrize(
    "content", ["", '{"kind": "pretrain", "settings": 3, "given": 3, "identity": 3, "launches": 3}']
)
def test_damaged_settings_name_the_copy_that_mends_them(toy, content):
    cut = interrupt(toy, "pretrain", "out/cut")
    (cut / "settings.json").write_text(content)
    with pytest.raises(
        SystemExit, match="settings.json is damaged.*Copy out/cut/checkpoints/step_000007/run.json"
    ):
        call("pretrain", "--resume")
    shutil.copy(cut / "checkpoints/step_000007/run.json", cut / "settings.json")
    call("pretrain", "--resume")
    assert_identical(cut, toy.unbroken("pretrain"))


def test_a_wrong_value_in_the_record_is_blamed_on_its_file(toy):
    path = interrupt(toy, "pretrain", "cut") / "settings.json"
    record = json.loads(path.read_bytes())
    record["settings"]["log_interval"] = "often"
    path.write_text(json.dumps(record))
    with pytest.raises(SystemExit, match="cut/settings.json holds a wrong value: --log_interval"):
        call("pretrain", "--resume", "--out_dir", "cut")
