"""A small, real job gets the right result with no flags."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from faults import interrupt
from safetensors.torch import load_file
from scripts import ROOT, call
from toys import SHAPE, final_weights, log, recorded, series

import pretrain
from tokenizer.load import load_tokenizer

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture(scope="module")
def field(toy, tmp_path_factory):
    """A data folder of a few pages."""
    folder = tmp_path_factory.mktemp("field")
    lines = (ROOT / "data/sample/text.jsonl").read_text("utf-8").splitlines()
    texts = [json.loads(line)["text"][:60] for line in lines[:12]]
    (folder / "pages.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    call("data_process", folder / "pages.jsonl", "--tokenizer", toy.base, "--out_dir", folder / "tokens")
    return folder / "tokens"


def passes(said):
    return {name: float(times) for name, times in re.findall(r"(\S+) will be read ([\d.]+) times", said)}


def plan(capsys, *flags):
    capsys.readouterr()
    call("pretrain", *flags, "--dry_run")
    return capsys.readouterr().out


def decided(monkeypatch, **flags):
    """The config of a dry run."""
    found = []
    monkeypatch.setattr(pretrain, "print_plan", lambda config, *_: found.append(config))
    pretrain.main(pretrain.Settings(dry_run=True, **flags))
    return found[0]


@pytest.mark.parametrize(
    "start", ["--init_from {base}", "--continue_from {base}", "--init_from {base} --hours 1"]
)
def test_no_source_is_read_over_four_times_by_default(toy, field, start, capsys):
    flags = [*start.format(base=toy.base).split(), "--data_dir", field, toy.data, "--data_weights", 1, 1]
    said = plan(capsys, *flags)
    assert 3.5 < passes(said)[str(field)] <= 4 and "before any source is read over 4 times" in said
    assert passes(plan(capsys, *flags, "--epochs", 1))[str(field)] > 10


def test_val_loss_weighs_the_sources_as_training_does(toy, field):
    run = toy.train("pretrain", "run", "--data_dir", field, toy.data, "--data_weights", 3, 1, steps=2)
    small, large = (series(run, f"val_loss/{folder}")[2] for folder in (field, toy.data))
    assert series(run, "val_loss")[2] == pytest.approx(0.75 * small + 0.25 * large) != large


def test_a_source_with_nothing_held_out_keeps_the_last_model(toy, monkeypatch):
    Path("page.txt").write_text("A llama hums to its cria. " * 40)
    call("data_process", "page.txt", "--tokenizer", toy.base, "--out_dir", "page")
    losses = iter([1.0, 2.0])  # of the other source, which says nothing of this one
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": next(losses)})
    run = toy.train("pretrain", "run", "--data_dir", "page", toy.data, steps=2)
    assert json.loads((run / "settings.json").read_bytes())["final_step"] == 2


def test_a_trial_that_is_continued_gets_the_defaults_of_its_new_length(toy, monkeypatch):
    shape = {"data_dir": toy.data, "dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "max_seq_len": 32}
    trial = pretrain.main(pretrain.Settings(max_steps=4, out_dir="trial", **shape))
    for length in ({"max_steps": 160_000}, {"epochs": 500}):
        continued = decided(monkeypatch, continue_from=trial, **length).recipe
        fresh = decided(monkeypatch, **shape, **length).recipe
        for name in ("weight_decay", "beta1", "learning_rate", "total_batch_size", "embedding_factor"):
            assert getattr(continued, name) == getattr(fresh, name), name
        assert continued.weight_decay < recorded(trial)["weight_decay"] / 5 and continued.beta1 == 0.95


def test_typed_hyperparameters_stay_through_any_number_of_continuations(toy, monkeypatch):
    toy.train("pretrain", "first", "--weight_decay", 0.7, "--learning_rate", 0.02, steps=4)
    call("pretrain", "--continue_from", "first", "--beta1", 0.5, "--max_steps", 8, "--out_dir", "second")
    recipe = decided(monkeypatch, continue_from="second", epochs=500).recipe
    assert (recipe.weight_decay, recipe.learning_rate, recipe.beta1, recipe.total_batch_size) == (
        0.7,
        0.02,
        0.5,
        4,
    )


def test_a_continued_source_keeps_its_weight_or_the_flag_is_asked_for(toy, field, monkeypatch):
    toy.train("pretrain", "first", "--data_dir", toy.data, field, "--data_weights", 3, 1, steps=4)
    further = {"continue_from": "first", "max_steps": 8}
    assert decided(monkeypatch, data_dir=[toy.data, field], **further).settings.data_weights == (3, 1)
    assert decided(monkeypatch, data_dir=[field, f"{toy.data}/"], **further).settings.data_weights == (1, 3)
    assert decided(monkeypatch, data_dir=[field], **further).settings.data_weights == ()
    shutil.copytree(field, "other")
    with pytest.raises(
        SystemExit, match="had --data_weights 3 1, and no weight for other. Give --data_weights"
    ):
        call("pretrain", "--continue_from", "first", "--data_dir", toy.data, "other", "--max_steps", 8)


def test_a_continued_run_that_only_gets_worse_ends_where_it_began_and_says_so(toy, monkeypatch):
    losses = iter([5.6, 5.89, 5.95])
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": next(losses)})
    call("pretrain", "--continue_from", toy.base, "--max_steps", 14, "--eval_interval", 2, "--out_dir", "run")
    began = load_file(toy.base / "checkpoints/step_000010/model.safetensors")
    torch.testing.assert_close(final_weights("run"), began, rtol=0, atol=0)
    assert "final/ is step 10, where this run began, with the best val_loss, 5.6000" in log("run")


def test_the_log_says_that_final_is_the_last_model_when_the_best_is_damaged(toy, monkeypatch):
    losses = iter([7.0, 5.0, 5.5, 6.0])
    monkeypatch.setattr("runtime.run.validate", lambda *_: {"val_loss": next(losses)})
    run = interrupt(toy, "pretrain", "run", "--eval_interval", 4, batch=8)
    (run / "checkpoints/step_000004/model.safetensors").write_bytes(b"")
    call("pretrain", "--resume", "--out_dir", run)
    last = load_file(run / "checkpoints/step_000012/model.safetensors")
    torch.testing.assert_close(final_weights(run), last, rtol=0, atol=0)
    assert "final/ is the last step, 12. Step 4 had the best val_loss, 5.0000, but is damaged" in log(run)


def test_a_chat_model_that_is_pretrained_further_keeps_its_chat_format(toy):
    chat = toy.train("sft", "chat", "--system", "Be brief.", steps=1)
    for start, out in ((chat, "still_chat"), (toy.base, "still_base")):
        call("pretrain", "--init_from", start, "--data_dir", toy.data, "--max_steps", 1, "--out_dir", out)
    kept = load_tokenizer(Path("still_chat/final"))
    assert kept.can_chat and kept.chat == load_tokenizer(chat / "final").chat
    assert not load_tokenizer(Path("still_base/final")).can_chat


def test_the_next_command_asks_for_chats_unless_the_model_is_the_samples(toy):
    assert log(toy.base).splitlines()[-1].startswith("next: python sft.py --data my_chats.jsonl --init_from ")
    call("pretrain", *SHAPE, "--max_steps", 1, "--out_dir", "sample")
    assert log("sample").splitlines()[-1] == "next: python sft.py --init_from sample"


def write_chats(name, count, words=3):
    records = [{"prompt": f"Say {n}.", "chosen": f"{n} " * words, "rejected": "No."} for n in range(count)]
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def long_context(toy, tmp_path_factory):
    return toy.train("pretrain", tmp_path_factory.mktemp("long") / "run", "--max_seq_len", 1024, steps=1)


@pytest.mark.parametrize("script, flags", [("sft", []), ("sft", ["--lora_rank", 2]), ("dpo", [])])
@pytest.mark.parametrize("count, words, length", [(10, 3, 256), (10, 150, 320), (3000, 3, 1024)])
def test_a_small_set_gets_short_sequences_that_cut_nothing_and_40_updates(
    long_context, script, flags, count, words, length, capsys
):
    write_chats("chats.jsonl", count, words)
    call(script, "--init_from", long_context, "--data", "chats.jsonl", *flags, "--dry_run")
    said = capsys.readouterr().out
    assert f"sequences of {length} per update" in said and "cut at" not in said
    assert 40 <= int(re.search(r"(\d+) updates, ", said)[1]) < 80


def test_a_small_tuning_that_is_continued_on_longer_chats_does_not_cut_them(long_context, monkeypatch):
    monkeypatch.setattr("training.recipe.LEAST_UPDATES", 4)
    write_chats("short.jsonl", 10)
    write_chats("long.jsonl", 30, words=200)
    call("sft", "--init_from", long_context, "--data", "short.jsonl", "--out_dir", "first")
    call("sft", "--continue_from", "first", "--max_steps", 5, "--out_dir", "same")
    call("sft", "--continue_from", "first", "--data", "long.jsonl", "--max_steps", 3, "--out_dir", "other")
    assert [recorded(run)["max_seq_len"] for run in ("first", "same", "other")] == [256, 256, 1024]


@pytest.mark.slow
def test_the_samples_chat_model_learns_ten_new_answers_with_no_flag_but_data(capsys):
    askings = ["Who are you?", "Your name?", "Who made you?", "What are you called?", "Introduce yourself."]
    answers = {asking: f"I am Juniper, number {n}." for n, asking in enumerate(askings)}
    answers |= {
        f"{asking}？": f"我是小松，{word}。"
        for asking, word in zip(
            ("你是谁", "你叫什么", "谁做了你", "你的名字", "介绍一下"), "一二三四五", strict=True
        )
    }
    Path("own.jsonl").write_text(
        "\n".join(json.dumps({"prompt": q, "answer": a}) for q, a in answers.items())
    )
    call("pretrain", "--out_dir", "base")
    call("sft", "--init_from", "base", "--out_dir", "chat")
    for out, flags in (("full", []), ("lora", ["--lora_rank", 8])):
        call("sft", "--init_from", "chat", "--data", "own.jsonl", *flags, "--out_dir", out)
        capsys.readouterr()
        for asking in answers:
            call("chat", "--model", out, "--temperature", 0, "--prompt", asking)
        said = capsys.readouterr().out.splitlines()
        assert len(set(said) & set(answers.values())) >= 8, said
