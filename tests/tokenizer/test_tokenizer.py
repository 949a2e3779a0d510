import copy
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import ROOT
from toy_tokenizers import (
    HARD,
    SYSTEM,
    TEMPLATES,
    THINKS,
    TURNS,
    corpus,
    make_tokenizer,
    random_texts,
    sentencepiece_model,
    smollm,
    template_ids,
)
from transformers import AutoTokenizer

from cli import UserError
from corpus.examples import Examples
from tokenizer.chat_format import Message
from tokenizer.load import load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer


@pytest.fixture(
    params=[
        "ours",
        "brought",
        "symbols",
        pytest.param("chatglm2", marks=pytest.mark.real_data),
        pytest.param("SmolLM2-135M", marks=pytest.mark.download),
        pytest.param("SmolLM2-135M-Instruct", marks=pytest.mark.download),
    ]
)
def tokenizer(request):
    if request.param == "chatglm2":
        return load_tokenizer(request.getfixturevalue("real_data") / "tokenizers/chatglm2.model")
    return load_tokenizer(smollm(request.param)) if "Smol" in request.param else make_tokenizer(request.param)


def test_text_round_trips_exactly(tokenizer):
    texts = HARD + random_texts(300)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(texts, 2)] == texts


def test_typed_markers_stay_text(tokenizer):
    text = "a".join(tokenizer.controls.values()) + "".join(tokenizer.controls.values())
    ids = tokenizer.encode(text)
    assert tokenizer.encode_batch([text], threads=2) == [ids] and not set(ids) & set(tokenizer.controls)
    controls = []
    for content in ("x", text):
        ids, trained = tokenizer.encode_chat([Message("user", content), Message("assistant", content)])
        controls.append([(i, t) for i, t in zip(ids, trained, strict=True) if i in tokenizer.controls])
        answer = tokenizer.decode([i for i, t in zip(ids, trained, strict=True) if t])
        assert answer == tokenizer.chat.lead + content
    assert controls[0] == controls[1]


def test_streamed_chunks_join_to_the_one_shot_decoding(tokenizer):
    draw = random.Random(0)
    cases = [tokenizer.encode(text) for text in ["𠮷野家 🦙 hello world", *random_texts(100)]]
    cases += [draw.choices(range(min(tokenizer.vocab_size, 400)), k=20) for _ in range(300)]
    for ids in cases:
        assert "".join(tokenizer.decode_stream(ids)) == tokenizer.decode(ids)
    chunks = list(tokenizer.decode_stream(cases[0]))
    assert len(chunks) >= 5 and "\ufffd" not in "".join(chunks)
    head = tokenizer.encode("hello")
    assert "".join(tokenizer.decode_stream(tokenizer.encode("hello the")[len(head) :], head)) == " the"


def test_only_answers_are_trained_and_the_prompt_is_their_prefix(tokenizer):
    ids, trained = tokenizer.encode_chat(TURNS)
    for turn in (2, 4):
        prompt = tokenizer.encode_chat(TURNS[:turn], ask=True)[0]
        answer = tokenizer.encode(tokenizer.chat.lead + TURNS[turn].content) + tokenizer.chat.stop_ids[:1]
        end = len(prompt) + len(answer)
        assert ids[:end] == prompt + answer and all(trained[len(prompt) : end])
        trained[len(prompt) : end] = [False] * len(answer)
    assert not any(trained)


def test_a_saved_folder_gives_the_same_ids_here_and_in_transformers(tokenizer):
    folder = Path("数据 集,v1")
    tokenizer.save(folder)
    again, reference = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for name in ("fingerprint", "chat", "eos_id", "bos_id", "add_bos", "vocab_size"):
        assert getattr(again, name) == getattr(tokenizer, name)
    assert reference.eos_token_id == tokenizer.eos_id and len(reference) == tokenizer.vocab_size
    texts = random_texts(200) + corpus()[:10]
    if not isinstance(tokenizer, PieceTokenizer):  # transformers 5 drops SmolLM2's rule for digits
        texts = [text for text in texts if not any(character.isnumeric() for character in text)]
    for text in texts:
        assert reference.encode(text) == again.encode(text)
        assert reference.decode(again.encode(text)) == text
    for messages in (TURNS, TURNS[1:]):
        assert template_ids(reference, messages) == again.encode_chat(messages)[0]
        assert (
            template_ids(reference, messages[:-1], ask=True) == again.encode_chat(messages[:-1], ask=True)[0]
        )


def test_a_one_token_answer_has_two_targets():
    tokenizer = make_tokenizer("ours")
    ids, trained = tokenizer.encode_chat([Message("user", "q"), Message("assistant", "a")])
    assert ids[-2:] == [*tokenizer.encode("a"), tokenizer.eos_id] and trained == [False] * 3 + [True] * 2


def test_one_long_line_is_learned_from():
    tokenizer = train_tokenizer(["羊驼" * 25_000 + " zebra" * 10_000], 280)
    assert len(tokenizer.encode("羊驼")) == len(tokenizer.encode(" zebra")) == 1


def test_a_vocabulary_too_large_shrinks_and_says_so(capsys):
    tokenizer = train_tokenizer(["hello world"], 5000)
    assert f"only {tokenizer.vocab_size} pieces" in capsys.readouterr().err
    assert len(tokenizer.encode("hello world")) == 2


@pytest.mark.parametrize("size", [268, 269, 300, 512])
def test_a_vocabulary_too_small_for_the_alphabet_keeps_its_size(size):
    text = "".join(map(chr, range(0x4E00, 0x5E00)))
    tokenizer = train_tokenizer([text, *corpus()], size)
    assert tokenizer.vocab_size == size and tokenizer.decode(tokenizer.encode(text + " a")) == text + " a"


def test_training_repeats():
    assert train_tokenizer(corpus(), 1000).fingerprint == make_tokenizer("ours").fingerprint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "unigram"}, "not a BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "rewrites characters"),
        ({"remove_extra_whitespaces": True}, "drops white space"),
        ({"byte_fallback": False}, "byte_fallback"),
        ({"eos_id": -1}, "no end token"),
    ],
)
def test_other_kinds_of_sentencepiece_are_refused(options, cause):
    Path("other.model").write_bytes(sentencepiece_model(**options))
    with pytest.raises(UserError, match=f"other.model: .*{cause}"):
        load_tokenizer(Path("other.model"))


@pytest.mark.parametrize("kept", [0, 1, 500])
def test_a_truncated_model_is_refused(kept):
    Path("cut.model").write_bytes(make_tokenizer("ours").model_bytes[:kept])
    with pytest.raises(UserError, match="cut.model"):
        load_tokenizer(Path("cut.model"))


def test_a_newer_format_is_refused():
    make_tokenizer("ours").save(Path())
    Path("chat_format.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer format_version"):
        load_tokenizer(Path())


def test_training_and_saving_need_no_extra():
    blocked = ["torch", "transformers", "tokenizers"]
    code = (
        f"import sys, pathlib; sys.modules.update(dict.fromkeys({blocked}))\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tokenizer import load, train\n"
        "train.train_tokenizer(['a b'], 300).save(pathlib.Path()); load.load_tokenizer(pathlib.Path())"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert Path("tokenizer.json").exists()


def publish(template, keep="tokenizer.json"):
    """A stranger's folder, and transformers' reading of it."""
    make_tokenizer("llama2").save(Path("whole"))
    Path("whole/chat_template.jinja").write_text(template)
    Path("published").mkdir()
    for name in (keep, "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(Path("whole") / name, "published")
    return Path("published"), AutoTokenizer.from_pretrained("whole")


@pytest.mark.parametrize("keep", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_published_template_is_kept(name, keep):
    folder, reference = publish(TEMPLATES[name], keep)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.add_bos and tokenizer.chat.stop_ids == [2]
    tokenizer.save(Path("saved"))
    assert load_tokenizer(Path("saved")).chat == tokenizer.chat
    for other in (reference, AutoTokenizer.from_pretrained("saved")):
        for messages in [TURNS[1:]] if name == "inst" else [TURNS, TURNS[1:]]:
            assert tokenizer.encode_chat(messages)[0] == template_ids(other, messages)
            assert tokenizer.encode_chat(messages[:-1], ask=True)[0] == template_ids(
                other, messages[:-1], ask=True
            )
    if name == "inst":
        with pytest.raises(UserError, match="no 'system' role"):
            tokenizer.encode_chat(TURNS)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ loop.index }}{{ m.content }}</s>{% endfor %}", "in place of"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "control token"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for", "published"),
    ],
)
def test_other_templates_are_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        load_tokenizer(publish(template)[0])


@pytest.mark.download
def test_smollm_keeps_its_own_format():
    folder = smollm("SmolLM2-135M-Instruct")
    tokenizer, reference = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert "named SmolLM" in tokenizer.chat.template
    for messages in (TURNS, TURNS[1:]):
        assert tokenizer.encode_chat(messages)[0] == template_ids(reference, messages)


def with_system(tokenizer, *texts):
    voiced = copy.copy(tokenizer)
    for text in texts:
        voiced.set_system(text)
    return voiced


def tokenize_for_tuning(tokenizer, *chats):
    Path("chats.jsonl").write_text("\n".join(json.dumps([turn._asdict() for turn in chat]) for chat in chats))
    return list(Examples([], tokenizer, 999).encode(Path("chats.jsonl")))


def check_default_system(tokenizer):
    voiced = with_system(tokenizer, "An earlier one " + SYSTEM, SYSTEM)
    assert voiced.chat == with_system(tokenizer, SYSTEM).chat and voiced.fingerprint == tokenizer.fingerprint
    voiced.save(Path("voiced"))
    again, reference = load_tokenizer(Path("voiced")), AutoTokenizer.from_pretrained("voiced")
    for given, meant in [(TURNS[1:], [Message("system", SYSTEM), *TURNS[1:]]), (TURNS, TURNS)]:
        assert voiced.encode_chat(given) == again.encode_chat(given) == tokenizer.encode_chat(meant)
        rendered = [
            reference.apply_chat_template([turn._asdict() for turn in turns], tokenize=False)
            for turns in (given, meant)
        ]
        assert rendered[0] == rendered[1] and meant[0].content in rendered[0]
        assert template_ids(reference, given) == voiced.encode_chat(given)[0]
        assert tokenize_for_tuning(again, given)


def test_a_default_system_prompt_is_text_and_gives_way_to_a_conversations_own(tokenizer):
    before = tokenizer.encode_chat(TURNS[1:])
    check_default_system(tokenizer)
    assert tokenizer.encode_chat(TURNS[1:]) == before


@pytest.mark.parametrize("name", ["zephyr", "headers"])
def test_a_published_template_takes_a_default_system_prompt(name):
    check_default_system(load_tokenizer(publish("\n" + TEMPLATES[name].replace("{{ bos_token }}", ""))[0]))


def test_a_system_prompt_that_cannot_stay_text_or_has_no_place_is_refused():
    for text, cause in [("Stop at </s>.", "control token"), ("\udcff", "UTF-8"), (" ", "empty")]:
        with pytest.raises(UserError, match=cause):
            make_tokenizer("ours").set_system(text)
    with pytest.raises(UserError, match="no system message"):
        load_tokenizer(publish(TEMPLATES["inst"])[0]).set_system("Be brief.")


def test_a_conversation_that_the_template_writes_otherwise_is_refused():
    tokenizer = load_tokenizer(publish(THINKS)[0])
    for each in (tokenizer, with_system(tokenizer, "Be brief.")):
        assert tokenize_for_tuning(each, TURNS)
        with pytest.raises(UserError, match="line 2: .*<think>Hm.*in place of.*<think></think>"):
            tokenize_for_tuning(each, TURNS, [TURNS[1], Message("assistant", "<think>Hm.</think>Yes.")])


def test_a_template_is_given_what_transformers_gives_it():
    template = "{% if tools is not none %}Tools{% endif %}{{ pad_token }}" + TEMPLATES["zephyr"]
    folder, reference = publish(template)
    assert load_tokenizer(folder).encode_chat(TURNS)[0] == template_ids(reference, TURNS)


@pytest.mark.parametrize("template", ["", TEMPLATES["zephyr"], TEMPLATES["headers"]])
def test_any_default_system_prompt_is_read_back_as_it_was_trained(template):
    folder, _ = publish(template, keep="tokenizer.model")
    tokenizer = load_tokenizer(folder)
    for text in filter(str.strip, random_texts(12)):
        with_system(tokenizer, text).save(Path("voiced"))
        expected = tokenizer.encode_chat([Message("system", text), *TURNS[1:]])
        assert load_tokenizer(Path("voiced")).encode_chat(TURNS[1:]) == expected
