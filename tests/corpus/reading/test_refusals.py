"""A refusal names the field, shows a layout that is read, and advises only flags that work."""

import json
import re
from pathlib import Path

import pytest
from data_files import documents, lines, pairs, save, table
from scripts import ROOT

from cli import UserError
from corpus.reading.files import find_files, find_splits
from corpus.reading.reader import Reader
from inference.eval_data import read_prompts

READ = {
    "text": Reader.documents,
    "chat": Reader.conversations,
    "pair": lambda reader, path: reader.conversations(path, pairs=True),
    "prompt": read_prompts,
}
TURNS = [{"role": "user", "content": "Name a fruit."}, {"role": "assistant", "content": "A pear."}]
REPLIES = [{"role": "assistant", "text": text} for text in ("A pear.", "A plum.")]
NUMBERED_TURNS = {"note": "Be brief.", "chat": {"turn_1": {"Human": "What is hay?", "MOSS": "Dried grass."}}}
SPLITS = {"train": [["Hello", "Hi"], ["Eaten?", "Yes"]], "valid": [["Night", "Sleep well"]]}
NAMED_REPLIES = {"prompt_field": "text", "answer_field": "replies"}


def refusal(kind, path, **flags):
    with pytest.raises(UserError) as raised:
        list(READ[kind](Reader(**flags), path))
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "record", "flags", "field"),
    [
        ("chat", {"text": "Name a fruit.", "replies": REPLIES}, NAMED_REPLIES, "'replies'"),
        ("chat", {"text": "Name a fruit.", "replies": REPLIES}, {}, "'replies'"),
        ("chat", {"prompt": "Name a fruit.", "responses": ["A pear.", "A plum."]}, {}, "'responses'"),
        ("chat", {"prompt": "Name a fruit.", "answer": ["A pear.", "A plum."]}, {}, "'answer'"),
        ("chat", {"prompt": TURNS[:1], "completion": REPLIES}, {}, "'completion'"),
        ("chat", {"question": "Why?", "history": "It slipped.", "answer": "Ice."}, {}, "'history'"),
        ("chat", NUMBERED_TURNS, {"prompt_field": "chat"}, "chat"),
        ("chat", NUMBERED_TURNS | {"id": "7"}, {}, "chat"),
        ("chat", SPLITS, {"prompt_field": "train"}, "'train'"),
        ("chat", SPLITS, {}, "train"),
        ("chat", {"rows": [{"q": "1", "a": "2"}, {"q": "3", "a": "4"}]}, {"prompt_field": "rows"}, "'rows'"),
        ("chat", {"messages": [{"who": "me", "said": "hi"}]}, {}, "'messages'"),
        ("chat", {"messages": [{"role": "user", "content": {"a": 1}}]}, {}, "'content'"),
        ("pair", {"ask": "q", "good": "a", "bad": "r"}, {}, "good"),
        ("text", {"text": {"en": "a"}}, {}, "'text'"),
        ("text", NUMBERED_TURNS, {}, "chat"),
        ("prompt", {"id": 1, "task": {"en": "a"}}, {}, "task"),
    ],
)
def test_where_no_flag_helps_the_plain_layout_is_shown_and_is_read(kind, record, flags, field):
    cause, *_, layout = refusal(kind, save("a.jsonl", lines([record])), **flags).split("\n")
    assert field in cause and "--" not in cause
    filled = layout.replace("...", "a", 2).replace("...", "b")
    assert len(list(READ[kind](Reader(), save("b.jsonl", filled)))) == 1


@pytest.mark.parametrize(
    ("kind", "record", "flags"),
    [
        ("text", {"id": "1", "body": "A pear."}, {"text_field": "body"}),
        ("chat", {"ask": "Why?", "say": "So."}, {"prompt_field": "ask", "answer_field": "say"}),
        ("chat", {"ask": "Why?", "answer": "So."}, {"prompt_field": "ask"}),
        ("chat", {"id": "1", "talk": TURNS}, {"prompt_field": "talk"}),
        ("pair", {"ask": "Why?", "chosen": "Because.", "rejected": "No."}, {"prompt_field": "ask"}),
        ("prompt", {"question_id": 1, "turns": ["What is hay?", "Shorter."]}, {"prompt_field": "turns"}),
    ],
)
def test_the_flags_that_are_advised_work(kind, record, flags):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    for path in (save("a.jsonl", lines([record])), save("a.csv", table([record, cells]))):
        message = refusal(kind, path)
        assert re.findall(r"--(\w+)", message) == list(flags) and "output" not in message
        assert len(list(READ[kind](Reader(**flags), path))) == 1


def test_skipping_is_advised_only_if_it_leaves_something():
    assert "--skip_bad_records" not in refusal("text", save("a.jsonl", "7\n8\n"))
    assert "--skip_bad_records" in refusal("text", save("a.jsonl", '7\n8\n"good"\n'))


ARTICLES = [{"id": number, "text": "羊驼" * 1000} for number in range(3)]


@pytest.mark.parametrize(
    "content",
    [
        lines(ARTICLES),
        json.dumps(ARTICLES),
        json.dumps(ARTICLES[0], indent=1),
        '["a", "b"]',
        '{"a": 1}\n' * 2,
    ],
    ids=["lines", "array", "indented", "strings", "short"],
)
def test_json_under_another_name_is_refused_by_every_reader(content):
    rename = "holds JSON.*Rename.*\\.jsonl"
    for name in ("a.txt", "a.md", "a.txt.gz", "a.csv"):
        path = save(name, "\ufeff" + content)
        assert re.search(rename, refusal("text", path, text_field="text"))
        assert re.search(rename, refusal("prompt", path))
    save("wiki/AA/wiki_00", content)
    save("wiki/README.md", "Articles.")
    for source, plain_text in (("wiki", True), (save("a.log", content), True), ("a.txt", False)):
        with pytest.raises(UserError, match=rename):
            find_files([source], plain_text)


@pytest.mark.parametrize(
    "text", ['{"title": "Hay"}\n\nHay is grass.', "[1] Hay is grass.", '"Hay," she said.']
)
def test_prose_that_opens_like_json_is_prose(text):
    assert documents(save("a.md", text)) == [text]


def test_a_notebook_beside_notes_is_only_passed_over():
    save("notes/a.ipynb", '{"cells": []}')
    page = save("notes/a.md", "Hay.")
    assert find_files(["notes"]) == [page]


def test_a_file_whose_answers_are_mostly_placeholders_is_refused():
    def chats(*answers):
        return save("a.jsonl", lines({"q": "Who?", "a": answer} for answer in answers))

    assert "{{name}} is an unfilled placeholder" in refusal(
        "chat", chats("我是{{ bot name }}", "I am {{name}}", "Me")
    )
    assert len(pairs(chats("I am {{name}}", "Me"))) == 2
    for lesson in ("Write `{{ user }}`.", "```\n<p>{{ user }}</p>\n```", r"\frac{{ab}}{{cd}}", "{{1, 2}}"):
        assert pairs(chats(lesson)) == [("Who?", lesson)]


def test_a_history_in_words_is_named_as_unused_beside_named_fields():
    reader = Reader(prompt_field="question", answer_field="answer")
    path = save("a.csv", "question,history,answer\nWhy?,It slipped.,Ice.\n")
    assert [chat for _, (chat,) in reader.conversations(path)] == [[("user", "Why?"), ("assistant", "Ice.")]]
    assert reader.notes() == ["fields not used: 'history' (1)"]


def test_a_validation_split_larger_than_the_training_one_is_refused_unless_it_is_named():
    save("set/train/a.txt", "short")
    save("set/dev/a.txt", "much longer")
    with pytest.raises(UserError, match="larger than.*set/dev/a.txt.*--val_data"):
        find_splits(["set"], [], plain_text=True)
    assert find_splits(["set"], ["set/dev"], plain_text=True)[-1].validation == [Path("set/dev/a.txt")]


def test_the_manuals_conversion_gives_a_file_that_is_read():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text("utf-8"), re.DOTALL)
    dialogues = {"train": [["你好", "你好呀"], ["Eaten?", "Yes", "What?", "Hay"]]}
    save("dialogues.json", json.dumps(dialogues, ensure_ascii=False))
    exec(code, {})
    assert pairs(Path("chats.jsonl")) == list(map(tuple, dialogues["train"]))


def test_a_page_that_shows_a_rendered_chat_is_refused_at_the_marker():
    page = "My notes.\n\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    assert re.match(r"notes.md, line 4: .*'Hi<\|im_end\|>'", refusal("text", save("notes.md", page)))
