"""chat.py and every export draw by the same values: the base's own where it has any, and else ours."""

import copy
from pathlib import Path

import pytest
import torch
from chat_models import export, random_model
from scripts import call
from servers import llama_server, ollama
from toy_tokenizers import make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from inference.generation import Generator, Sampling
from inference.sampling import choose_sampling
from saved_models.weights import save_model
from tokenizer.load import load_tokenizer

OURS = {"temperature": 0.7, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
BROUGHT = {"temperature": 2, "top_p": 0.5, "min_p": 0.55, "repetition_penalty": 1.25}
each_base = pytest.mark.parametrize(
    ("stored", "expected"),
    [({}, OURS), (BROUGHT, OURS | BROUGHT), ({"do_sample": False}, OURS | {"temperature": 0})],
    ids=["none", "some", "greedy"],
)
QUESTION = [{"role": "user", "content": "你好"}]


def save_base(stored):
    tokenizer = copy.copy(make_tokenizer("ours"))
    tokenizer.generation = stored
    model = random_model(tokenizer.vocab_size)
    save_model(Path("model"), model, tokenizer)
    return model, tokenizer


def answer(capsys, *flags):
    call("chat", "--model", "model", "--prompt", "你好", "--seed", 0, "--max_new_tokens", 12, *flags)
    return capsys.readouterr().out


def test_chat_takes_a_typed_flag_before_the_models_own_value_and_that_before_ours(capsys):
    save_base({})
    ours = answer(capsys)
    brought = answer(capsys, "--temperature", 2, "--top_p", 0.5)
    greedy = answer(capsys, "--temperature", 0)
    assert len({ours, brought, greedy}) == 3
    save_base({"temperature": 2, "top_p": 0.5, "top_k": None})
    assert answer(capsys) == brought and answer(capsys, "--temperature", 0.7, "--top_p", 1) == ours
    save_base({"do_sample": False, "temperature": 2})
    assert answer(capsys) == greedy and answer(capsys, "--temperature", 0.7) == ours


@pytest.mark.parametrize("value", [-1, 2.5, "7\nSYSTEM x"])
def test_a_stored_value_that_cannot_be_used_is_named(value, capsys):
    save_base({"top_k": value})
    for attempt in (lambda: answer(capsys), lambda: export("--out", "model.gguf")):
        with pytest.raises(SystemExit, match="generation_config.json: --top_k"):
            attempt()
    assert answer(capsys, "--top_k", 5)


def odds_in_chat(model, ids, monkeypatch):
    """Of each token that chat.py could draw next, the likeliest first."""
    tokenizer = load_tokenizer(Path("model"))
    found = [torch.ones(1)]  # a greedy pick draws nothing
    with monkeypatch.context() as patch:
        patch.setattr(torch, "multinomial", lambda odds, *_, **__: found.append(odds) or odds.argmax())
        next(
            Generator(model, tokenizer.vocab_size, choose_sampling(Sampling(), tokenizer)).generate(
                ids, 1, []
            )
        )
    odds = found[-1][found[-1] > 0]
    return (odds / odds.sum()).tolist()


@each_base
def test_transformers_draws_with_the_odds_of_chat(stored, expected, monkeypatch):
    model, _ = save_base(stored)
    export("--out", "stock")
    inputs = AutoTokenizer.from_pretrained("stock").apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    theirs = AutoModelForCausalLM.from_pretrained("stock")
    theirs.generation_config.save_pretrained("again")  # which refuses values that contradict each other
    assert theirs.generation_config.do_sample == bool(expected["temperature"])
    if expected["temperature"]:
        result = theirs.generate(**inputs, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        odds = result.scores[0][0].softmax(0).sort(descending=True).values
        ours = odds_in_chat(model, inputs["input_ids"][0].tolist(), monkeypatch)
        assert odds[odds > 0].tolist() == pytest.approx(ours, abs=1e-4) and len(ours) > 1


@pytest.mark.llama_cpp
@each_base
def test_llama_cpp_draws_with_the_odds_of_chat(stored, expected, monkeypatch):
    model, tokenizer = save_base(stored)
    export("--out", "model.gguf", "--dtype", "f32")
    ids = list(range(300, 440))  # the penalty is on more than llama.cpp's last 64
    with llama_server("-ctk", "f32", "-ctv", "f32", "-fa", "off") as post:
        reply = post("completion", prompt=ids, n_predict=1, n_probs=100, post_sampling_probs=True, seed=0)
    used = reply["generation_settings"]
    assert {name: used[name.replace("repetition", "repeat")] for name in OURS} == pytest.approx(expected)
    odds = [entry["prob"] for entry in reply["completion_probabilities"][0]["top_probs"] if entry["prob"]]
    assert odds == pytest.approx(odds_in_chat(model, ids, monkeypatch), abs=1e-3)


@pytest.mark.ollama
@each_base
def test_ollama_answers_as_it_does_when_it_is_told_the_values_of_chat(stored, expected):
    save_base(stored)
    export("--out", "model.gguf")
    told = {name.replace("repetition", "repeat"): value for name, value in expected.items()}
    its_defaults = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}
    with ollama() as (post, run):
        run("ollama create model -f model.Modelfile")

        def reply(values):
            options = {"seed": 1, "num_thread": 1, "num_predict": 60} | values
            return post("api/chat", model="model", messages=QUESTION, stream=False, options=options)[
                "message"
            ]

        assert reply({}) == reply(told | {"repeat_last_n": 160}) != reply(its_defaults)
