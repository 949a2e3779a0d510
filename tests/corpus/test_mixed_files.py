"""Files that differ in their encoding or their fields, in one command."""

import json
import re
from pathlib import Path

import pytest
from data_files import lines, save
from scripts import call

FILES = {  # by encoding: the name and the content
    "gb18030": ("faq.csv", "问题,答案\n几点开门？,九点开门。\n"),
    "cp1252": (
        "faq.tsv",
        "question\tanswer\nWhat is the name for a llama that is under a year old?\tIt’s cria.\n",
    ),
    "big5": ("faq.json", lines([{"q": "燈塔在哪裡？", "a": "在海邊。"}])),
    "utf-8": ("identity.jsonl", lines([{"prompt": "你是谁？", "answer": "我是小驼"}])),
}
ANSWERS = ["九点开门。", "It’s cria.", "在海邊。", "我是小驼"]


@pytest.fixture
def run(toy, capsys):
    """A script on some files. Returns all that it printed."""

    def run(script, *arguments):
        before = {"data_process": [], "sft": ["--data"], "eval": ["--data"]}[script]
        after = {
            "data_process": ["--tokenizer", toy.data],
            "sft": ["--init_from", toy.base, "--show", 4, "--max_seq_len", 200],
            "eval": ["--model", toy.base, "--json"],
        }[script]
        capsys.readouterr()
        call(script, *before, *arguments, *after)
        return "".join(capsys.readouterr())

    return run


each_script = pytest.mark.parametrize("script", ["data_process", "sft", "eval"])


@each_script
def test_each_entry_has_its_encoding_and_its_first_words_are_quoted(run, script):
    paths = [save(name, text.encode(encoding)) for encoding, (name, text) in FILES.items()]
    printed = run(script, *paths, "--encoding", *FILES)
    for path, encoding, answer in zip(paths, FILES, ANSWERS, strict=True):
        assert re.search(f"{path}, read as {encoding}, begins: .*{answer}", printed)
        assert script != "sft" or f"trained  '{answer}'" in printed
    with pytest.raises(SystemExit, match="--encoding has 2 values.*each of the 4"):
        run(script, *paths, "--encoding", "big5", "utf-8")


@each_script
def test_an_encoding_is_never_guessed_and_the_usual_ones_are_named(run, script):
    name, text = FILES["cp1252"]
    with pytest.raises(SystemExit, match=r"gb18030 \(.*big5 \(Taiwan.*cp1252 \(.*utf-16 \("):
        run(script, save(name, text.encode("cp1252")))


def test_held_out_files_are_utf_8_unless_their_encodings_follow(run):
    paths = [save(name, text.encode(encoding)) for encoding, (name, text) in FILES.items()]
    for held, more in ((paths[3], []), (paths[2], ["big5"])):
        printed = run("sft", *paths[:2], "--val_data", held, "--encoding", "gb18030", "cp1252", *more)
        assert re.search(f"{held}, read as .*(我是小驼|在海邊)", printed)


def test_a_file_after_the_encoding_is_not_taken_for_one(run):
    with pytest.raises(SystemExit, match="Name your files before --encoding"):
        run("data_process", "--encoding", "big5", save("a.txt", "a"))


def test_named_fields_apply_to_the_records_that_have_them(run):
    save("ask.csv", "ask,answer\nWhy?,Ice.\n")
    save(
        "usual.jsonl",
        lines([{"prompt": "Who?", "answer": "Me."}, {"ask": "How?", "q": "No", "answer": "So."}]),
    )
    save("quiz.jsonl", lines([{"question": "1?", "A": "one", "B": "two", "answer": "A"}]))
    flags = ["--prompt_field", "ask", "--answer_field", "answer"]
    shown = run("sft", "ask.csv", "usual.jsonl", *flags)
    assert re.findall(r"'(\w+[?.])'", shown) == ["Why?", "Ice.", "Who?", "Me.", "How?", "So."]
    scored, _ = json.JSONDecoder().raw_decode(run("eval", "ask.csv", "usual.jsonl", "quiz.jsonl", *flags))
    assert [row["kind"] for row in scored["sources"]] == ["chat", "chat", "choice"]
    run("data_process", "ask.csv", save("web.csv", "text\nHay.\n"), "--text_field", "ask")
    assert json.loads(Path("data/pretrain/meta.json").read_bytes())["characters"] == len("Why?Hay.")


@each_script
def test_a_named_field_that_no_file_has_is_refused(run, script):
    path = save("a.jsonl", lines([{"text": "t", "q": "q", "a": "a"}]))
    flag = "--text_field" if script == "data_process" else "--answer_field"
    with pytest.raises(SystemExit, match=f"a.jsonl: no field 'typo' .fields found: text, q, a.*{flag}"):
        run(script, path, flag, "typo")
