"""Writing small data files, and reading them back."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet

from corpus.reading.encodings import Encodings
from corpus.reading.reader import Reader

PAIRS = [("你好，世界", 'a, b; "c"\tand\n\nmore'), ("NA", "007"), ("null", "1.50"), ("𠮷 🦙", "None")]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return path


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


def documents(path, encoding="utf-8", **options):
    return [text for _, text in Reader(Encodings(encoding), **options).documents(path)]


def pairs(path, **options):
    return [
        tuple(message.content for message in chat) for _, (chat,) in Reader(**options).conversations(path)
    ]


CLEAN = {
    "lines.jsonl": lines(RECORDS),
    "lines.json": lines(RECORDS),
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "comma.csv": table([("prompt", "answer"), *PAIRS]),
    "semicolon.csv": table([("prompt", "answer"), *PAIRS], ";"),
    "quoted.csv": table([("prompt", "answer"), *PAIRS], quoting=csv.QUOTE_ALL),
    "tab.tsv": table([("prompt", "answer"), *PAIRS], "\t"),
    "titled.csv": table([("Data",), ("Answer", ""), (), ("prompt", "answer"), ("", ""), *PAIRS], ";"),
    "indexed.csv": table([("", "prompt", "answer"), *((i, *pair) for i, pair in enumerate(PAIRS))]),
    "joined.csv": table([("prompt", "answer"), *PAIRS[:2], ("\ufeffprompt", "answer"), *PAIRS[2:]]),
}
