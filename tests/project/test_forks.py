"""The patches of docs/forking.md, each applied to a copy of the source."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import ROOT, call
from toys import assert_identical, final_weights, series

PATCHES = {path.stem: path for path in sorted((ROOT / "docs/patches").glob("*.diff"))}
TERMS = {"distillation", "z_loss"}  # logged under the patch's name
MODEL_FIELDS = {"experts", "qk_norm", "sliding_window"}
SESSION = """
import contextlib, json, os, signal, sys
from unittest import mock
sys.path.insert(0, os.path.abspath("fork"))
from scripts import call
whole, cut, sft, stock = json.loads(sys.argv[1])
mock.patch("runtime.logger.draw_curves").start()
script = __import__(cut[0])
clip, updates = script.clip_gradients, iter(range(99))
def stop_in_the_sixth(*args):
    if next(updates) == 5:
        os.kill(os.getpid(), signal.SIGTERM)
    clip(*args)
call("export", "--model", stock, "--out", "untouched")
call(*sft, "--init_from", stock, "--out_dir", "tuned")
call(*whole)
with mock.patch.object(script, "clip_gradients", stop_in_the_sixth), contextlib.suppress(SystemExit):
    call(*cut)
call(cut[0], "--resume", "--out_dir", "cut")
call(*sft)
call("chat", "--model", "sft", "--prompt", "hi", "--max_new_tokens", 3)
try:
    call("export", "--model", "sft", "--format", "hf", "--out", "exported")
except SystemExit as refusal:
    print(refusal)
"""


def patched_copy(name):
    ignored = shutil.ignore_patterns(".*", "data", "out", "docs", "releases", "*venv*")
    fork = Path(shutil.copytree(ROOT, "fork", ignore=ignored)).resolve()
    subprocess.run(["git", "init", "-q"], cwd=fork, check=True)
    subprocess.run(["git", "apply", PATCHES[name]], cwd=fork, check=True)
    return fork


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_in_the_guide_applies_and_touches_one_file(name):
    patch = PATCHES[name].read_text("utf-8")
    assert f"(patches/{name}.diff)" in (ROOT / "docs/forking.md").read_text("utf-8")
    assert patched_copy(name).exists() and patch.count("\n+++ ") == 1


@pytest.mark.parametrize(
    "name", [name if name == "ema" else pytest.param(name, marks=pytest.mark.slow) for name in PATCHES]
)
def test_a_one_file_edit_trains_resumes_bit_for_bit_and_chats(toy, name, no_curves):
    fork, kind = patched_copy(name), "sft" if name == "fourth_script" else "pretrain"
    flags = {
        "distillation": ["--teacher", toy.base],
        "lion": ["--optimizer", "lion", "--learning_rate", 1e-3],
        "sliding_window": ["--max_seq_len", 160],  # longer than the window
    }
    commands = [toy.command(kind, out, *flags.get(name, ()), steps=8) for out in ("whole", "cut")]
    if name == "fourth_script":
        commands = [["smooth", *command[1:]] for command in commands]
    commands += [toy.command("sft", "sft", "--init_from", "cut", steps=2), toy.base]
    (fork / "tests/helpers/session.py").write_text(SESSION)
    done = subprocess.run(
        [sys.executable, fork / "tests/helpers/session.py", json.dumps(commands, default=str)],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "step 6: resumed" in done.stdout
    assert_identical("whole", "cut")
    stock = toy.train(kind, "stock", steps=8)
    assert not final_weights("whole")["model.norm.weight"].equal(final_weights(stock)["model.norm.weight"])
    assert series("whole", "val_loss")[8] != series(stock, "val_loss")[8]  # or it reads as a null result
    assert name not in TERMS or min(series("whole", name).values()) > 0
    assert json.loads(Path("tuned/final/config.json").read_bytes())["model_type"] == "llama"
    assert Path("exported").exists() == (name not in MODEL_FIELDS)
    if name in MODEL_FIELDS:
        from transformers import AutoModelForCausalLM

        assert name in done.stdout.splitlines()[-1]
        with pytest.raises(ValueError, match="crialm_fork"):
            AutoModelForCausalLM.from_pretrained("sft/final")
        with pytest.raises(SystemExit, match=f"does not implement {name}"):
            call("chat", "--model", "sft", "--prompt", "hi")
