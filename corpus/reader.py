"""The one reader behind every script: records with their place, and documents and conversations on top."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from cli import UserError
from corpus import record_shapes as shapes
from corpus.cleaning import clean
from corpus.file_formats import PIECE, Parsed, ZstdStream, cut_point, parse_json, parse_parquet, parse_text
from corpus.files import container
from corpus.records import BadRecord, Fields, Place, UnknownShape, fields_of, unfolded, wrong_encoding
from corpus.tables import parse_table, parse_workbook
from tokenizer.chat_format import Message

__all__ = ["Reader"]

_MAX_DOCUMENT = 1_000_000  # characters; a tokenizer needs some hundred bytes for each
_MOST_NAMES = 100  # of unused fields or unknown roles that are told apart
_Item = TypeVar("_Item")
_WRAPPERS = {"<s>": "</s>", "<|im_start|>": "<|im_end|>"}


@dataclass
class Reader:
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    text_field: str | None = None
    on_progress: Callable[[int], object] = lambda size: None  # told of each further run of bytes read
    counts: Counter[str] = field(default_factory=Counter)  # what was skipped, dropped or mended, by reason
    prompt_field: str | None = None
    answer_field: str | None = None
    # The number of records with each unused field or unknown role.
    _left_out: dict[str, Counter[str]] = field(default_factory=partial(defaultdict, Counter), init=False)

    def documents(self, path: Path) -> Iterator[tuple[Place, str]]:
        name = None if container(path) == "text" else _field_name(self.text_field)
        in_cells = container(path) in ("table", "xlsx")

        def read(record: Fields) -> str:
            lines = unfolded(record.get(name)) if name and in_cells else None
            if name and lines and isinstance(lines, list) and all(isinstance(line, str) for line in lines):
                record[name] = lines
            return shapes.to_text(record, name)

        headers = [{name}] if name else shapes.TEXT_HEADERS
        for place, text in self._read(path, headers, shapes.TEXT_REMEDY, read):
            for document in _unwrap(text):
                if not document or document.isspace():
                    self.counts["empty"] += 1
                else:
                    parts = pieces(document) if len(document) > _MAX_DOCUMENT else [document]
                    yield from ((place, part) for part in parts)

    def conversations(self, path: Path) -> Iterator[tuple[Place, list[Message]]]:
        """An answer that is not to be trained on comes as a `Context`, which is a kind of `Message`."""

        def read(record: Fields) -> list[Message]:
            prompt, answer = _field_name(self.prompt_field), _field_name(self.answer_field)
            messages = shapes.to_messages(record, prompt_field=prompt, answer_field=answer)
            messages = self._clean(messages, self.counts)
            if messages and not answer and shapes.chosen_field(record):
                self.counts["preference pairs, of which only the chosen answer is used"] += 1
            return messages

        return self._read_chats(path, shapes.CHAT_REMEDY, read)

    def pairs(self, path: Path) -> Iterator[tuple[Place, list[Message], list[Message]]]:
        """The chosen and the rejected conversation. Only their last answers differ, and are trained on."""

        def read(record: Fields) -> list[list[Message]]:
            sides = []
            for messages in shapes.to_pair(record, _field_name(self.prompt_field)):
                counts: Counter[str] = Counter()  # of one side, so that a pair counts once
                sides.append(self._clean(messages, counts))
                if not sides[-1]:
                    self.counts.update(counts)
                    return []
            chosen, rejected = sides
            if chosen == rejected or chosen[:-1] != rejected[:-1]:
                cause = "are the same" if chosen == rejected else "differ before the last answer"
                self.counts[f"dropped: chosen and rejected {cause}"] += 1
                return []
            self.counts.update(counts)
            return sides

        for place, (chosen, rejected) in self._read_chats(path, shapes.PAIR_REMEDY, read):
            yield place, chosen, rejected

    def _clean(self, messages: list[Message], counts: Counter[str]) -> list[Message]:
        unknown = {role for role, _ in messages} - {"system", "user", "assistant", "tool"}
        self._leave_out("roles not known", *unknown)
        return clean(messages, counts)

    def _read_chats(
        self, path: Path, remedy: str, read: Callable[[Fields], _Item]
    ) -> Iterator[tuple[Place, _Item]]:
        if container(path) == "text":
            raise UserError(f"{path}: plain text holds no conversations. Use JSON, CSV, TSV or parquet.")
        headers = shapes.CHAT_HEADERS
        if named := {name for name in map(_field_name, (self.prompt_field, self.answer_field)) if name}:
            headers = [named]
            remedy += f" (every file must have what you named: {', '.join(sorted(named))})"
        yield from ((place, item) for place, item in self._read(path, headers, remedy, read) if item)

    def _read(
        self, path: Path, headers: Sequence[set[str]], remedy: str, read: Callable[[Fields], _Item]
    ) -> Iterator[tuple[Place, _Item]]:
        """What `read` makes of each record. `remedy` tells the user how to name fields that are not found."""
        named = self.text_field or self.prompt_field
        for place, fields in self.records(path, headers, remedy=remedy):
            try:
                for record in [Fields(fields)] if named else shapes.instances(fields):
                    item = read(record)
                    self._leave_out("fields not used", *record.unused())
                    yield place, item
            except UnknownShape as error:
                self.reject(place, BadRecord(error.cause, error.detail, remedy))
            except BadRecord as error:
                self.reject(place, error)

    def _leave_out(self, kind: str, *names: str) -> None:
        for name in sorted(names):
            known = self._left_out[kind]
            shown = repr(name[:40])
            known[shown if len(known) < _MOST_NAMES or shown in known else "others"] += 1

    def notes(self) -> list[str]:
        """What was in the files and is not in the result, by name, with its number of records."""
        return [
            f"{kind}: " + ", ".join(f"{name} ({count:,})" for name, count in names.items())
            for kind, names in self._left_out.items()
        ]

    def summary(self) -> list[str]:
        return [f"{reason}: {count:,}" for reason, count in self.counts.items()] + self.notes()

    def records(
        self,
        path: Path,
        headers: Sequence[set[str]] = shapes.TEXT_HEADERS,
        columns: Sequence[str] = (),
        remedy: str = shapes.TEXT_REMEDY,
    ) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Each record's fields under lower-case names. Running text comes as {"text": piece}.

        The rest concerns tables. The header is the first row that holds every name of one of `headers`.
        A table without one is read as `columns` if it has that many, and else refused with `remedy`.
        """
        with path.open("rb") as file:
            done = 0
            try:
                for place, value in self._parse(path, file, headers, columns, remedy):
                    try:
                        record = _as_record(value)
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
        if kind in ("parquet", "arrow"):
            yield from parse_parquet(path, file)
            return
        if kind == "xlsx":
            pass_over = partial(self._leave_out, "sheets not used")
            yield from parse_workbook(path, file, headers, columns, remedy, pass_over)
            return
        stream: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
        if path.suffix.lower() == ".zst":
            stream = io.BufferedReader(ZstdStream(file), 1 << 16)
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


def _as_record(value: Any) -> dict[str, Any]:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str):
        return {"text": value}
    return {"messages": value} if isinstance(value, list) else fields_of(value)


def _field_name(flag: str | None) -> str | None:
    return flag.strip().lower() if flag else None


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
