import copy
import io
import random
import sys
from pathlib import Path

import pytest
import torch
from chat_models import ANSWERS, QUESTIONS, random_model, save_random_model, save_taught_model
from scripts import call, spawn
from toy_tokenizers import make_tokenizer, smollm
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import chat
import export
from inference.generation import Generator, Sampling, continuation, fit_conversation
from inference.opening import open_model
from saved_models.weights import save_model
from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer


@pytest.fixture(params=["ours", pytest.param("chatglm2", marks=pytest.mark.real_data)])
def tokenizer(request):
    if request.param == "ours":
        return make_tokenizer("ours")
    return load_tokenizer(request.getfixturevalue("real_data") / "tokenizers/chatglm2.model")


def converse(monkeypatch, lines, *flags):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))
    call("chat", "--model", "model", "--temperature", 0, *flags)


def reference_answer(folder, messages, limit=40):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=limit)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True), ids.tolist()


def test_a_conversation_matches_transformers_and_stops_by_itself(tokenizer, monkeypatch, capsys):
    save_taught_model(tokenizer, "model")
    converse(monkeypatch, [QUESTIONS[0], "", QUESTIONS[1]])
    assert capsys.readouterr() == ("\n".join(ANSWERS) + "\n", "")
    messages = []
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        messages.append({"role": "user", "content": question})
        assert reference_answer("model", messages) == (answer, [*tokenizer.encode(answer), tokenizer.eos_id])
        messages.append({"role": "assistant", "content": answer})


def test_standard_output_holds_the_answer_alone_in_a_c_locale():
    save_taught_model(make_tokenizer("ours"), "out/sft/数据 集,v1/final")
    Path("out/sft/数据 集,v1/settings.json").write_text('{"kind": "sft"}')
    done = spawn("chat", "--prompt", QUESTIONS[0], "--temperature", 0, env={"LC_ALL": "C"})
    assert (done.returncode, done.stdout) == (0, ANSWERS[0] + "\n") and "数据 集,v1" in done.stderr


def test_a_reused_cache_gives_what_no_cache_gives():
    model, draw = random_model(50), random.Random(0)
    generator, ids = Generator(model, 50, Sampling(temperature=0)), []
    for _ in range(25):
        ids = ids[: draw.randrange(30)] + draw.choices(range(50), k=draw.randrange(not ids, 6)) or [1]
        for token in generator.generate(list(ids), draw.randrange(1, 6), []):
            assert token == model(torch.tensor([ids]))[0, -1].argmax()
            ids.append(token)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_raw_text_is_continued_as_transformers_does_from_before_its_last_token(penalty, capsys):
    _, tokenizer = save_random_model()
    *prompt, last = tokenizer.encode("hello the")
    pieces = AutoTokenizer.from_pretrained("model").convert_ids_to_tokens(range(tokenizer.vocab_size))
    fitting = [token for token, piece in enumerate(pieces) if piece.startswith(pieces[last])]
    assert len(fitting) > 1
    ids = AutoModelForCausalLM.from_pretrained("model").generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=61,
        repetition_penalty=penalty,
        prefix_allowed_tokens_fn=lambda _, ids: fitting if len(ids) == len(prompt) else range(len(pieces)),
    )[0]
    flags = ["--raw", "--temperature", 0, "--max_new_tokens", 60, "--repetition_penalty", penalty]
    call("chat", "--model", "model", "--prompt", "hello the", *flags)
    assert "hello the" + capsys.readouterr().out == tokenizer.decode(ids.tolist()) + "\n"


class Reciter:
    """Stands in for a model that knows one text, in the tokens that training would give it."""

    context, sampling = 100, Sampling()

    def __init__(self, tokenizer, text):
        self.ids, self.start = tokenizer.encode(text), tokenizer.start_id

    def generate(self, prompt, count, stop_ids, first_ids):
        prompt = prompt[1:] if prompt[0] == self.start else prompt
        self.recites = self.ids[: len(prompt)] == prompt and self.ids[len(prompt)] in first_ids
        return self.ids[len(prompt) :] if self.recites else first_ids[:1]


@pytest.mark.parametrize("kind", ["ours", "llama2", pytest.param("SmolLM2-135M", marks=pytest.mark.download)])
def test_a_raw_prompt_may_end_anywhere(kind):
    tokenizer = load_tokenizer(smollm(kind)) if "Smol" in kind else make_tokenizer(kind)
    text, healed = "the llama 𠮷你好，世界。🦙\n  other", 0
    reciter = Reciter(tokenizer, text)
    for end in range(1, len(text), 3 if "Smol" in kind else 1):
        ids = tokenizer.encode(text[:end])
        rest = "".join(continuation(reciter, tokenizer, text[:end]))
        known = reciter.ids[: len(ids)]
        assert reciter.recites == (ids[:-1] == known[:-1] and tokenizer.decode(known).startswith(text[:end]))
        if reciter.recites:
            assert rest == text[end:]
            healed += ids != known
    assert healed


def test_raw_text_goes_on_past_the_context():
    model = random_model(50, context=16)
    ids = list(Generator(model, 50, Sampling(temperature=0)).generate([1] * 30, 40, []))
    assert len(ids) == 40 and ids[1] == model(torch.tensor([[1] * 7 + ids[:1]]))[0, -1].argmax()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (3, 1.0), (0, 0.5), (5, 0.7), (99, 1e-9)])
def test_draws_follow_the_distribution_of_transformers(top_k, top_p):
    model = random_model(12)
    logits = TopKLogitsWarper(top_k or 12)(None, model(torch.tensor([[1]]))[:, -1].detach() / 1.5)
    expected = TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0]
    generator = Generator(model, 12, Sampling(temperature=1.5, top_k=top_k, top_p=top_p, seed=0))
    output = model(torch.tensor([[1]])).detach()
    model.forward = lambda *_, **__: output  # the same for every draw
    draws = torch.tensor([next(generator.generate([1], 1, [])) for _ in range(600)])
    shares = draws.bincount(minlength=12) / 600
    assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().max() < 0.06


def test_rows_beyond_the_tokenizer_are_never_sampled():
    assert set(
        Generator(random_model(100), 5, Sampling(temperature=100, top_k=0, seed=0)).generate([1], 150, [])
    ) == set(range(5))


def test_a_seed_repeats_an_answer(capsys):
    save_random_model()
    answers = []
    for seed in (1, 1, 2):
        call("chat", "--model", "model", "--prompt", "hi", "--seed", seed, "--max_new_tokens", 10)
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


def test_the_oldest_turns_go_when_the_context_is_full(monkeypatch, capsys):
    _, tokenizer = save_random_model(context=48)
    prompts, generate = [], Generator.generate
    monkeypatch.setattr(Generator, "generate", lambda self, *a: prompts.append(a[0]) or generate(self, *a))
    converse(monkeypatch, [*"012345", "7" * 60, "8"], "--max_new_tokens", 3)
    assert len(prompts) == 7 and max(map(len, prompts)) <= 45
    user = tokenizer.chat.prefix["user"][0]
    asked = [tokenizer.decode([prompts[-1][at + 1]]) for at, token in enumerate(prompts[-1]) if token == user]
    assert prompts[-1][0] == user and 2 <= len(asked) < 7 and "0123458".endswith("".join(asked))
    notices = capsys.readouterr().err
    assert "dropped the oldest" in notices and "takes 62 tokens" in notices and "--max_new_tokens" in notices


def test_the_system_message_outlives_dropped_turns_and_a_clear(monkeypatch, capsys):
    _, tokenizer = save_random_model(context=48)
    prompts, generate = [], Generator.generate
    monkeypatch.setattr(Generator, "generate", lambda self, *a: prompts.append(a[0]) or generate(self, *a))
    converse(monkeypatch, [*"0123456", " /clear", "0"], "--max_new_tokens", 3, "--system", "Be brief.")
    first = tokenizer.encode_chat([Message("system", "Be brief."), Message("user", "0")], ask=True)[0]
    assert len(prompts) == 8 and prompts[0] == prompts[-1] == first and max(map(len, prompts)) <= 45
    assert all(prompt[: len(first) - 2] == first[:-2] for prompt in prompts)
    assert len(prompts[-2]) > len(first) and "dropped the oldest" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="not --raw"):
        call("chat", "--system", "Be brief.", "--raw")


@pytest.mark.parametrize("place", ["final", "checkpoints/step_000003"])
def test_a_model_that_was_only_pretrained_continues_the_text(place, capsys):
    def answer(*flags):
        call("chat", "--model", "run", "--prompt", "hi", "--max_new_tokens", 5, "--temperature", 0, *flags)
        return capsys.readouterr().out

    Path("run").mkdir()
    Path("run/settings.json").write_text('{"kind": "pretrain"}')  # which may have begun with a chat model
    tokenizer = copy.copy(make_tokenizer("ours"))
    for can_chat in (True, False):
        tokenizer.can_chat = can_chat
        save_model(Path("run", place), random_model(1000), tokenizer)
        assert (answer() != answer("--raw")) == can_chat
    with pytest.raises(SystemExit, match="only pretrained"):
        answer("--system", "Be brief.")


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("flags", [[], ["--raw"]])
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_prompt_from_standard_input_is_one_message(flags, start, newline, monkeypatch, capsys):
    save_random_model()
    lines = ["  你好 \ufffd", "", "/clear"]
    pipe(monkeypatch, (start + newline.join(lines) + newline).encode())
    printed = []
    for prompt in ("-", "\n".join(lines)):
        call("chat", "--model", "model", "--prompt", prompt, "--seed", 0, "--max_new_tokens", 20, *flags)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and printed[0].strip()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        ("你好".encode("gbk"), "not UTF-8"),
        ("hi".encode("utf-16"), "not UTF-8"),
    ],
)
def test_standard_input_that_holds_no_message_is_refused(content, cause, monkeypatch):
    pipe(monkeypatch, content)
    with pytest.raises(SystemExit, match=f"standard input is {cause}"):
        call("chat", "--prompt", "-")


def test_python_callers_give_paths_as_strings_or_paths(capsys):
    save_taught_model(make_tokenizer("ours"), "model")
    export.main(export.Settings(out="stock", model=Path("model")))
    chat.main(chat.Settings(model="stock", prompt=QUESTIONS[0], temperature=0))
    assert capsys.readouterr().out.endswith(f"\n{ANSWERS[0]}\n")


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--temperature", -1), ("--temperature", "nan"), ("--top_k", -1), ("--top_p", 0), ("--seed", 2**70),
     ("--max_new_tokens", 0), ("--repetition_penalty", 0), ("--device", "tpu"), ("--prompt", "\udcff"),
     ("--system", "\udcff")],
)  # fmt: skip
def test_a_bad_flag_is_named(flag, value):
    with pytest.raises(SystemExit, match=f"error: {flag}"):
        call("chat", flag, value)


def test_a_tokenizer_larger_than_the_model_is_refused():
    save_model(Path("model"), random_model(50), make_tokenizer("ours"))
    with pytest.raises(SystemExit, match="50 embeddings"):
        call("chat", "--model", "model", "--prompt", "hi")


@pytest.mark.slow
@pytest.mark.download
def test_smollm_gives_the_logits_and_the_answer_of_transformers(capsys):
    folder, question = smollm("SmolLM2-135M-Instruct"), "What is the capital of France?"
    model, tokenizer = open_model(str(folder), "cpu")
    ids = torch.tensor([tokenizer.encode_chat([Message("user", question)], ask=True)[0]])
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
        torch.testing.assert_close(model(ids), expected, atol=1e-3, rtol=0)
    answer, ids = reference_answer(folder, [{"role": "user", "content": question}], limit=80)
    call("chat", "--model", folder, "--prompt", question, "--temperature", 0, "--max_new_tokens", 80)
    assert capsys.readouterr().out == answer + "\n" and "Paris" in answer and ids[-1] == tokenizer.eos_id


@pytest.mark.parametrize("turns", range(1, 6))
def test_a_full_context_never_costs_the_question(turns):
    messages = [Message(("user", "assistant")[at % 2], "llama " * 40) for at in range(turns, 0, -1)]
    question = Message("user", "你好")
    assert fit_conversation(make_tokenizer("ours"), [*messages, question], 24, 4) == [question]


@pytest.mark.parametrize("limit, cause", [(3, "--max_new_tokens"), (99, "the end of the context")])
def test_an_answer_that_is_cut_off_says_by_what(limit, cause, capsys):
    save_random_model(context=24)
    call("chat", "--model", "model", "--prompt", "hi", "--temperature", 0, "--max_new_tokens", limit)
    assert f"(Cut off by {cause}.)" in capsys.readouterr().err
