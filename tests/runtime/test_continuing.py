"""Going on from a run never ends in "finished" with a model that is not what the user was told."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from faults import inject
from scripts import ROOT, call
from toys import COMMON, SHAPE, assert_identical, log, series

import compare
from corpus.mixing import Mix
from runtime import nan_guard
from runtime.curves import whole_history

pytestmark = pytest.mark.usefixtures("no_curves")
PAIRS = ["--data", ROOT / "data/sample/pairs.jsonl", "--max_seq_len", 64, *COMMON, "--max_steps", 4]


def stopped(command, at):
    with inject(sigterm=[at]), pytest.raises(SystemExit, match="143"):
        call(*command)


@pytest.fixture(scope="module")
def other(toy, tmp_path_factory):
    """Another model of the same shape."""
    return toy.train("pretrain", tmp_path_factory.mktemp("other") / "run", "--seed", 7, steps=2)


def test_a_run_that_has_blown_up_is_neither_offered_nor_taken_to_wrap_up(toy):
    stopped(toy.command("pretrain", "run", "--learning_rate", 3, steps=100), at=7)
    assert "--continue_from" not in log("run")
    with pytest.raises(SystemExit, match="no healthy checkpoint.*--resume"):
        call("pretrain", "--continue_from", "run", "--max_steps", 10)


def test_a_branch_goes_back_past_damage_that_no_loss_has_shown_yet(toy):
    with inject(blow_up=[7], sigterm=[7]), pytest.raises(SystemExit):
        toy.train("pretrain", "run", "--save_interval", 4, steps=100)
    assert "wrap it up from step 4," in log("run")
    call("pretrain", "--continue_from", "run", "--max_steps", 10, "--out_dir", "short")
    assert (
        min(series("short", "loss")) == 5 and series("short", "val_loss")[10] < series("run", "val_loss")[0]
    )


@pytest.mark.parametrize("at, offered", [(37, False), (29, True)])
def test_a_wrap_up_is_offered_only_where_it_saves_time(toy, at, offered):
    stopped(toy.command("pretrain", "run", steps=40), at)
    assert ("--continue_from" in log("run")) == offered


@pytest.fixture
def read(monkeypatch):
    """The places in the shards of the sequences that updates have been made from, by run."""
    import pretrain

    places, accumulate = {}, pretrain.accumulate_gradients

    def noting(run, step):
        assert isinstance(run.data.train, Mix)
        indices = range(run.position, run.position + run.recipe.total_batch_size)
        places.setdefault(run.folder.name, {})[run.step] = [run.data.train.locate(index) for index in indices]
        return accumulate(run, step)

    monkeypatch.setattr(pretrain, "accumulate_gradients", noting)
    return lambda run, steps=range(99): [
        one for step in steps for one in places[run].get(step, ()) if "one/" in one
    ]


@pytest.mark.parametrize("recorded", ["by source", "as a release did"])
def test_each_source_keeps_its_place_whatever_is_added_or_reweighted(toy, read, recorded):
    shutil.copytree(toy.data, "one")
    lines = (ROOT / "data/sample/text.jsonl").read_text("utf-8").splitlines(True)
    Path("more.jsonl").write_text("".join(lines[:60]), "utf-8")
    call("data_process", "more.jsonl", "--tokenizer", toy.base, "--out_dir", "two", "--workers", 1)
    toy.train("pretrain", "alone", "--data_dir", "one", steps=16)
    toy.train("pretrain", "first", "--data_dir", "one", steps=8)
    if recorded == "as a release did":
        record = json.loads(Path("first/settings.json").read_bytes())
        del record["identity"]["sources"]
        Path("first/settings.json").write_text(json.dumps(record))

    second = [
        "--continue_from",
        "first",
        "--data_dir",
        "two",
        "one",
        "--max_steps",
        16,
        "--out_dir",
        "second",
    ]
    stopped(["pretrain", *second], at=1)
    call("pretrain", "--resume", "--out_dir", "second")
    call(
        "pretrain",
        "--continue_from",
        "second",
        "--data_weights",
        1,
        1,
        "--max_steps",
        14,
        "--out_dir",
        "third",
    )
    along = read("first", range(4)) + read("second", range(8)) + read("third")
    assert len(along) > 30 and along == read("alone")[: len(along)]


@pytest.mark.parametrize(
    "way", ["--continue_from first --max_steps 8 --out_dir second", "--resume --out_dir first"]
)
def test_adapters_refuse_another_base_and_follow_a_moved_one(toy, other, way):
    shutil.copytree(toy.base / "final", "base")
    stopped(toy.command("lora", "first", "--init_from", "base", steps=8), at=3)
    Path("base").rename("moved")
    with pytest.raises(SystemExit, match="base is gone.*--init_from"):
        call("sft", *way.split())
    shutil.copytree(other / "final", "base")
    for flags in ([], ["--init_from", other]):
        with pytest.raises(SystemExit, match="other weights|have changed"):
            call("sft", *way.split(), *flags)
    call("sft", *way.split(), "--init_from", "moved")
    assert_identical(way.split()[-1], toy.train("lora", "whole", steps=8))


def test_a_base_that_is_swapped_during_a_run_is_not_rolled_back_to(toy, other, monkeypatch):
    import sft

    train = sft.train
    shutil.copytree(toy.base / "final", "base")
    monkeypatch.setattr(
        sft, "train", lambda run: (shutil.copytree(other / "final", "base", dirs_exist_ok=True), train(run))
    )
    with inject(nan_output=range(3, 9)), pytest.raises(SystemExit, match="base holds other weights"):
        toy.train("lora", "run", "--init_from", "base", "--save_interval", 2)
    with pytest.raises(SystemExit, match="gone or has changed"):
        call("chat", "--model", "run", "--prompt", "hi")
    with pytest.raises(SystemExit, match="gone or has changed. Put that model back"):
        toy.train("sft", "on_top", "--init_from", max(Path("run/checkpoints").iterdir()))
    assert not Path("on_top").exists()


@pytest.mark.parametrize("copied", [True, False], ids=["with its own copy", "as a release left it"])
@pytest.mark.parametrize("impostor", ["another run", "the run itself"])
def test_a_continued_runs_history_is_its_parents_and_no_other_runs(toy, copied, impostor):
    first = series(toy.train("pretrain", "first", steps=8), "loss")
    call("pretrain", "--continue_from", "first", "--max_steps", 8, "--out_dir", "second")
    assert [line["step"] for line in whole_history(Path("second")) if "loss" in line] == list(range(1, 9))
    if not copied:
        os.remove("second/earlier_metrics.jsonl")
    assert compare._read(Path("second"))[1].loss.dropna().to_dict() == first
    shutil.rmtree("first")
    if impostor == "another run":
        toy.train("pretrain", "first", "--seed", 3, steps=8)
    else:
        shutil.copytree("second", "first")
    expected = first if copied else {step: loss for step, loss in first.items() if step > 4}
    assert compare._read(Path("second"))[1].loss.dropna().to_dict() == expected


def test_a_reference_from_another_model_is_not_used(toy, other):
    call("dpo", "--init_from", toy.base, *PAIRS, "--out_dir", "whole")
    call("dpo", "--init_from", other, *PAIRS, "--out_dir", "theirs")
    stopped(["dpo", "--init_from", toy.base, *PAIRS, "--out_dir", "cut"], at=1)
    shutil.copytree("theirs/reference", "cut/reference", dirs_exist_ok=True)
    call("dpo", "--resume", "--out_dir", "cut")
    assert_identical("whole", "cut")


@pytest.mark.parametrize("kind, flags", [("pretrain", []), ("lora", ["--out_dir", "out/run"])])
def test_a_truncated_final_is_rebuilt_and_kept(toy, kind, flags):
    weights = toy.train(kind, "out/run", steps=4) / "final/model.safetensors"
    whole = weights.read_bytes()
    os.truncate(weights, 100)
    call(toy.command(kind, "")[0], "--resume", *flags)
    assert weights.read_bytes() == whole and Path("out/run/damaged_final_0/model.safetensors").exists()


@pytest.mark.parametrize("how", ["from elsewhere", "moved with its project", "with an absolute folder"])
def test_a_run_resumes_from_any_directory(toy, how, monkeypatch, tmp_path):
    shutil.copytree(toy.data, "project/tokens")
    shutil.copytree(toy.base / "final", "project/base")
    shutil.copy(ROOT / "data/sample/chats.jsonl", "project/chats.jsonl")
    monkeypatch.chdir("project")
    folder = tmp_path / "runs" if "absolute" in how else Path("runs")
    commands = {
        "pretrain": ["--data_dir", "tokens", *SHAPE],
        "sft": ["--init_from", "base", "--data", "chat*.jsonl", "--lora_rank", 2, "--max_seq_len", 96],
    }
    for script, flags in commands.items():
        stopped([script, *flags, *COMMON, "--max_steps", 3, "--out_dir", folder / script], at=0)
    monkeypatch.chdir(tmp_path)
    project = Path("project").rename("moved") if "moved" in how else Path("project")
    for script in commands:
        call(script, "--resume", "--out_dir", project / folder / script)
        assert (project / folder / script / "final").exists()


def test_lora_is_refused_on_a_base_that_has_not_learnt_its_end_token(toy):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(toy.base / "final")
    tokenizer = AutoTokenizer.from_pretrained(toy.base / "final")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained("grown")
    tokenizer.save_pretrained("grown")
    with pytest.raises(SystemExit, match=r"never learnt its end token, <\|im_end\|>.*Leave out --lora_rank"):
        toy.train("lora", "a", "--init_from", "grown", steps=1)
    assert (
        not Path("a").exists() and (toy.train("sft", "b", "--init_from", "grown", steps=1) / "final").exists()
    )


@pytest.fixture
def probe_rises(monkeypatch):
    """By 0.2 since the run's start, which is within the guard's margin."""
    monkeypatch.setattr(nan_guard, "examine", lambda state, rows, progress: (progress.start[1] + 0.2, None))


def test_a_rise_on_a_few_sequences_is_no_warning_while_the_validation_loss_falls(toy, probe_rises):
    run = toy.train("pretrain", "run")
    assert series(run, "val_loss")[12] < series(run, "val_loss")[0] and "ends worse" not in log(run)


def test_a_continued_run_on_the_sample_is_not_said_to_end_worse_than_it_began(probe_rises, monkeypatch):
    losses = iter(range(99))  # held-out loss only rises, as the sample is learnt by heart
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": float(next(losses))})
    call("pretrain", *SHAPE, "--max_steps", 20, "--out_dir", "first")
    call("pretrain", "--continue_from", "first", "--max_steps", 12, "--out_dir", "second")
    assert "finished" in log("second") and "ends worse" not in log("second")


@pytest.mark.parametrize("seed", range(5))
def test_a_mix_reads_no_index_twice_and_skips_none_across_any_changes_of_weights(seed):
    from corpus.mixing import places_after

    class InOrder(list):
        shuffle_key = ""

    torch.manual_seed(seed)
    sources, places, seen = {name: InOrder((name, index) for index in range(999)) for name in "abc"}, [], []
    for _ in range(4):
        mix, count = Mix(sources, torch.rand(3).add(0.01).tolist(), "abc"), int(torch.randint(99, ()))
        mix.go_on_from(places)
        seen += [mix[index] for index in range(count)]
        places = places_after(mix.places, count)
    for name, rows in sources.items():
        own = [row for row in seen if row[0] == name]
        assert own == rows[: len(own)]
