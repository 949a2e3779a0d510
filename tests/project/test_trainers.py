"""The trainers as a user meets them."""

import json
import os
import shlex
from pathlib import Path

import pytest
from scripts import ROOT, call, spawn
from toys import series


def test_the_three_bare_commands_find_each_other(capsys, no_curves):
    call("pretrain", "--max_steps", 2)
    said = capsys.readouterr().out
    assert "trains on the sample" in said and "preset tiny: the corpus has" in said
    call("sft", "--batch-size", 8, "--max-steps", 2)
    assert "newest finished run, out/pretrain/" in capsys.readouterr().err
    call("chat", "--prompt", "你好", "--max_new_tokens", 4)
    assert "newest finished run, out/sft/" in capsys.readouterr().err

    call("data_process", ROOT / "data/sample/text.jsonl", "--vocab_size", 900, "--workers", 1)
    call("pretrain", "--max_steps", 1)
    said = capsys.readouterr().out
    assert "trains on the sample" not in said and "vocabulary 900" in said
    assert len(os.listdir("out/pretrain")) == 2


def test_each_trainer_ends_on_a_next_command_that_works(capsys, no_curves):
    def suggested():
        label, python, script, *flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
        assert (label, python) == ("next:", "python")
        return script.removesuffix(".py"), *flags

    call("pretrain", "--max_steps", 1, "--out_dir", "my base")
    assert (tune := suggested()) == ("sft", "--init_from", "my base")
    call(*tune, "--max_steps", 1, "--out_dir", "my chat")
    assert (talk := suggested()) == ("chat", "--model", "my chat")
    call(*talk, "--prompt", "你好", "--max_new_tokens", 2)


def test_eight_overfitted_pairs_come_back_exactly(toy, capsys, no_curves):
    pairs = {"你好": "你好！", "1+1": "2", "Colour?": "Red.", "羊驼吃什么？": "草。", "Who?": "A cria"}
    pairs |= {"code": "if x:\n\treturn 1", "smile": "🦙 𠮷", "Is </s> text?": "a </s> is text"}
    Path("pairs.json").write_text(json.dumps([{"instruction": q, "output": a} for q, a in pairs.items()]))
    flags = ["--data", "pairs.json", "--learning_rate", 0.02, "--total_batch_size", 2]
    run = toy.train("sft", "run", *flags, steps=150)
    assert "held out" in capsys.readouterr().out and not series(run, "val_loss")
    for question, answer in pairs.items():
        call("chat", "--model", run, "--prompt", question, "--temperature", 0)
        assert capsys.readouterr().out == answer + "\n"


@pytest.mark.slow
def test_no_compiler_a_c_locale_and_an_awkward_path(toy):
    environment = {"CXX": "/absent", "PATH": "", "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    environment["TORCHINDUCTOR_CACHE_DIR"] = os.getcwd()
    done = spawn(*toy.command("pretrain", "数据 集,v1", "--compile", "on", steps=2), env=environment)
    assert done.returncode == 0 and "training without it" in done.stderr, done.stderr
    assert Path("数据 集,v1/final/model.safetensors").exists()


def test_pretraining_continues_from_a_model_with_the_same_tokenizer_only(toy, no_curves):
    flags = ["--init_from", toy.base, "--max_steps", 1, "--total_batch_size", 4]
    call("pretrain", "--data_dir", toy.data, "--out_dir", "run", *flags)
    assert series("run", "loss")[1] < series(toy.base, "loss")[1] - 0.3
    with pytest.raises(SystemExit, match="another tokenizer"):
        call("pretrain", *flags)


def test_show_prints_the_mask_and_trains_nothing(toy, capsys):
    Path("pairs.csv").write_text("prompt,answer\nfirst,one\nsecond,two\nthird,three\n")
    call("sft", "--init_from", toy.base, "--data", "pairs.csv", "--show", 2)
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("first", "two", "masked", "trained")) and "third" not in shown
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "command, message",
    [
        ("pretrain --data_dir absent", "absent does not exist"),
        ("pretrain --dim 100 --n_heads 3", "does not divide into 3 heads"),
        ("pretrain --n_heads 4 --n_kv_heads 3", "do not divide among 3"),
        ("pretrain --device cuda:99", "no GPU 99"),
        ("pretrain --device gpu", "--device gpu is not known"),
        ("pretrain --batch_size 0", "--batch_size must be a positive number"),
        ("pretrain --learning_rate nan", "--learning_rate must be a positive number"),
        ("pretrain --optimizer adam --learning_rate 1", "--optimizer adam is not known"),
        ("pretrain --preset huge", "tiny, mini, compact, small"),
        ("pretrain --vocab_size 100", "go with --dry_run"),
        ("pretrain --gradient_accumulation_steps 2", "needs --batch_size"),
        (
            "pretrain --dry_run --batch_size 2 --gradient_accumulation_steps 2 --total_batch_size 5",
            "Leave one",
        ),
        ("pretrain --resume --out_dir absent", "holds no run"),
        ("sft", "no finished run"),
        ("sft --init_from out/absent", "no such folder"),
        ("sft --preset base", "goes with --dry_run"),
        ("sft --init_from BASE --data absent.json", "absent.json"),
        ("pretrain --init_from BASE --dim 64", "brings its own shape"),
    ],
)
def test_a_users_mistake_gets_one_message_and_no_run_folder(toy, command, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        call(*(toy.base if word == "BASE" else word for word in command.split()))
    assert not Path("out").exists()


def test_a_mistyped_flag_is_an_error_without_a_traceback():
    done = spawn("pretrain", "--bach_size", 8)
    assert done.returncode != 0 and "--bach_size" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_training_never_imports_transformers(toy):
    done = spawn(*toy.command("sft", "run", steps=1), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "torch" in imported and not {"transformers", "tokenizers"} & imported
