"""The README.md of `export.py --format hf`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from chat_models import export, random_model, save_random_model
from huggingface_hub import ModelCard
from printed_tables import cells
from scripts import ROOT, call
from toys import series

from saved_models.weights import save_model
from tokenizer.train import train_tokenizer


def card(model):
    """The card's text, and its table by fact. The header is under ""."""
    shutil.rmtree("stock", ignore_errors=True)
    export("--format", "hf", "--out", "stock", model=model)
    text = Path("stock/README.md").read_text("utf-8")
    table = "\n".join(line for line in text.split("\n") if line.startswith("|"))
    return text, {row[0]: row[1:] for row in cells(table)}


def edit(run, change):
    path = Path(run, "settings.json")
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def run_its_code(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir("stock")
        exec(re.search("```python\n(.*?)```", text, re.S)[1])


@pytest.fixture(scope="module")
def tuned(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    shutil.copytree(toy.base, folder / "base")
    data = shutil.copy(ROOT / "data/sample/chats.jsonl", folder / "my_[chats].jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        toy.train("lora", "sft", "--init_from", "base", "--data", data, "--learning_rate", 0.003, steps=2)
    return folder


def test_it_gives_every_stage_and_nothing_private(tuned, monkeypatch, capsys):
    shutil.copytree(tuned, "project")  # moved, and exported from another working directory
    edit("project/sft", lambda record: record["launches"][0].update(gpu="NVIDIA GeForce RTX 3090"))
    text, facts = card("project/sft")
    assert facts[""] == ["pretraining", "SFT"] and facts["data"] == ["1 source", "1 source"]
    assert (facts["updates"], facts["tokens"]) == (["20", "2"], [f"{20 * 4 * 32:,}", f"{2 * 4 * 96:,}"])
    assert (facts["GPU"], facts["lora_rank"]) == (["", "1 x NVIDIA GeForce RTX 3090"], ["", "4"])
    assert facts["learning_rate"][1] == "0.003"
    assert facts["hours"][0] == f"{series('project/base', 'seconds')[20] / 3600:.3f}"
    assert facts["last validation loss"][1] == f"{series('project/sft', 'val_loss')[2]:.4f}"
    assert "/" not in text and "private" not in text and "not on record" not in text
    assert "](loss.png)" in text and Path("stock/loss.png").read_bytes().startswith(b"\x89PNG")
    assert ModelCard.load("stock/README.md").data.pipeline_tag == "text-generation"
    run_its_code(text, monkeypatch)
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_a_continued_run_is_one_stage_from_its_first_update(tuned, no_curves):
    shutil.copytree(tuned, "project")
    more = shutil.copy(ROOT / "data/sample/chats.jsonl", "more.jsonl")
    call("sft", "--continue_from", "project/sft", "--data", more, "--max_steps", 3, "--out_dir", "longer")
    text, facts = card("longer")
    assert facts[""] == ["pretraining", "SFT"] and facts["data"][1] == "2 sources"
    assert (facts["updates"][1], facts["tokens"][1]) == ("3", f"{3 * 4 * 96:,}")
    assert "not on record" not in text


def test_a_hyperparameter_that_a_continued_run_changed_is_given_both_ways(tuned, no_curves):
    shutil.copytree(tuned, "project")
    before = card("project/sft")[1]
    call(
        "sft", "--continue_from", "project/sft", "--learning_rate", 1e-5, "--max_steps", 3, "--out_dir", "on"
    )
    facts = card("on")[1]
    assert facts["learning_rate"][1] == f"{before['learning_rate'][1]}, then 1e-05"
    assert facts["seed"] == ["0", "0"] and "int8" not in facts


def test_another_run_in_the_place_of_the_first_stage_is_left_out(tuned):
    shutil.copytree(tuned, "project")
    shutil.rmtree("project/base")
    shutil.copytree(ROOT / "tests/releases/cd3c9b8/pretraining", "project/base")
    shutil.copytree("project/base/checkpoints/step_000003", "project/base/final")
    text, facts = card("project/sft")
    assert facts[""] == ["SFT"] and "not on record" in text


def test_a_released_checkpoint_has_what_it_recorded_up_to_its_step(monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/releases/cd3c9b8", "old")
    with open("old/pretraining/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "loss": 1.0}\n')
    _, facts = card("old/lora/checkpoints/step_000003")
    assert (facts["updates"], facts["last training loss"]) == (["3", "3"], ["5.1600", "4.8823"])
    assert not facts.keys() & {"GPU", "hours", "tokens"}
    text, _ = card("old/pretraining/checkpoints/step_000003")
    assert "cannot chat" in text
    run_its_code(text, monkeypatch)
    opening = {"en": "The", "zh": "从前"}[ModelCard(text).data.language[0]]
    assert f"\n{opening}" in capsys.readouterr().out


def test_the_language_is_that_of_the_data_with_the_last_stages_first(tuned):
    shutil.copytree(tuned, "project")
    for base, tuning, expected, greeting in [
        (["en"], ["zh"], ["zh", "en"], "你好！"),
        (["en"], ["en"], ["en"], "Hello!"),
    ]:
        edit("project/base", lambda record, found=base: record.update(languages=found))
        edit("project/sft", lambda record, found=tuning: record.update(languages=found))
        text, _ = card("project/sft")
        assert ModelCard(text).data.language == expected and f'"content": "{greeting}"' in text


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("草地上有三只羊驼，它们用 GPU 每天学习写字。", ["zh"]),
        ("Three llamas stand on the grass and learn to write 羊 and 驼 every day.", ["en"]),
        ("Три ламы стоят на траве и учатся писать.", None),
    ],
)
def test_without_a_record_the_language_is_that_of_the_vocabulary(sentence, expected):
    tokenizer = train_tokenizer([sentence] * 5, 400)
    save_model(Path("model"), random_model(tokenizer.vocab_size), tokenizer)
    text, _ = card("model")
    assert ModelCard(text).data.language == expected and ("你好" in text) == (expected == ["zh"])


@pytest.mark.parametrize(
    ("answer", "language"), [("草地上有三只羊驼。", "zh"), ("Three llamas stand there.", "en")]
)
def test_a_run_records_the_language_that_it_teaches(answer, language, toy, no_curves):
    save_random_model()
    chats = [{"prompt": f"{n}: who is on the grass? 谁在草地上？", "answer": answer} for n in range(8)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    text, _ = card(toy.train("sft", "run", "--init_from", "model", "--data", "chats.jsonl", steps=1))
    assert ModelCard(text).data.language == [language]


def test_a_published_base_is_named_by_its_hub_name(tuned):
    shutil.copytree(tuned / "sft", "sft")
    cached = "/home/someone/hub/models--some--base/snapshots/abc"
    edit("sft", lambda record: record["settings"].update(init_from=cached))
    text, _ = card("sft")
    assert ModelCard(text).data.base_model == "some/base" and "someone" not in text


def test_a_model_with_no_readable_run_still_gets_a_card():
    save_random_model()
    shutil.copytree("model", "run/final")
    Path("run/settings.json").write_text("{")
    for model in ("model", "run"):
        text, facts = card(model)
        assert "2 layers, hidden size 64" in text and not facts and "loss.png" not in text
