"""Files that could pass for something else, and must not be read as it."""

import json
from pathlib import Path

import numpy as np
import pytest
from scripts import call

from corpus.reading.reader import Reader


def write(name, text):
    Path(name).write_text(text, "utf-8")
    return Path(name)


@pytest.mark.parametrize("title", ["Content,", "TEXT", "Story;;\n"])
def test_a_title_that_spells_a_field_is_not_the_header(title):
    path = write("table.csv", f"{title}\nid,text\n1,one\n2,two\n")
    assert [text for _, text in Reader().documents(path)] == ["one", "two"]


@pytest.mark.parametrize("passage", ["context", "input"])
@pytest.mark.parametrize("fields", ["prompt output", "question answer", "question response"])
def test_a_passage_beside_the_prompt_is_kept(fields, passage):
    record = dict(zip(fields.split(), ("Who?", "Bob"), strict=True)) | {passage: "Bob ran."}
    ((_, (messages,)),) = Reader().conversations(write("pairs.jsonl", json.dumps(record)))
    assert messages == [("user", "Who?\nBob ran."), ("assistant", "Bob")]


def test_every_line_that_an_open_quote_swallows_is_counted_and_shown(toy, capsys):
    write("pairs.csv", 'prompt,answer\nq1,"oops\nq2,a2\nq3,say "hi"\nq4,a4\n')
    call("sft", "--init_from", toy.base, "--data", "pairs.csv", "--show", 5, "--skip_bad_records")
    shown = capsys.readouterr().out
    assert "q4" in shown and "a quote is misplaced: 3" in shown


@pytest.mark.parametrize("width", ["<u4", "<i8"])
def test_bare_tokens_of_another_width_are_refused(toy, width):
    np.arange(3, 1003).astype(width).tofile("wide.bin")
    with pytest.raises(SystemExit, match="wide.bin holds ids wider"):
        call("pretrain", "--data_dir", ".", "--tokenizer", toy.data)


def test_an_unknown_header_of_choices_is_named(toy):
    write("quiz.csv", "question,first,second,third,fourth,answer\n1+1?,1,2,3,4,B\n")
    with pytest.raises(SystemExit, match="unknown layout.*the fields question, A"):
        call("eval", "--model", toy.base, "--data", "quiz.csv")
