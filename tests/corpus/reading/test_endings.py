"""Where one document ends and the next begins."""

import random

import pytest
from data_files import documents, lines, parquet, save, table

from cli import UserError
from corpus.reading.reader import Reader
from corpus.reading.text_files import Continuation


def in_every_format(text):
    yield save("a.txt", text)
    yield save("a.jsonl", lines([{"text": text}]))
    yield save("a.csv", table([["text"], [text]]))
    yield save("a.parquet", parquet([{"text": text}]))


def whole_documents(path, **options):
    whole = []
    for piece in documents(path, **options):
        whole.append(whole.pop() + piece if isinstance(piece, Continuation) else piece)
    return whole


@pytest.mark.parametrize(
    "form",
    [
        "{}</s>\n",
        "{} </s> \r\n\r\n",
        "<s>{}</s>\n",
        "<s>{}</s> ",
        "<|im_start|>{}<|im_end|>",
        "{}\n<eos>\n",
        "{}<|endoftext|>",
        "{}\n<|endoftext|>\n",
        "{}<|im_end|><|endoftext|>",
        "{}<｜end▁of▁sentence｜>\n",
    ],
)
def test_a_marker_that_ends_a_line_ends_a_document(form):
    stories = ["A fox ran.\nIt hid.", "AI: a short history", "羊驼吃草。"]
    for path in in_every_format("".join(map(form.format, stories))):
        reader = Reader()
        assert [text for _, text in reader.documents(path)] == stories, path
        assert reader.counts == {"markers such as </s> removed": 3}, path


@pytest.mark.parametrize(
    "text",
    ["Was <s>ten</s>\nand is five.", "A list\n<s>old</s> <s>older</s>\nnew", "Type </s> to end.\nThen go."],
)
def test_html_and_a_marker_inside_a_line_end_nothing(text):
    for path in in_every_format(text):
        assert documents(path) == [text], path


@pytest.mark.parametrize("seed", range(10))
def test_documents_of_any_length_come_back_whole(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 50, 4000, 8000]) + rng.randrange(12) - 12 for _ in range(20)]
    stories = ["a" + "".join(rng.choices("字 b\n<[", k=max(0, length))) + "z" for length in lengths]
    text = "".join(story + rng.choice(["</s>\n", "<|endoftext|>", "\n<|eot_id|>\n\n"]) for story in stories)
    for path in in_every_format(text):
        assert whole_documents(path) == stories, path


@pytest.mark.parametrize("seed", range(5))
def test_split_lines_takes_each_line_of_a_text_file_whole(seed):
    rng = random.Random(seed)
    texts = [f"{number} " + "word " * rng.choice([0, 9, 799, 3000]) + "end" for number in range(20)]
    text = "".join(line + rng.choice(["\n", "\r\n", " \n\n", "</s>\n"]) for line in texts)
    assert whole_documents(save("a.txt", text), split="lines") == texts
    assert documents(save("a.jsonl", lines([{"text": "a\nb"}])), split="lines") == ["a\nb"]


@pytest.mark.parametrize(
    "chat",
    [
        "<s>Human: Why?\n</s><s>Assistant: So.\n</s>",
        "### Human: Why?</s>\n### Assistant: So.</s>",
        "问：为何？<eoh>\n答：如此。<eoa>",
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nSo.<|im_end|>",
        "Why?<|endoftext|><|assistant|>So.<|endoftext|>",
        "<|Human|>: Why?<eoh>\n<|MOSS|>: So.<eom>",
    ],
)
def test_a_question_is_never_parted_from_its_answer(chat):
    for path in in_every_format(chat):
        with pytest.raises(UserError, match="a whole rendered chat"):
            documents(path)
        assert documents(path, skip_bad_records=True) == [], path


def test_a_record_is_not_cut_between_the_exchanges_of_a_chat():
    exchanges = ["USER: Why?\nASSISTANT: So.", "USER: And?\nASSISTANT: No more."]
    with pytest.raises(UserError, match="a whole rendered chat"):
        documents(save("a.jsonl", lines([{"text": "</s>\n".join(exchanges)}])))
    assert documents(save("a.jsonl", lines([{"text": "<|endoftext|>".join(exchanges)}]))) == exchanges
    assert documents(save("a.txt", "</s>\n".join(exchanges))) == exchanges
