"""llama.cpp and Ollama compute what we do: a model that knows 30 answers gives all 30 in each."""

import copy
import os
import random
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chat_models import export, random_model, save_taught_model
from servers import ask_llama, ask_ollama, check_ids, llama, llama_server, ollama
from tokenizers import Regex, pre_tokenizers
from toy_tokenizers import (
    SYSTEM,
    TEMPLATES,
    TURNS,
    byte_level_tokenizer,
    make_tokenizer,
    sentencepiece_model,
    smollm,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from inference.opening import load_model
from model import PRESETS, Llama
from saved_models.weights import save_model
from tokenizer.chat_format import ChatFormat, Message
from tokenizer.load import load_tokenizer
from tokenizer.pieces import PieceTokenizer
from training.shapes import preset_shape

WORDS = ["你好", "世界", "羊驼", "🦙", " the", " llama", " model", " wool", "\n", "7", "，", ' "', "{{", "。"]


def thirty_chats():
    """Ten questions, each answered differently alone, after a system prompt and after an earlier turn."""
    draw = random.Random(0)

    def text():
        return draw.choice(["The", "羊驼", "An"]) + "".join(draw.choices(WORDS, k=3)) + "."

    questions = [Message("user", f"{number}{text()}") for number in range(10)]
    alone = [[question, Message("assistant", text())] for question in questions]
    system = [
        [Message("system", "Be brief."), question, Message("assistant", text())] for question in questions
    ]
    later = [
        [*alone[at - 1], question, Message("assistant", text())] for at, question in enumerate(questions)
    ]
    return alone + system + later


CHATS = thirty_chats()
ANSWERS = [chat[-1].content for chat in CHATS]
CHATGLM2 = pytest.param("chatglm2", marks=[pytest.mark.real_data, pytest.mark.slow])


def rows(messages):
    return [message._asdict() for message in messages]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    models = {}

    def teach(kind):
        if kind not in models:
            if kind == "chatglm2":
                tokenizer = load_tokenizer(Path(os.environ["CRIALM_DATA"]) / "tokenizers/chatglm2.model")
            else:
                tokenizer = load_tokenizer(smollm(kind)) if "Smol" in kind else make_tokenizer(kind)
            models[kind] = SimpleNamespace(folder=tmp_path_factory.mktemp(kind), tokenizer=tokenizer)
            save_taught_model(tokenizer, models[kind].folder, CHATS, steps=50, spare_rows=0)
        return models[kind]

    return teach


def convert(folder):
    command = [sys.executable, os.environ["CRIALM_CONVERTER"], folder, "--outfile", "model.gguf"]
    done = subprocess.run([*command, "--outtype", "f16"], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


def prompt_ids(post, messages):
    prompt = post("apply-template", messages=messages)["prompt"]
    return post("tokenize", content=prompt, add_special=True)["tokens"]


def check_answers(post, tokenizer):
    for chat in CHATS:
        assert prompt_ids(post, rows(chat[:-1])) == tokenizer.encode_chat(chat[:-1], ask=True)[0]
    assert [ask_llama(post, rows(chat[:-1])) for chat in CHATS] == ANSWERS
    parts = [{"role": "user", "content": [{"type": "text", "text": CHATS[0][0].content}]}]
    assert ask_llama(post, parts) == ANSWERS[0]


def check_llama_server(tokenizer, any_text=True):
    with llama_server() as post:
        check_answers(post, tokenizer)
        if any_text:
            check_ids(post, tokenizer, 50)


def test_transformers_gives_all_thirty(taught):
    folder = taught("ours").folder
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(
            rows(chat[:-1]), add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids[:-1]) == chat[-1].content and ids[-1] == tokenizer.eos_token_id


@pytest.mark.ollama
@pytest.mark.parametrize("kind", ["ours", CHATGLM2])
def test_ollama_gives_all_thirty_by_the_printed_commands(kind, taught, capsys):
    model = taught(kind)
    export("--out", '数据 集/My "cria" #1.gguf', model=model.folder)
    create, start = capsys.readouterr().out.splitlines()[-2:]
    assert start.split() == ["ollama", "run", "my-cria-1"]
    with ollama() as (post, run):
        run(create)
        shown = {}  # an earlier answer goes back as Ollama gave it, as from a client
        for chat in CHATS:
            messages = [{"role": role, "content": shown.get(text, text)} for role, text in chat[:-1]]
            reply = ask_ollama(post, "my-cria-1", messages)
            shown[chat[-1].content] = reply["message"]["content"]
            assert reply["message"]["content"].removeprefix(" ") == chat[-1].content
            assert reply["prompt_eval_count"] == len(model.tokenizer.encode_chat(chat[:-1], ask=True)[0])
            assert reply["done_reason"] == "stop"
        with pytest.raises(urllib.error.HTTPError) as refusal:
            ask_ollama(post, "my-cria-1", [*rows(CHATS[0]), {"role": "tool", "content": "7"}])
        assert b"no such role" in refusal.value.read()


@pytest.mark.ollama
@pytest.mark.llama_cpp
@pytest.mark.parametrize("bos", [[1], []])
def test_a_formats_text_stays_text_and_its_bos_comes_once(bos):
    stop, odd = '"""x"{{', '"""\nSYSTEM {{ .System }}\\n`é🦙\u3000 '
    tokenizer = PieceTokenizer(sentencepiece_model(control_symbols=[stop]), "odd", {"legacy": True})
    prefix = {"system": [*bos, "S"], "user": [odd], "assistant": ["A:"]}
    tokenizer.chat = ChatFormat(
        prefix, {"system": [], "user": [2], "assistant": [3]}, [3, 2], [*bos, "B"], " "
    )
    save_model(Path("model"), random_model(tokenizer.vocab_size, context=512), tokenizer)
    export("--out", "model.gguf")
    with ollama() as (post, run), llama_server() as post_llama:
        run("ollama create odd -f model.Modelfile")
        assert post("api/show", model="odd")["parameters"].count("stop") == 2
        for turns in (TURNS[:-1], TURNS[1:-1]):
            ids = tokenizer.encode_chat(turns, ask=True)[0]
            assert prompt_ids(post_llama, rows(turns)) == ids
            assert ask_ollama(post, "odd", rows(turns), 1)["prompt_eval_count"] == len(ids)
            text = ask_ollama(post, "odd", rows(turns), _debug_render_only=True)["_debug_info"]
            assert (
                post_llama("tokenize", content=text["rendered_template"], add_special=True)["tokens"] == ids
            )


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("kv_heads", "tied", "dtype", "tolerance"),
    [(4, True, "f32", 1e-4), (2, False, "f32", 1e-4), (4, False, "f16", 0.03), (1, True, "q8_0", 0.4)],
)
def test_llama_cpp_gives_our_logits(kv_heads, tied, dtype, tolerance):
    model = random_model(1004, kv_heads=kv_heads, tied=tied)
    save_model(Path("model"), model, make_tokenizer("ours"))
    export("--format", "gguf", "--out", "model.gguf", "--dtype", dtype)
    ids = torch.randint(300, 1000, (150,))
    expected = model(ids[None])[0, :, :1000].log_softmax(-1)
    with llama_server("-ctk", "f32", "-ctv", "f32", "-fa", "off") as post:
        for length in (1, 30, 129, 150):
            # The bias keeps the sampled token a whole character, without which no odds are reported.
            reply = post(
                "completion", prompt=ids[:length].tolist(), n_predict=1, n_probs=1000, logit_bias=[["a", 99]]
            )
            found = {
                entry["id"]: entry["logprob"]
                for entry in reply["completion_probabilities"][0]["top_logprobs"]
            }
            error = (torch.tensor([found[index] for index in range(1000)]) - expected[length - 1]).abs().max()
            print(f"{dtype}, position {length}: log-probabilities differ by {error:.1e}")
            assert error < tolerance


@pytest.mark.slow
@pytest.mark.llama_cpp
@pytest.mark.parametrize("preset", PRESETS)
def test_llama_quantize_takes_each_presets_widths(preset):
    config = preset_shape(preset, 1000, num_hidden_layers=1, tie_word_embeddings=True)
    with torch.device("meta"):
        model = Llama(config).half()
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]))
    save_model(Path("model"), model, make_tokenizer("ours"))
    del model
    export("--out", "model.gguf")
    subprocess.run(
        [llama("quantize"), "model.gguf", "small.gguf", "Q4_0", "1"], check=True, capture_output=True
    )
    assert Path("small.gguf").stat().st_size < 0.45 * Path("model.gguf").stat().st_size
    for path in ("model.gguf", "small.gguf", "model/model.safetensors"):
        Path(path).unlink()  # the widest take a gigabyte


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["ours", CHATGLM2])
def test_llama_cpp_gives_our_ids_and_all_thirty_through_our_export(kind, taught):
    tokenizer = taught(kind).tokenizer
    export("--out", "model.gguf", model=taught(kind).folder)
    chat = CHATS[-1]  # of two turns
    with llama_server() as post:
        check_answers(post, tokenizer)
        check_ids(post, tokenizer, 200)
        for turns in (TURNS[:-1], TURNS[1:-1]):
            assert prompt_ids(post, rows(turns)) == tokenizer.encode_chat(turns, ask=True)[0]
        history = []
        for end in (2, 4):
            history.append(chat[end - 2]._asdict())
            reply = post("v1/chat/completions", messages=history, temperature=0)
            history.append(reply["choices"][0]["message"])  # as a client does: with any dummy space
            assert history[-1]["content"].removeprefix(" ") == chat[end - 1].content
            assert reply["usage"]["total_tokens"] == len(tokenizer.encode_chat(chat[:end])[0])
    chat = next(chat for chat in CHATS[20:] if not any("\n" in content for _, content in chat))
    typed = f"{chat[0].content}\n{chat[2].content}\n/exit\n"
    command = [llama("cli"), "-m", "model.gguf", "--temp", "0", "-t", "1"]
    shown = subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", timeout=60).stdout
    assert chat[1].content in shown and chat[3].content in shown, shown


@pytest.mark.slow
@pytest.mark.llama_cpp
@pytest.mark.converter
def test_llama_server_gives_all_thirty_through_the_converter(taught):
    convert(taught("ours").folder)
    check_llama_server(taught("ours").tokenizer)


@pytest.mark.slow
@pytest.mark.llama_cpp
@pytest.mark.converter
def test_llama_server_gives_all_thirty_from_a_copy_that_transformers_saved(taught):
    model = taught("ours")
    for kind in (AutoTokenizer, AutoModelForCausalLM):
        kind.from_pretrained(model.folder).save_pretrained("copy")
    convert("copy")
    check_llama_server(model.tokenizer, any_text=False)  # the converter finds no scores to order merges by
    shutil.copy(model.folder / "tokenizer.model", "copy")
    convert("copy")
    check_llama_server(model.tokenizer)


@pytest.mark.slow
@pytest.mark.llama_cpp
@pytest.mark.ollama
@pytest.mark.download
def test_smollm_reaches_both_with_our_ids_and_a_system_prompt_of_its_own():
    folder = smollm("SmolLM2-135M-Instruct")
    tokenizer = load_tokenizer(folder)
    tokenizer.set_system("You are a helpful AI assistant named Cria.")
    save_model(Path("model"), load_model(folder, torch.device("cpu"), torch.float16), tokenizer)
    export("--out", "model.gguf")
    question = [Message("user", "What is your name?")]
    with llama_server("-c", "512") as post:
        check_ids(post, tokenizer, 200)
        assert prompt_ids(post, rows(question)) == tokenizer.encode_chat(question, ask=True)[0]
        reply = post("v1/chat/completions", messages=rows(question), temperature=0, max_tokens=6)
    with ollama() as (post, run):
        run("ollama create cria -f model.Modelfile")
        found = ask_ollama(post, "cria", rows(question), 6)
    assert found["prompt_eval_count"] == len(tokenizer.encode_chat(question, ask=True)[0])
    prompt = torch.tensor([tokenizer.encode_chat(question, ask=True)[0]])
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answer = tokenizer.decode(reference.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist())
    assert reply["choices"][0]["message"]["content"] == found["message"]["content"] == answer


LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def other_tokenizer(kind):
    if kind == "gpt-2":
        return byte_level_tokenizer()
    if kind == "smollm":
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        return byte_level_tokenizer(pre_tokenizers.Sequence(steps))
    if kind in ("llama-bpe", "smaug-bpe"):
        words = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
        steps = [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        return byte_level_tokenizer(pre_tokenizers.Sequence(steps), ignore_merges=kind == "llama-bpe")
    if kind == "symbols":
        symbols = sentencepiece_model(user_defined_symbols=["llama", "ll", "\n"], add_dummy_prefix=False)
        return PieceTokenizer(symbols, kind)
    make_tokenizer("brought" if kind == "both files" else "ours").save(Path("saved"))
    Path("saved/chat_format.json").unlink()
    if kind == "tokenizer.json alone":
        AutoTokenizer.from_pretrained("saved").save_pretrained("saved")
        Path("saved/tokenizer.model").unlink()
    return load_tokenizer(Path("saved"))


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "kind", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "symbols", "both files", "tokenizer.json alone"]
)
def test_llama_cpp_gives_our_ids_with_each_kind_of_tokenizer(kind):
    tokenizer = other_tokenizer(kind)
    save_model(Path("model"), random_model(tokenizer.vocab_size), tokenizer)
    export("--out", "model.gguf")
    with llama_server() as post:
        check_ids(post, tokenizer, 100)
        assert prompt_ids(post, rows(TURNS[:-1])) == tokenizer.encode_chat(TURNS[:-1], ask=True)[0]


def rendered_by_ollama(post, turns):
    return ask_ollama(post, "model", rows(turns), _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.ollama
@pytest.mark.llama_cpp
@pytest.mark.parametrize("published", [False, True])
def test_both_use_the_default_system_prompt_as_text(published):
    make_tokenizer("ours").save(Path("saved"))
    if published:
        Path("saved/chat_template.jinja").write_text(TEMPLATES["zephyr"])
    tokenizer = load_tokenizer(Path("saved"))
    voiced = load_tokenizer(Path("saved"))
    voiced.set_system(SYSTEM)
    save_model(Path("model"), random_model(1000, context=512), voiced)
    export("--out", "model.gguf")
    with ollama() as (post, run), llama_server() as post_llama:
        run("ollama create model -f model.Modelfile")
        for given, meant in [(TURNS[1:4], [Message("system", SYSTEM), *TURNS[1:4]]), (TURNS[:4], TURNS[:4])]:
            ids = tokenizer.encode_chat(meant, ask=True)[0]
            assert prompt_ids(post_llama, rows(given)) == ids
            assert post_llama("tokenize", content=rendered_by_ollama(post, given))["tokens"] == ids


@pytest.mark.ollama
@pytest.mark.llama_cpp
def test_a_model_that_is_only_pretrained_continues_the_text_in_both():
    tokenizer = make_tokenizer("ours")
    model = random_model(1000)
    pretrained = copy.copy(tokenizer)
    pretrained.can_chat = False
    save_model(Path("model"), model, pretrained)
    export("--out", "model.gguf")
    text = [Message("user", "The llama")]
    with ollama() as (post, run), llama_server() as post_llama:
        run("ollama create model -f model.Modelfile")
        assert rendered_by_ollama(post, text) == "The llama"
        assert prompt_ids(post_llama, rows(text)) == tokenizer.encode("The llama")
        options = {"temperature": 0, "max_tokens": 3, "logit_bias": [["a", 99]]}
        reply = post_llama("v1/chat/completions", messages=rows(text), **options)
        assert reply["choices"][0]["message"]["content"] == "aaa"
