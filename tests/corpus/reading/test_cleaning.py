"""Markers of other models, and tokenizers that lose text."""

import json
from pathlib import Path

import pytest
from data_files import documents, lines, pairs, save
from scripts import call
from tokenizers import normalizers
from toy_tokenizers import ascii_tokenizer

from cli import UserError
from corpus.finetuning import load_finetuning
from corpus.reading.reader import Reader
from corpus.reading.round_trip import RoundTrip


@pytest.mark.parametrize(
    "marked",
    [
        "{}</s>",
        "<s> {} </s></s>\n",
        "{}<|im_end|>\n<|endoftext|>",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant",
        "<s>[INST] {} [/INST]",
        "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
        "<bos><start_of_turn>model\n{}<end_of_turn>",
        "{}<｜end▁of▁sentence｜>",
        "{}<eoa>" + "<pad>" * 500,
    ],
)
def test_a_marker_at_the_edge_of_a_turn_or_a_document_is_removed(marked):
    path = save("a.jsonl", lines([{"prompt": marked.format("Why?"), "answer": marked.format("A </s> b.")}]))
    assert pairs(path) == [("Why?", "A </s> b.")] and documents(path) == ["Why?\nA </s> b."]
    reader = Reader()
    found = reader.documents(save("b.jsonl", lines([{"text": marked.format("A pear.")}])))
    assert [text for _, text in found] == ["A pear."] and reader.counts == {"markers such as </s> removed": 1}


@pytest.mark.parametrize(
    "text",
    [
        "<b>a</b>",
        "Use <s>old</s>",
        "see [1]",
        "x <| f |>",
        "<think>a</think>",
        "Use <|user|>, <|assistant|>.",
        " a\n",
    ],
)
def test_other_brackets_and_markers_inside_a_sentence_stay(text):
    path = save("a.jsonl", lines([{"text": text, "q": text, "a": text}]))
    assert documents(path) == [text] and pairs(path) == [(text, text)]


def test_the_cuts_in_a_long_text_are_not_edges():
    text = "Write" + " </s>" * 3000 + " there."
    assert "".join(documents(save("a.txt", f"<s>{text}</s>"))) == text


@pytest.mark.parametrize(
    "chat",
    [
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>",
        "<s>[INST] Hi [/INST] Hello</s>",
        "<|user|>\nHi</s>\n<|assistant|>\nHello",
        "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nHello",
        "<|start_header_id|>user<|end_header_id|>Hi<|start_header_id|>assistant<|end_header_id|>Hello",
    ],
)
def test_a_whole_rendered_chat_in_one_field_is_refused(chat):
    for read, record in (
        (documents, {"text": chat}),
        (pairs, {"q": "q", "a": chat}),
        (pairs, {"q": chat, "a": "a"}),
    ):
        with pytest.raises(UserError, match="line 1: a whole rendered chat in one field.*Split it"):
            read(save("a.jsonl", lines([record])))


def test_a_tokenizer_that_loses_the_text_is_refused():
    tokenizer = ascii_tokenizer()
    path = save("a.jsonl", lines([{"q": "Where?", "a": "On the 山上 hill."}]))
    message = "a.jsonl: the tokenizer loses text in 1 of 1 records.*山上 hill.' comes back as .*the  hill"
    with pytest.raises(SystemExit, match=message):
        call("data_process", path, "--tokenizer", "ascii")
    with pytest.raises(UserError, match=message):
        load_finetuning([str(path)], tokenizer, 64, 0, "utf-8", False)
    with pytest.raises(UserError, match="loses text"):
        list(
            Reader(round_trip=RoundTrip(tokenizer)).conversations(
                save("b.json", lines([{"q": "q", "chosen": "a", "rejected": "山"}])), pairs=True
            )
        )


def test_a_rare_loss_is_dropped_and_counted_however_late_it_comes():
    ascii_tokenizer()
    texts = [
        f"Llama {number} is on the hill. " * 20 + "山" * (number in (0, 701, 903)) for number in range(1000)
    ]
    call("data_process", save("a.jsonl", lines({"text": text} for text in texts)), "--tokenizer", "ascii")
    meta = json.loads(Path("data/pretrain/meta.json").read_text())
    assert meta["documents"] == 997 and meta["skipped"] == {
        "dropped: the tokenizer loses some of its text": 3
    }


def test_a_loss_that_no_single_character_shows_is_found_by_sampling():
    reader = Reader(round_trip=RoundTrip(ascii_tokenizer(normalizers.Replace("  ", " "))))
    texts = ["a llama " * 100] * 400 + ["def f():\n    pass\n" * 40] * 400
    with pytest.raises(UserError, match="loses text in [34].. of 800 records"):
        list(reader.documents(save("a.jsonl", lines({"text": text} for text in texts))))
