"""The one reader behind every script: records with their place, and documents and conversations on top."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from cli import UserError
from corpus import shapes
from corpus.containers import PIECE, Parsed, cut_point, parse_json, parse_parquet, parse_text
from corpus.conversations import clean
from corpus.files import container
from corpus.records import BadRecord, Place, fields_of, wrong_encoding
from corpus.tables import parse_table
from tokenizer.chat_format import Message

_MAX_DOCUMENT = 1_000_000  # characters; a tokenizer needs some hundred bytes for each
_WRAPPERS = {"<s>": "</s>", "<|im_start|>": "<|im_end|>"}


@dataclass
class Reader:
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    text_field: str | None = None
    on_progress: Callable[[int], object] = lambda size: None  # told of each further run of bytes read
    counts: Counter[str] = field(default_factory=Counter)  # what was skipped, dropped or mended, by reason

    def documents(self, path: Path) -> Iterator[tuple[Place, str]]:
        name = self.text_field.strip().lower() if self.text_field else None
        if container(path) == "text":
            name = None
        for place, record in self.records(path, [{name}] if name else shapes.TEXT_HEADERS):
            try:
                text = shapes.to_text(record, name)
            except BadRecord as error:
                self.reject(place, error)
                continue
            for document in _unwrap(text):
                if not document or document.isspace():
                    self.counts["empty"] += 1
                else:
                    parts = pieces(document) if len(document) > _MAX_DOCUMENT else [document]
                    yield from ((place, part) for part in parts)

    def conversations(self, path: Path) -> Iterator[tuple[Place, list[Message]]]:
        if container(path) == "text":
            raise UserError(f"{path}: plain text holds no conversations. Use JSON, CSV, TSV or parquet.")
        for place, record in self.records(path, shapes.CHAT_HEADERS, remedy=shapes.CHAT_REMEDY):
            try:
                messages = clean(shapes.to_messages(record), self.counts)
            except BadRecord as error:
                self.reject(place, error)
                continue
            if messages:
                yield place, messages

    def records(
        self,
        path: Path,
        headers: Sequence[set[str]] = shapes.TEXT_HEADERS,
        columns: Sequence[str] = (),
        remedy: str = shapes.TEXT_REMEDY,
    ) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Each record's fields under lower-case names. Running text comes as {"text": piece}.

        The rest concerns CSV and TSV. The header is the first row that holds every name of one of `headers`.
        A table without one is read as `columns` if it has that many, and else refused with `remedy`.
        """
        with path.open("rb") as file:
            done = 0
            try:
                for place, value in self._parse(path, file, headers, columns, remedy):
                    try:
                        if isinstance(value, BadRecord):
                            raise value
                        record = {"text": value} if isinstance(value, str) else fields_of(value)
                    except BadRecord as error:
                        self.reject(place, error)
                        continue
                    if (position := file.tell()) > done:
                        self.on_progress(position - done)
                        done = position
                    yield place, record
            except UnicodeError:
                raise UserError(f"{path}: {wrong_encoding()}.") from None
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"{path}: not a whole gzip file ({error}). Download it again.") from None
        self.on_progress(max(0, path.stat().st_size - done))

    def reject(self, place: Place, error: BadRecord) -> None:
        """Stop at a bad record, or count it if the user asked to go on."""
        if not self.skip_bad_records:
            raise UserError(f"{place}: {error}, or pass --skip_bad_records.") from None
        self.counts[f"bad record: {error.cause}"] += 1

    def _parse(
        self, path: Path, file: IO[bytes], headers: Sequence[set[str]], columns: Sequence[str], remedy: str
    ) -> Parsed:
        kind = container(path)
        if kind == "parquet":
            yield from parse_parquet(path, file)
            return
        stream: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
        try:
            encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Try utf-8, gb18030 or utf-16.") from None
        with text:
            if "\0" in text.read(100):  # UTF-16 can pass for UTF-8, and would be misread
                raise UserError(f"{path}: has NUL characters. Remove them, or try --encoding utf-16.")
            text.seek(0)
            if kind == "table":
                yield from parse_table(path, text, headers, columns, remedy)
            else:
                yield from parse_text(path, text) if kind == "text" else parse_json(path, text)


def pieces(text: str) -> Iterator[str]:
    """`text` cut at line ends into parts of bounded size."""
    start = 0
    while start < len(text):
        end = cut_point(text, start) if len(text) - start > PIECE else len(text)
        yield text[start:end]
        start = end


def _unwrap(text: str) -> list[str]:
    """Older minimind records hold several documents, each between two markers. Elsewhere markers are text."""
    for opening, closing in _WRAPPERS.items():
        if text.startswith(opening) and text.rstrip().endswith(closing):
            parts = re.split(f"{re.escape(opening)}|{re.escape(closing)}", text)
            return [part.strip() for part in parts if part.strip()] or [""]
    return [text]
