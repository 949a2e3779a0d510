"""The wheel, installed outside the checkout. Dependencies come from this environment, not a network."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from scripts import ROOT
from toys import SHAPE, snapshot

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "-q"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_commands_go_from_text_to_an_answer(source, tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "data", "out", "tests", "dist", "*venv*")
    shutil.copytree(ROOT, "project", ignore=ignored)
    shutil.copytree(ROOT / "data/sample", "project/data/sample")
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "./project")
        (package,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(package) as wheel:
            assert {name.split("/")[0] for name in wheel.namelist()} == {"crialm", "crialm-0.1.0.dist-info"}
            described = wheel.read("crialm-0.1.0.dist-info/METADATA").decode()
        for line in (ROOT / "requirements.txt").read_text().splitlines():
            assert f"Requires-Dist: {line.partition('  #')[0]}\n" in described
    else:
        git = ["git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run(*git, *step)
        package = f"git+{(tmp_path / 'project').as_uri()}"
    run(*PIP, "install", *OFFLINE, "--compile", "--target", "site", package)  # whatever PIP_COMPILE says
    shutil.rmtree("project")
    installed, site = snapshot("site"), tmp_path / "site"
    Path("work").mkdir()

    def crialm(*args):
        return run(site / "bin/crialm", *args, cwd="work", env=os.environ | {"PYTHONPATH": str(site)})

    own = [site / "crialm/data/sample/text.jsonl", "--workers", 2, "--vocab_size", 1024]
    crialm("data_process", *own * (source == "wheel"))  # the other install trains on the sample
    crialm("pretrain", *SHAPE[:-1], 96, "--max_steps", 20)
    Path("work/pair.csv").write_text("prompt,answer\n你好,羊驼向你问好。\n", "utf-8")
    crialm("sft", "--data", "pair.csv", "--max_steps", 40, "--max_seq_len", 32, "--learning_rate", 0.02)
    assert crialm("chat", "--prompt", "你好", "--temperature", 0) == "羊驼向你问好。\n"
    assert "reward_accuracy" in crialm("dpo", "--max_steps", 2)
    assert "loss" in crialm("eval", "--data", "pair.csv")
    assert crialm("compare", "out/*/*").count("finished") == 3
    crialm("export", "--format", "gguf", "--out", "model.gguf")
    assert Path("work/model.gguf").read_bytes().startswith(b"GGUF")
    assert snapshot("site") == installed and {"data", "out"} <= set(os.listdir("work"))
