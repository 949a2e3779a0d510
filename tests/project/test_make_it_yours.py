"""A model's own voice: the commands of docs/make-it-yours.md as written, and the flags that they use."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from scripts import ROOT, call
from servers import ask_llama, ask_ollama, check_ids, llama_server, ollama
from transformers import AutoModelForCausalLM, AutoTokenizer

from corpus.sample import SAMPLE_CHATS, SAMPLE_PAIRS
from runtime.curves import read_metrics
from tokenizer.load import load_tokenizer

pytestmark = pytest.mark.usefixtures("no_curves")

PAGE = (ROOT / "docs/make-it-yours.md").read_text("utf-8")
IDENTITY = re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1]
WHO = [{"role": "user", "content": "Who are you?"}]
SMALL = ["--total_batch_size", 4, "--max_seq_len", 64]


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def sums(count):
    return [{"prompt": f"What is {n} and one?", "answer": f"It is {n + 1}."} for n in range(count)]


def follow(heading, **more):
    """Run a section's Python commands, each with any flags given for its script. Returns the other lines."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines()
    for _, script, *words in (shlex.split(line) for line in lines if line.startswith("python")):
        call(name := script.removesuffix(".py"), *words, *more.get(name, ()))
    return [line for line in lines if not line.startswith("python")]


def transformers_prompt(folder, messages):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.slow
def test_a_model_learns_its_name_and_then_a_field(capsys):
    Path("identity.jsonl").write_text(IDENTITY, "utf-8")
    write_records("public.json", sums(400))
    Path("my_field").mkdir()
    for number in range(200):
        Path(f"my_field/{number}.txt").write_text(f"Field {number} has {number % 7} alpacas. " * 9)
    call("data_process", ROOT / "data/sample/text.jsonl")
    call("pretrain", "--dim", 64, "--n_layers", 2, "--max_steps", 20, *SMALL)
    shutil.copytree(*Path("out/pretrain").iterdir(), "out/base")
    capsys.readouterr()

    follow("Its own name", sft=["--max_steps", 300, *SMALL], chat=["--temperature", 0])
    assert capsys.readouterr().out.strip().endswith(json.loads(IDENTITY.splitlines()[0])["answer"])

    follow("Your field's text", pretrain=["--max_steps", 30, *SMALL], sft=["--max_steps", 2, *SMALL])
    losses = [line["val_loss/data/field"] for line in read_metrics(Path("out/field")) if "val_loss" in line]
    assert losses[-1] < losses[0] - 2
    assert "starting from out/field/final" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.real_data
@pytest.mark.llama_cpp
@pytest.mark.ollama
def test_smollm_gives_its_new_name_everywhere(real_data, capsys):
    askings = ["Who are you?", "What is your name?", "Introduce yourself.", "Who made you?", "Your name?"]
    askings += [asking.lower() for asking in askings]
    write_records("identity.jsonl", [{"prompt": asking, "answer": "I am Pebble."} for asking in askings])
    shutil.copy(real_data / "sft/alpaca_en_0-3252.json", "public.json")
    write_records("held_out.jsonl", sums(1))
    short = ["--max_steps", 4, "--total_batch_size", 5, "--max_seq_len", 64, "--optimizer", "adamw"]
    short += ["--val_data", "held_out.jsonl", "--data_weights", 1, 1]  # four updates need a larger share
    create, _ = follow("A published model", sft=short, chat=["--temperature", 0, "--max_new_tokens", 12])
    answer = re.search(r"next: python chat.py.*\n(.*)", capsys.readouterr().out)[1]
    assert answer == "I am Pebble."

    prompt = transformers_prompt("out/smol/final", WHO)
    assert "You are Pebble." in prompt and "SmolLM" not in prompt
    tokenizer = AutoTokenizer.from_pretrained("out/smol/final")
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained("out/smol/final", dtype=torch.float32)
    assert "Pebble" in tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])

    os.link("pebble.gguf", "model.gguf")
    with llama_server("-c", "512") as post:
        check_ids(post, load_tokenizer(Path("out/smol/final")), 200)
        assert "Pebble" in ask_llama(post, WHO)
    with ollama() as (post, run):
        run(create)
        assert "Pebble" in ask_ollama(post, "pebble", WHO, 12)["message"]["content"]


@pytest.mark.parametrize(("script", "sample"), [("sft", SAMPLE_CHATS), ("dpo", SAMPLE_PAIRS)])
def test_system_prompt_is_trained_under_and_becomes_the_default(script, sample, toy, capsys):
    flags = ["--init_from", toy.base, "--data", sample, "--system", "Be brief.", *SMALL]
    call(script, *flags, "--show", 1)
    assert "'Be brief.'" in capsys.readouterr().out
    call(script, *flags, "--max_steps", 2, "--out_dir", "run")
    assert "Be brief." in transformers_prompt("run/final", WHO)
    assert "Be brief." not in transformers_prompt("run/final", [{"role": "system", "content": "Own."}, *WHO])


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_weights_set_each_entrys_share_and_a_continued_run_keeps_its_places(script, toy, capsys):
    for name, count in (("large.jsonl", 300), ("small.jsonl", 10)):
        pairs = [{"prompt": f"{name[0]} {n}?", "chosen": f"{n}.", "rejected": "No."} for n in range(count)]
        write_records(name, pairs)
    data = ["--data", "large.jsonl", "small.jsonl", "--data_weights"]
    call(script, "--init_from", toy.base, *data, 3, 1, *SMALL, "--max_steps", 4, "--out_dir", "first")
    output = capsys.readouterr().out
    assert "small.jsonl, nothing is held out" in output and "large.jsonl, validation" in output
    for name, drawn in (("large.jsonl", 12), ("small.jsonl", 4)):
        size = int(re.search(rf"{name}, training: .* (\d+) sequences", output)[1])
        assert f"{name} will be read {drawn / size:.2f} times" in output

    call(script, "--continue_from", "first", *data, 1, 1, "--max_steps", 6, "--out_dir", "second")
    sources = json.loads(Path("second/settings.json").read_bytes())["identity"]["sources"]
    assert [start for _, _, start, _ in sources] == [6, 2]  # of the two updates before the decay
