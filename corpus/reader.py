"""The one reader behind every script: records with their place, and documents and conversations on top."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from cli import UserError, shell_line
from corpus import record_shapes as shapes
from corpus.cleaning import MARKER, RoundTrip, clean, split_documents, without_markers
from corpus.file_formats import open_text, parse_arrow, parse_json, parse_text, pieces
from corpus.files import container, refuse_lfs_pointer
from corpus.records import (
    BadRecord,
    Continuation,
    Fields,
    Location,
    Parsed,
    UnknownShape,
    fields_of,
    joined,
    unfolded,
    wrong_encoding,
)
from corpus.rows import DATA_VERSION
from corpus.tables import Header, parse_table, parse_workbook
from tokenizer.chat_format import Message

_MAX_DOCUMENT = 1_000_000  # characters; a tokenizer needs some hundred bytes for each
_MOST_NAMES = 100  # of unused fields or unknown roles that are told apart
_Item = TypeVar("_Item")


@dataclass
class Reader:
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    text_field: str | None = None
    on_progress: Callable[[int], object] = lambda size: None  # told of each further run of bytes read
    counts: Counter[str] = field(default_factory=Counter)  # what was skipped, dropped or mended, by reason
    prompt_field: str | None = None
    answer_field: str | None = None
    round_trip: RoundTrip | None = None  # drops or refuses text that its tokenizer loses
    version: int = DATA_VERSION
    # The number of records with each unused field or unknown role.
    _left_out: dict[str, Counter[str]] = field(default_factory=partial(defaultdict, Counter), init=False)

    def documents(self, path: Path) -> Iterator[tuple[Location, str]]:
        """A long text comes in pieces. Each after the first is a `Continuation`, which is a kind of `str`."""
        kind = container(path)
        name = None if kind == "text" else _field_name(self.text_field)

        def read(record: Fields) -> Iterator[str]:
            lines = unfolded(record.get(name)) if name and kind in ("table", "xlsx") else None
            if name and lines and isinstance(lines, list) and all(isinstance(line, str) for line in lines):
                record[name] = lines
            turns = shapes.to_texts(record, name)
            parts = split_documents(turns[0]) if len(turns) == 1 else turns
            first, last = (
                (record["first"], record["last"]) if kind == "text" and len(parts) == 1 else (True, True)
            )
            texts = [without_markers(part, self.counts, first, last) for part in parts]
            for text in texts if len(turns) == 1 else [joined(*texts)]:
                if not text or text.isspace():
                    self.counts["empty"] += 1
                elif len(text) > _MAX_DOCUMENT:
                    yield from pieces(text)
                else:
                    yield text if first else Continuation(text)

        found = self._read(path, [{name}] if name else shapes.TEXT_HEADERS, shapes.TEXT_REMEDY, read)
        return self._spelled(path, found)

    def conversations(self, path: Path) -> Iterator[tuple[Location, list[Message]]]:
        """An answer that is not to be trained on comes as a `Context`, which is a kind of `Message`."""

        def read(record: Fields) -> Iterator[list[Message]]:
            prompt, answer = _field_name(self.prompt_field), _field_name(self.answer_field)
            messages = shapes.to_messages(record, prompt_field=prompt, answer_field=answer)
            if messages := self._clean(record, messages, self.counts):
                if not answer and shapes.chosen_field(record):
                    self.counts["preference pairs, of which only the chosen answer is used"] += 1
                yield messages

        return self._spelled(path, self._read_chats(path, shapes.CHAT_REMEDY, read))

    def pairs(self, path: Path) -> Iterator[tuple[Location, list[Message], list[Message]]]:
        """The chosen and the rejected conversation. Only their last answers differ, and are trained on."""

        def read(record: Fields) -> Iterator[list[list[Message]]]:
            sides = []
            counts: Counter[str] = Counter()
            for messages in shapes.to_pair(record, _field_name(self.prompt_field)):
                side_counts: Counter[str] = Counter()
                sides.append(self._clean(record, messages, side_counts))
                counts |= side_counts  # so that a pair counts once
                if not sides[-1]:
                    self.counts.update(side_counts)
                    return
            chosen, rejected = sides
            if chosen == rejected or chosen[:-1] != rejected[:-1]:
                cause = "are the same" if chosen == rejected else "differ before the last answer"
                self.counts[f"dropped: chosen and rejected {cause}"] += 1
            else:
                self.counts.update(counts)
                yield sides

        found = self._read_chats(path, shapes.PAIR_REMEDY, read)
        return self._spelled(path, ((place, sides[0], sides[1]) for place, sides in found))

    def _spelled(self, path: Path, items: Iterator[_Item]) -> Iterator[_Item]:
        return self.round_trip.keep(path, items, _all_text, self.counts) if self.round_trip else items

    def _clean(self, record: Fields, messages: list[Message], counts: Counter[str]) -> list[Message]:
        unknown = {role for role, _ in messages} - {"system", "user", "assistant", "tool"}
        self._leave_out("roles not known", *unknown)
        if self.version > 1:
            messages = shapes.with_tools(record, messages)
            messages = [turn._replace(content=without_markers(turn.content, counts)) for turn in messages]
            if any(MARKER.search(turn.content) for turn in messages):
                counts["records with a marker such as </s> inside a turn, kept as text"] += 1
        return clean(messages, counts)

    def _read_chats(
        self, path: Path, remedy: str, read: Callable[[Fields], Iterator[_Item]]
    ) -> Iterator[tuple[Location, _Item]]:
        if container(path) == "text":
            raise UserError(f"{path}: plain text holds no conversations. Use JSON, CSV, TSV or parquet.")
        headers = shapes.CHAT_HEADERS
        if named := {name for name in map(_field_name, (self.prompt_field, self.answer_field)) if name}:
            headers = [named]
            remedy += f" (every file must have what you named: {', '.join(sorted(named))})"
        return self._read(path, headers, remedy, read)

    def _read(
        self, path: Path, headers: Sequence[set[str]], remedy: str, read: Callable[[Fields], Iterator[_Item]]
    ) -> Iterator[tuple[Location, _Item]]:
        """What `read` makes of each record. `remedy` tells the user how to name fields that are not found."""
        named = self.text_field or self.prompt_field
        for place, fields in self.records(path, headers, remedy=remedy):
            try:
                for record in [Fields(fields)] if named else shapes.instances(fields):
                    items = list(read(record))
                    self._leave_out("fields not used", *record.unused())
                    for item in items:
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
    ) -> Iterator[tuple[Location, dict[str, Any]]]:
        """Each record's fields under lower-case names. Running text comes in pieces, each under "text".

        The other arguments concern tables: see `Header`.
        """
        refuse_lfs_pointer(path)
        done = 0
        with path.open("rb", buffering=0) as file:
            for place, value in self._parse(path, file, Header(headers, columns, remedy)):
                try:
                    record = _as_record(value)
                except BadRecord as error:
                    self.reject(place, error)
                    continue
                if (position := file.tell()) > done:
                    self.on_progress(position - done)
                    done = position
                yield place, record
        self.on_progress(max(0, path.stat().st_size - done))

    def reject(self, place: Location, error: BadRecord) -> None:
        """Stop at a bad record, or count it if the user asked to go on."""
        if not self.skip_bad_records:
            raise UserError(f"{place}: {error}, or pass --skip_bad_records.") from None
        self.counts[f"bad record: {error.cause}"] += 1

    def _parse(self, path: Path, file: IO[bytes], header: Header) -> Parsed:
        kind = container(path)
        text = partial(open_text, path, file, self.encoding)
        try:
            if kind in ("parquet", "arrow"):
                yield from parse_arrow(path, file)
            elif kind == "xlsx":
                yield from parse_workbook(path, file, header, partial(self._leave_out, "sheets not used"))
            elif "\0" in text().read(100):  # UTF-16 can pass for UTF-8, and would be misread
                raise UserError(f"{path}: has NUL characters. Remove them, or try --encoding utf-16.")
            elif kind == "table":
                yield from parse_table(path, text, header)
            else:
                yield from parse_text(path, text()) if kind == "text" else parse_json(path, text)
        except UserError:
            raise
        except Exception as error:  # the errors of gzip, zip, XML, openpyxl and pyarrow have no common base
            raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UserError:
    if isinstance(error, UnicodeError) and container(path) in ("text", "json", "table"):
        return UserError(f"{path}: {wrong_encoding()}.")
    if "requires too much memory" in str(error):  # pyarrow passes on zstd's words, but not its code
        unpack = shell_line("zstd", "-d", "--long=31", path)
        return UserError(f"{path}: has too long a zstd window. Unpack it first: {unpack}")
    packed = {".gz": "whole gzip", ".zst": "whole zstd"}.get(path.suffix.lower())
    kind, cause = packed or f"readable {container(path)}", str(error) or type(error).__name__
    return UserError(f"{path}: not a {kind} file ({cause}). It is damaged: download or save it again.")


def _as_record(value: Any) -> dict[str, Any]:
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str):
        return {"text": value}
    return {"messages": value} if isinstance(value, list) else fields_of(value)


def _field_name(flag: str | None) -> str | None:
    return flag.strip().lower() if flag else None


def _all_text(item: Any) -> str:
    """Of a place and its document, or a place and its conversations."""
    if isinstance(item[1], str):
        return item[1]
    return " ".join(turn.content.strip() for messages in item[1:] for turn in messages)
