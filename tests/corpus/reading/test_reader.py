import json
import random
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from data_files import CLEAN, PAIRS, RECORDS, documents, lines, pairs, parquet, save, table

from cli import UserError
from corpus.reading.files import find_files, find_splits
from corpus.reading.reader import Reader
from corpus.reading.tables import Header

RESAVED = {
    "clean": lambda name, text: save(name, text),
    "bom": lambda name, text: save(name, "\ufeff" + text),
    "crlf": lambda name, text: save(name, text.replace("\n", "\r\n")),
    "blank lines": lambda name, text: save(name, f"\n\n{text}\n \n"),
    "no last newline": lambda name, text: save(name, text.rstrip("\n")),
    "capitals": lambda name, text: save(name.upper(), text.replace("prompt", "Prompt")),
    "gzip": lambda name, text: save(name + ".gz", "\ufeff" + text),
}


@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_a_container_reads_alike(name):
    for way, resave in RESAVED.items():
        path = resave(name, CLEAN[name])
        assert pairs(path) == PAIRS, way
        assert documents(path) == ["\n".join(pair) for pair in PAIRS], way


def test_running_text_reads_alike_however_it_is_saved():
    text = "".join(f"  第{number}行\tof the text\n" + "\n" * (number % 3) for number in range(1500))
    expected = documents(save("clean.txt", text))
    for way, resave in RESAVED.items():
        assert documents(resave("text.md", text)) == expected, way


def test_parquet_reads_like_json():
    assert pairs(save("pairs.parquet", parquet(RECORDS))) == PAIRS
    assert documents(save("web.parquet", parquet([{"Text": "页", "id": 1}, {"Text": None, "id": 2}]))) == [
        "页"
    ]


@pytest.mark.parametrize("seed", range(20))
def test_random_cells_survive_every_container(seed):
    rng = random.Random(seed)
    alphabet = ["a", "中", "🦙", ",", ";", "\t", '"', "'", "\n", " ", "\\", "[", "{", "\u2028", "\x0c", "0"]
    rows = [tuple("".join(rng.choices(alphabet, k=rng.randrange(30))) + "x" for _ in "qa") for _ in range(40)]
    records = [{"question": question, "answer": answer} for question, answer in rows]
    files = [
        save("a.csv", table([("question", "answer"), *rows], rng.choice(",;\t"))),
        save("a.jsonl", lines(records)),
        save("a.json", json.dumps(records, indent=rng.choice([None, 1]), ensure_ascii=seed % 2)),
        save("a.parquet", parquet(records)),
    ]
    assert [pairs(path) for path in files] == [rows] * 4


@pytest.mark.parametrize("seed", range(20))
def test_running_text_is_cut_into_bounded_documents_and_loses_nothing(seed):
    rng = random.Random(seed)
    widest = rng.choice([80, 1500, 20_000])
    stories = [
        "\n".join("字" * rng.randrange(1, widest) for _ in range(rng.randrange(1, 60))) for _ in range(5)
    ]
    found = list(Reader().documents(save("a.txt", "\n<|endoftext|>\n".join(stories))))
    assert max(len(text) for _, text in found) <= 4000
    parts = iter(text for _, text in found)
    for story in stories:
        joined = next(parts)
        while len(joined) < len(story):
            assert joined.endswith("\n") or widest > 2000
            joined += next(parts)
        assert joined == story
    assert next(parts, None) is None


def test_a_single_column_needs_no_quotes():
    assert documents(save("a.csv", 'text\nthat, this; it\n"two\nlines"\n')) == [
        "that, this; it",
        "two\nlines",
    ]


def test_the_size_limit_is_on_each_row_and_not_on_their_sum():
    assert documents(save("a.csv", "text\n" + ("a" * 500_000 + "\n") * 40)) == ["a" * 500_000] * 40


def test_spaces_typed_after_separators_are_not_text():
    assert pairs(save("a.csv", 'prompt, answer\nhi, "one, two"\n')) == [("hi", "one, two")]


def test_a_table_without_a_header_takes_the_given_columns():
    columns = ["question", "a", "b", "answer"]
    path = save("mmlu.csv", '"Two\nlines, really?",1,None,B\nq,x,y,A\n')
    found = list(Reader().records(path, Header([set(columns)], "", columns)))
    assert [list(record.values()) for _, record in found] == [
        ["Two\nlines, really?", "1", "None", "B"],
        ["q", "x", "y", "A"],
    ]
    assert [str(place) for place, _ in found] == ["mmlu.csv, line 1", "mmlu.csv, line 3"]


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["lines.jsonl", "array.jsonl", "comma.csv", "plain.txt"])
def test_another_encoding_is_never_guessed_but_can_be_named(name, encoding):
    text = CLEAN.get(name, "第一行\n第二行")
    expected = documents(save(name, text))
    path = save(name, text.encode(encoding))
    with pytest.raises(UserError, match="--encoding"):
        documents(path)
    assert documents(path, encoding=encoding) == expected


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{7:064}\nsize 12345\n"
GOOD = b'{"text": "good"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "open\n' + GOOD, "line 2: not valid JSON .Unterminated string"),
        ("a.jsonl", GOOD + b'{"text": "\xff"}\n' + GOOD, "line 2: cannot be decoded"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n' + GOOD, "line 2: half of a Unicode character"),
        ("a.jsonl", GOOD + b'{"text": ["a"]}\n' + GOOD, "line 2: a field is not text"),
        ("a.jsonl", GOOD + b"7\n" + GOOD, "line 2: not an object"),
        ("a.jsonl", GOOD + b'{"id": 1, "body": "b"}\n' + GOOD, "line 2: .*found: id, body.*--text_field"),
        ("a.jsonl", GOOD + b'{"text": "a", "content": "b"}\n' + GOOD, "line 2: the text field is unclear"),
        ("a.json", b"[" + GOOD + b",null,\n" + GOOD + b"]", "line 2, record 2: not an object"),
        ("a.csv", b"id,text\n1,good\n2,one, two\n3,good\n", "line 3: more cells than columns"),
        ("a.csv", b"id,text,url\n1,good,u\ntext,u\n3,good,u\n", "line 3: fewer cells than columns"),
        ("a.csv", b'id,text\n1,good\n2,"so" he said\n3,good\n', "line 3: a quote is misplaced"),
        ("a.csv", b'id,text\n1,good\n2,good\n3,"open\n4,more\n', "line 4: a quote is misplaced"),
    ],
)
def test_a_bad_record_stops_the_job_or_is_counted(name, content, message):
    path = save(name, content)
    with pytest.raises(UserError, match=f"{name}, {message}.*--skip_bad_records"):
        documents(path)
    reader = Reader(skip_bad_records=True)
    assert [text for _, text in reader.documents(path)] == ["good", "good"]
    assert reader.counts.total() == (2 if content.endswith(b"more\n") else 1)  # swallowed by the open quote


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": "b"', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}]\n{"text": "b"}', "after the end of the array"),
        ("a.csv", "id,body\n1,b\n", "holds: id, body.*--text_field"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.parquet", "text,more", "not a readable parquet file"),
        *((name, POINTER, "Git LFS pointer.*git lfs pull") for name in ("a.txt", "a.jsonl", "a.parquet")),
    ],
)
def test_a_broken_file_is_never_skipped_silently(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(save(name, content), skip_bad_records=True)


def test_parquet_with_a_changed_page_or_missing_rows_is_refused():
    records = pyarrow.table({"text": [f"llama {number}" for number in range(33)]})
    pyarrow.parquet.write_table(records, "a.parquet", compression="none", write_page_checksum=True)
    whole = Path("a.parquet").read_bytes()
    assert len(documents(Path("a.parquet"))) == 33
    with pytest.raises(UserError, match="b.parquet: not a readable parquet file.*checksum"):
        documents(save("b.parquet", whole.replace(b"llama 17", b"llama 71")))
    # In the footer, the first 64-bit field that holds 33 is the file's number of rows.
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    with pytest.raises(UserError, match="gives 33 rows, and its footer says 40"):
        documents(save("c.parquet", whole[:footer] + whole[footer:].replace(b"\x16\x42", b"\x16\x50", 1)))


def test_a_truncated_gzip_file_is_named():
    path = save("a.jsonl.gz", lines({"text": str(number)} for number in range(5000)))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="a.jsonl.gz: not a whole gzip file"):
        documents(path)


def test_text_field_picks_a_field_or_column():
    assert documents(save("a.jsonl", '{"text": "no", "正文": "yes"}'), text_field="正文") == ["yes"]
    assert documents(save("a.csv", "Title\nid;BODY\n1;yes\n"), text_field="Body") == ["yes"]


@pytest.mark.parametrize("layout", ["{}\n", "[{}]"])
def test_nesting_is_limited_to_100_levels(layout):
    def nested(levels):
        return save(
            "a.json", layout.format('{"text": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")
        )

    assert documents(nested(100)) == ["a"]
    with pytest.raises(UserError, match="limit of 100 levels"):
        documents(nested(101))


def test_a_huge_document_is_cut_like_running_text():
    text = "一行字。\n" * 250_000
    found = documents(save("a.jsonl", lines([{"text": text}])))
    assert "".join(found) == text and max(map(len, found)) <= 4000


def test_files_come_in_a_stable_order_and_others_are_reported(capsys):
    for name in ("d/b.TXT", "d/a/z.jsonl.gz", "d/notes.docx", "d/.git/x.json", "e[1].csv"):
        save(name, "")
    Path("d/a/loop").symlink_to(Path("d").resolve())
    found = find_files(["e[1].csv", "d", "d/*.TXT"])
    assert list(map(str, found)) == ["e[1].csv", "d/a/z.jsonl.gz", "d/b.TXT"]
    assert re.search(r"passed over 3 .*\.git.*loop.*notes\.docx", capsys.readouterr().err)
    assert find_files(["d"], plain_text=False) == [Path("d/a/z.jsonl.gz")]
    for source, message in (("missing", "no such file"), ("d/notes.docx", r"\.jsonl")):
        with pytest.raises(UserError, match=f"{source}: .*{message}"):
            find_files([source])


@pytest.mark.parametrize(
    ("train", "validation", "unread"),
    [
        (
            "data/train-00000-of-00002-ab12.parquet data/train-00001-of-00002-cd34.parquet",
            "data/validation-00000-of-00001-ef56.parquet",
            "README.md data/test-00000-of-00001-0a1b.parquet dataset_infos.json",
        ),
        ("train/a.txt train/test_cases.txt", "Dev/a.txt", "test/a.txt test/train.txt"),
        ("extra.txt wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("imdb_train.csv", "", "test_public.csv"),
        ("training/en/train1.json.gz", "training/en/val.json.gz", "training/en/eval.json.gz"),
        ("README.md test.txt val.txt", "", ""),  # no training split
        ("a/train.txt b/README.md b/test.txt", "", ""),
        ("blood_test.txt contest.txt how_to_train.txt", "", ""),
        ("Tales-train.txt", "Tales-valid.txt", "README.md"),
        ("train_data-00.txt.gz train_data-01.txt.gz", "val_data.txt.gz", "test_data-1-of-2.txt"),
        ("train/00.jsonl.zst train/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("training_data.jsonl", "validation_data.jsonl", "testing_data.jsonl"),
        # Folders of notes.
        ("README.md dev/a.md dev-notes.md evaluation.md testing.md training.md", "", ""),
        ("README.md dev.txt evaluation.txt testing.txt training.txt", "", ""),
        ("README.md dev/a.md eval.md test.md train.md", "", ""),
        ("README.md dev/a.md testing/a.md training/a.md", "", ""),
        ("README.md dev-notes.txt test-results.txt train-times.txt", "", ""),
        ("dev/a.md test.txt training.csv", "", ""),
    ],
)
def test_beside_a_training_split_the_others_and_the_card_are_told_apart(train, validation, unread):
    expected = [
        [save(f"set/{name}", "") for name in names.split(" ") if name]
        for names in (train, validation, unread)
    ]
    for source in ("set", "set/**/*.*"):
        (found,) = find_splits([source], [], plain_text=True)
        assert list(map(set, found[1:])) == list(map(set, expected))
    for path in expected[1] + expected[2]:  # named by itself
        assert [found.train for found in find_splits([path, expected[0][0]], [], True)] == [
            [path],
            expected[0][:1],
        ]


@pytest.mark.real_data
def test_every_real_file_is_read_with_no_flag(real_data):
    stated = re.findall(
        r"## (\S+)\n(?:- .*\n)*?- Size: .*, ([\d,]+) records", (real_data / "SOURCES.md").read_text("utf-8")
    )
    assert len(stated) == 21
    for name, count in stated:
        path, reader = real_data / name, Reader()
        if name.endswith(".txt"):
            assert "".join(documents(path)) == path.read_text("utf-8-sig").lstrip("\n").rstrip()
            continue
        found = list(reader.conversations(path) if name.startswith("sft") else reader.documents(path))
        dropped = sum(number for reason, number in reader.counts.items() if reason.startswith("dropped"))
        assert len(found) + dropped == int(count.replace(",", "")) and dropped < 10, name


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.parquet", parquet)])
def test_an_oversized_record_can_be_skipped(name, write):
    reader = Reader(skip_bad_records=True)
    path = save(name, write([{"text": "a"}, {"text": "b" * 17_000_000}, {"text": "c"}]))
    assert [text for _, text in reader.documents(path)] == ["a", "c"]
    assert reader.counts == {"bad record: a record is over the limit of 16,000,000 characters": 1}
