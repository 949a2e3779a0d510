"""The kinds of public data sets, each with what a person would expect to be trained. Model-written."""

import io
import json
import random
import re
import subprocess
import sys
import threading
from datetime import datetime, timezone
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.feather
import pytest
from data_files import PAIRS, RECORDS, documents, lines, pairs, save, table
from scripts import ROOT

from cli import UserError
from corpus.reading.arrow_files import parse_arrow
from corpus.reading.files import find_files
from corpus.reading.reader import Reader
from corpus.reading.refusals import CHAT
from corpus.reading.tables import Header
from tokenizer.chat_format import Context


def user(text="q", **more):
    return {"role": "user", "content": text, **more}


def bot(text="a", **more):
    return {"role": "assistant", "content": text, **more}


def spell(messages):
    """Each turn as its role's initial and its text. An answer that is not trained on is in brackets."""
    turns = ((f"{turn.role[0]}:{turn.content}", turn) for turn in messages)
    return " ".join(f"({text})" if type(turn) is Context and text[0] == "a" else text for text, turn in turns)


def read(source, **options):
    reader = Reader(**options)
    path = source if isinstance(source, Path) else save("a.jsonl", lines([source]))
    return [spell(messages) for _, (messages,) in reader.conversations(path)], "\n".join(reader.summary())


RETRY, TWO = "u:q (a:bad) u:again a:a", "u:p a:b u:q a:a"
HH = "\n\nHuman: q\n\nAssistant: bad\n\nHuman: again\n\nAssistant:"
BEFORE = [user(), bot("bad"), user("again")]
MARKS = [{"weight": 0}, {"loss": False}, {"lossWeight": 0.0}, {"Train": "FALSE"}, {"masked": True}]
PREFERENCES = [
    ({"prompt": "q", "chosen": "a", "rejected": "r"}, "u:q a:a"),
    ({"system": "s", "question": "q", "chosen": "a", "rejected": "r"}, "s:s u:q a:a"),
    ({"instruction": "i", "input": "q", "chosen_response": "a", "rejected_response": "r"}, "u:i\nq a:a"),
    (
        {"history": [["q", "bad"]], "question": "again", "response_chosen": "a", "response_rejected": "r"},
        RETRY,
    ),
    ({"prompt": BEFORE, "chosen": [bot()], "rejected": [bot("r")]}, RETRY),
    ({"conversations": BEFORE, "chosen": {"from": "gpt", "value": "a"}, "rejected": bot("r")}, RETRY),
    ({"messages": [*BEFORE, bot()], "chosen": "a", "rejected": "r"}, RETRY),
    ({"prompt": "q", "chosen": [*BEFORE, bot()], "rejected": [*BEFORE, bot("r")]}, RETRY),
    ({"chosen": f"{HH} a", "rejected": f"{HH} r"}, RETRY),
    ({"prompt": HH, "response": " a", "chosen": " a", "rejected": " r"}, RETRY),
    ({"input": {"messages": BEFORE}, "preferred_output": [bot()], "non_preferred_output": [bot("r")]}, RETRY),
    ({"context": BEFORE, "chosen": {"role": "bot", "text": "a"}, "rejected": bot("r")}, RETRY),
    ({"context": "q", "chosen": "a", "rejected": "r"}, "u:q a:a"),
    ({"chosen": {"messages": [*BEFORE, bot()]}, "rejected": {"messages": [*BEFORE, bot("r")]}}, RETRY),
]
# The record's own answer is the chosen one. To sft.py these are plain conversations.
OWN_ANSWERS = [
    {"messages": [*BEFORE, bot()], "rejected_response": "r"},
    {"messages": [*BEFORE, bot()], "rejected_response": [bot("r")]},
    {"messages": [*BEFORE, bot()], "rejected_messages": [*BEFORE, bot("r")]},
    {"history": [["q", "bad"]], "query": "again", "response": "a", "rejected_response": "r"},
]
KINDS = [
    *(({"messages": [user(), bot("bad", **mark), user("again"), bot(weight=1)]}, RETRY) for mark in MARKS),
    *PREFERENCES,
    *((record, "u:q a:bad u:again a:a") for record in OWN_ANSWERS),
    ({"messages": [user(), bot(), user("again"), bot("bad", weight=0)]}, "u:q a:a"),
    ({"messages": [user(weight=0), bot(loss=None)], "label": True}, "u:q a:a"),
    ({"prompt": BEFORE, "completion": [bot()]}, RETRY),
    ({"prompt": BEFORE, "completion": "a"}, RETRY),
    ({"instruction": "q", "output": "a", "label": 0}, "u:q a:a"),  # a class, not a verdict
    ({"instruction": "i", "question": "i?", "answer": "a"}, "u:i\ni? a:a"),
    ({"instruction": "Is 7 odd?", "question": "7", "output": "a"}, "u:Is 7 odd?\n7 a:a"),
    ({"instruction": "i", "input": "q", "target": "a"}, "u:i\nq a:a"),
    ({"instruction": "i", "output": "a", "prompt": "### Instruction: i"}, "u:i a:a"),
    ({"指令": "i", "输入": "q", "输出": "a"}, "u:i\nq a:a"),
    ({"问题": "q", "答案": "a"}, "u:q a:a"),
    ({"q": "q", "a": "a", "history": [["p", "b"]]}, TWO),
    ({"system": "s", "query": "q", "response": "a", "history": [["p", "b"]]}, f"s:s {TWO}"),
    ({"id": "1", "data": ["p", "b", "q", "a"]}, TWO),
    (
        {"conversation": [{"system": "s", "input": "p", "output": "b"}, {"input": "q", "output": "a"}]},
        f"s:s {TWO}",
    ),
    ({"instruction": "i", "instances": [{"input": "q", "output": "a"}]}, "u:i\nq a:a"),
    (
        {"contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": ["a"]}]},
        "u:q a:a",
    ),
    ({"messages": [user([{"type": "text", "value": "q"}]), bot(role="ChatGPT")], "images": []}, "u:q a:a"),
    ({"messages": [user(), bot(), user("<image>?"), bot("b")], "images": ["x.png"]}, "u:q a:a"),
    ({"prompt": "q", "answer": json.dumps([bot()])}, f"u:q a:{json.dumps([bot()])}"),
]


def saved_every_way(record):
    yield save("a.jsonl", lines([record]))
    for spelling in (json.dumps, repr):
        cells = [spelling(value) if isinstance(value, list | dict) else value for value in record.values()]
        yield save("a.csv", table([["", *record], [0, *cells]]))
    pd.DataFrame([record]).to_excel("a.xlsx")
    yield Path("a.xlsx")


@pytest.mark.parametrize(("record", "expected"), KINDS)
def test_each_kind_reads_alike_in_json_and_in_cells(record, expected):
    for path in saved_every_way(record):
        found, summary = read(path)
        assert found == [expected], path
        assert ("only the chosen answer is used: 1" in summary) == ((record, expected) in PREFERENCES)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user(), bot()], "label": False},
        {"prompt": "q", "completion": "a", "label": 0},
        {"instruction": "q", "output": "a", "KTO Tag": "False"},
        {"question": "q", "answer": "a", "weight": 0},
        {"messages": [user(), bot("bad", weight=0), bot()]},
        {"conversation": [{"input": "q", "output": "a", "output_with_loss": False}]},
        {"messages": [user("<audio>"), bot()], "audios": ["x.wav"]},
        {"question": "q", "answer": "a", "image": "x.jpg"},
        {"messages": [user(images=["AAAA"]), bot()]},
    ],
)
def test_a_record_that_must_not_be_trained_on_is_dropped_and_counted(record):
    found, summary = read(record)
    assert not found and summary.startswith("dropped: ") and summary.split("\n")[0].endswith(": 1")


def test_every_unused_field_with_text_and_every_unknown_role_is_named():
    thought = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]
    turns = [
        user(),
        bot(thought, reasoning_content="so", weight="1"),
        user(role="Narrator"),
        bot(role="judge"),
    ]
    record = {"messages": turns, "id": 7, "blank": " ", "meta": {"by": ["me"]}, "x\x1b[2J": "t"}
    found, summary = read(record)
    assert found == ["u:q a:a"] and "roles not known: 'judge' (1), 'narrator' (1)" in summary
    assert summary.endswith("used: 'meta' (1), 'reasoning' (1), 'reasoning_content' (1), 'x\\x1b[2j' (1)")


def test_names_without_end_make_a_summary_that_ends():
    path = save("a.jsonl", lines({"q": "q", "a": "a", f"note{number}": "t"} for number in range(500)))
    assert read(path)[1].endswith("'note99' (1), others (400)")


def test_named_fields_read_any_shape():
    path = save("a.csv", "Notes\nEn,Weight,input\nhow heavy?,0,x\n")
    with pytest.raises(UserError, match="no header.*En, Weight, input.*--prompt_field and --answer_field"):
        read(path)
    assert read(path, prompt_field="en", answer_field="Weight") == (
        ["u:how heavy? a:0"],
        "fields not used: 'input' (1)",
    )
    assert read({"question": "q", "answer": "4", "steps": "a"}, answer_field="steps")[0] == ["u:q a:a"]
    assert read({"talk": [user(), bot()]}, prompt_field="talk")[0] == ["u:q a:a"]
    with pytest.raises(UserError, match="no field 'typo' .fields found: q, a"):
        Reader(prompt_field="typo").refuse_absent_fields(
            [save("b.csv", "q,a"), save("c.csv", "q,a\n1,2")], CHAT
        )


def test_unrelated_records_are_never_made_into_one_conversation():
    record = {"instruction": "i", "instances": [{"input": "", "output": "a"}, {"input": "q", "output": "b"}]}
    assert read(record)[0] == ["u:i a:a", "u:i\nq a:b"]
    with pytest.raises(UserError, match="exchanges that may be unrelated .in 'data'"):
        read({"data": RECORDS})
    with pytest.raises(UserError, match="not a known kind of turn .in 'data'"):
        read({"data": RECORDS[:1]})


@pytest.mark.parametrize("chat", [[user(), bot()], ["q", "a"]])
def test_a_bare_list_is_a_conversation(chat):
    for text in (lines([chat] * 2), json.dumps([chat] * 2), json.dumps(chat, indent=1) * 2):
        assert read(save("a.json", text))[0] == ["u:q a:a"] * 2


def test_a_named_list_of_lines_is_one_document():
    assert documents(save("a.jsonl", lines([{"lines": ["一", "二"]}])), text_field="lines") == ["一\n二"]
    assert documents(save("a.csv", "id,lines\n1,\"['一', '二']\"\n2,[1]\n"), text_field="lines") == [
        "一\n二",
        "[1]",
    ]
    assert documents(save("a.csv", "标题,正文\n一,二\n")) == ["一\n二"]


@pytest.mark.parametrize(("record", "expected"), PREFERENCES + [(record, RETRY) for record in OWN_ANSWERS])
def test_a_pair_differs_in_the_one_answer_that_is_trained(record, expected):
    for path in saved_every_way(record):
        ((_, (chosen, rejected)),) = Reader().conversations(path, pairs=True)
        assert (spell(chosen), spell(rejected)) == (expected, expected[:-1] + "r"), path


@pytest.mark.parametrize("field", ["ask", "history"])
def test_a_pair_is_read_once_its_advice_is_followed(field):
    for path in saved_every_way({field: BEFORE, "chosen": "a", "rejected": "r"}):
        with pytest.raises(UserError, match="no prompt.*--prompt_field"):
            list(Reader().conversations(path, pairs=True))
        ((_, (chosen, _)),) = Reader(prompt_field=field).conversations(path, pairs=True)
        assert spell(chosen) == RETRY


@pytest.mark.parametrize(
    ("chosen", "rejected", "reason"),
    [
        ("a", "a", "chosen and rejected are the same"),
        ("a", " ", "an empty answer"),
        (None, None, "an empty answer"),
        ([user(), bot()], [user("other"), bot("r")], "chosen and rejected differ before the last answer"),
    ],
)
def test_a_useless_pair_is_counted_once(chosen, rejected, reason):
    reader, path = Reader(), save("a.jsonl", lines([{"prompt": "q", "chosen": chosen, "rejected": rejected}]))
    assert not list(reader.conversations(path, pairs=True)) and reader.counts == {f"dropped: {reason}": 1}


def test_answers_that_may_call_a_tool_which_is_left_out_are_dropped():
    tools = [{"name": "count", "parameters": {}}]
    pair = {"conversations": [user()], "chosen": "count()", "rejected": "r"}
    within = {"conversations": [user("s", role="system", tools=tools), user()]}
    for more in ({"tools": tools}, {"Tools": json.dumps(tools)}, within):
        for path in saved_every_way(pair | more):
            reader = Reader()
            assert not list(reader.conversations(path, pairs=True)) and not read(path)[0]
            assert reader.counts == {"dropped: a tool call, an image or an unknown role": 1}
    for nothing in ("", "[]", None, "a hammer"):
        assert (
            len(list(Reader().conversations(save("a.jsonl", lines([pair | {"tools": nothing}])), pairs=True)))
            == 1
        )
    call = {"messages": [user(), bot(), user(), bot("count()", role="function_call")], "tools": tools}
    assert read(call)[0] == ["u:q a:a"]


def test_ranked_answers_in_one_list_are_refused_with_advice_that_fits():
    other = save("b.jsonl", lines([{"prompt": "q", "responses": ["a", "r"], "scores": [2, 1]}]))
    for path in (other, *saved_every_way({"instruction": "q", "output": ["a", "r"]})):
        with pytest.raises(
            UserError, match="several answers in one list.*better answer in a field named chosen"
        ):
            list(Reader().conversations(path, pairs=True))


@pytest.mark.parametrize("more", [{}, {"rejected": False}])
def test_pairs_are_not_made_of_other_records(more):
    with pytest.raises(UserError, match="line 1: not a preference pair .fields found: prompt, answer"):
        list(Reader().conversations(save("a.jsonl", lines([RECORDS[0] | more])), pairs=True))


@pytest.mark.parametrize("seed", range(5))
def test_random_chats_survive_every_way_that_datasets_saves_them(seed):
    rng = random.Random(seed)
    texts = ["x" + "".join(rng.choices("中'\"\\ \n{}[],\t", k=rng.randrange(60))) for _ in range(280)]
    chats = list(zip(*[iter(texts)] * 4, strict=True))
    turns = [[user(a), bot(b), user(c), bot(d)] for a, b, c, d in chats]
    data = datasets.Dataset.from_dict({"messages": turns})
    data.to_csv("a.csv")  # lists as numpy prints them, with no commas
    datasets.Dataset.from_dict({"data": chats}).to_csv("b.tsv", sep="\t")
    pyarrow.feather.write_feather(data.data.table, "c.arrow")
    datasets.DatasetDict(train=data).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda record: {"more": 1})  # leaves a cache file beside the data
    assert [pairs(path) for path in find_files(["a.csv", "b.tsv", "c.arrow", "saved"])] == [chats] * 4


FLIP_BITS = """
import sys
from pathlib import Path
from cli import UserError
from corpus.reading.reader import Reader
from corpus.reading.tables import Header

path = Path(sys.argv[1])
clean = path.read_bytes()
for at in range(len(clean)):
    path.write_bytes(clean[:at] + bytes([clean[at] ^ 1 << at % 8]) + clean[at + 1 :])
    try:
        print(len(list(Reader().records(path, Header([], "")))))
    except UserError as error:
        print("refused" if str(error).startswith(f"{path}: not a readable arrow file") else error)
"""


def write_arrow(writer):
    record = {"messages": [user(), bot()], "at": datetime(2020, 1, 1, tzinfo=timezone.utc)}
    records = pyarrow.Table.from_pylist([record] * 4)
    with writer("a.arrow", records.schema) as file:
        file.write_table(records, max_chunksize=2)
    return Path("a.arrow").resolve()


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_flipped_bit_in_an_arrow_file_never_crashes_or_loses_a_record(writer):
    command = [sys.executable, "-c", FLIP_BITS, write_arrow(writer)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {"4", "refused"}


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_no_thread_of_pyarrow_calls_into_python(writer):
    """One that did so while Python exits would abort the process."""
    threads = set()

    class Watched(io.FileIO):
        def read(self, *size):
            threads.add(threading.get_ident())
            return super().read(*size)

    path = write_arrow(writer)
    with Watched(path) as file:
        assert len(list(parse_arrow(path, file))) == 4
    assert threads <= {threading.get_ident()}


def test_an_arrow_stream_that_ends_before_its_file_is_refused():
    path = write_arrow(pyarrow.ipc.new_stream)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(UserError, match="a.arrow: not a readable arrow file .data after the end"):
        pairs(path)


def test_zstd_is_read_to_its_end_or_refused():
    records = [(f"{number}" * 500, "a") for number in range(500)]  # more than the reader takes at once
    frame = pyarrow.compress(lines({"q": q, "a": a} for q, a in records).encode(), "zstd", asbytes=True)
    assert pairs(save("a.jsonl.zst", frame * 2)) == records * 2
    for damaged in (frame[:-9], b"plain text"):
        with pytest.raises(UserError, match="b.jsonl.zst: not a whole zstd file"):
            pairs(save("b.jsonl.zst", damaged))


def test_zstd_with_a_long_window_is_not_called_damaged():
    def frame(window_log):  # RFC 8878: the magic number, no flags, the window, and one raw last block
        content = lines(RECORDS).encode()
        header = b"\x28\xb5\x2f\xfd\0" + bytes([window_log - 10 << 3])
        return header + (len(content) << 3 | 1).to_bytes(3, "little") + content

    assert pairs(save("a.jsonl.zst", frame(20))) == PAIRS
    with pytest.raises(UserError, match=re.escape("Unpack it first: zstd -d --long=31 'a b.jsonl.zst'")):
        pairs(save("a b.jsonl.zst", frame(31)))


@pytest.mark.parametrize("corner", ["XFD1048576", "XFD1", "A1048576"])
def test_a_far_cell_that_is_only_formatted_adds_nothing_to_a_sheet(corner):
    book = openpyxl.Workbook()
    for row in PAIRS:
        book.active.append(row)
    book.active[corner].number_format = "0.00"
    book.save("a.xlsx")
    # With no header, the sheet is read only if it has exactly as many columns as are given.
    found = Reader().records(Path("a.xlsx"), Header([{"prompt"}], "", ["prompt", "answer"]))
    assert [record for _, record in found] == RECORDS


def test_a_workbook_keeps_cells_as_text_and_names_the_sheets_left_out():
    book = openpyxl.Workbook()
    book.active.title = "about"
    book.active.append(["Collected by hand"])
    for title in ("data", "old"):
        sheet = book.create_sheet(title)
        for row in [["Title"], [], ["问题", "答案"], *PAIRS, [], [12, 0.5, None, "a remark"]]:
            sheet.append(row)
    book["old"].sheet_state = "hidden"
    book.save("a.xlsx")
    reader = Reader()
    found = list(reader.conversations(Path("a.xlsx")))
    assert [(prompt.content, answer.content) for _, [(prompt, answer)] in found] == [*PAIRS, ("12", "0.5")]
    assert str(found[-1][0]) == "a.xlsx, sheet data, line 9"
    assert reader.notes() == ["sheets not used: 'about' (1), 'old' (1)", "fields not used: '(no name)' (1)"]
    with pytest.raises(UserError, match="b.xlsx: not a readable xlsx file"):
        pairs(save("b.xlsx", "prompt,answer"))


def test_quotes_in_a_tsv_that_a_script_wrote_are_text():
    rows = [('"Whole"', "a"), ('"Hi," she said', '5" long'), ("q", '"never closed'), ("last", "one")]
    for some in (rows, rows[2:]):
        assert pairs(save("a.tsv", "".join(f"{q}\t{a}\n" for q, a in [("问题", "答案"), *some]))) == some
