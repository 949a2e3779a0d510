"""The one reader behind every script: records with their place, and documents and conversations on top."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from cli import UserError, shell_line
from corpus.reading import record_shapes as shapes
from corpus.reading.arrow_files import parse_arrow
from corpus.reading.cleaning import ROLES, clean
from corpus.reading.containers import TEXT_CONTAINERS, container
from corpus.reading.conversations import to_messages, to_pair
from corpus.reading.documents import to_texts
from corpus.reading.files import refuse_lfs_pointer
from corpus.reading.json_files import parse_json
from corpus.reading.markers import MARKER, split_documents, without_markers
from corpus.reading.records import (
    WRONG_ENCODING,
    BadRecord,
    Fields,
    Location,
    Parsed,
    UnknownShape,
    field_name,
    joined,
    unfolded,
)
from corpus.reading.round_trip import RoundTrip
from corpus.reading.tables import Header, parse_table, parse_workbook
from corpus.reading.text_files import Continuation, open_text, parse_text, pieces
from corpus.reading.turns import with_tools
from corpus.revisions import rules_of
from corpus.rows import DATA_VERSION
from tokenizer.chat_format import Message

_MAX_DOCUMENT = 1_000_000  # characters; a tokenizer needs some hundred bytes for each
_MOST_NAMES = 100  # of unused fields or unknown roles that are told apart
_Read = Callable[[Fields], Iterator[Any]]  # makes documents, or conversations, of a record


@dataclass
class Reader:
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    text_field: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    version: int = DATA_VERSION
    round_trip: RoundTrip | None = None  # drops or refuses text that its tokenizer loses

    def __post_init__(self) -> None:
        self.text_field = field_name(self.text_field or "")
        self.prompt_field = field_name(self.prompt_field or "")
        self.answer_field = field_name(self.answer_field or "")
        self._rules = rules_of(self.version)
        self.on_progress: Callable[[int], object] = lambda size: None  # told of each run of bytes read
        self.counts: Counter[str] = Counter()  # what was skipped, dropped or mended, by reason
        self._left_out: dict[str, Counter[str]] = defaultdict(Counter)  # records by unused field or role

    def documents(self, path: Path) -> Iterator[tuple[Location, str]]:
        """A long text comes in pieces. Each after the first is a `Continuation`, which is a kind of `str`."""
        headers = [{self.text_field}] if self.text_field else shapes.TEXT_HEADERS
        header = Header(headers, shapes.TEXT_REMEDY)
        if container(path) == "text":
            return self._read(path, header, self._running_text)
        if container(path) in ("table", "xlsx"):
            return self._read(path, header, self._row_documents)
        return self._read(path, header, self._documents)

    def _running_text(self, piece: Fields) -> Iterator[str]:
        if len(split_documents(piece["text"])) > 1:
            yield from self._texts(split_documents(piece["text"]))
            return
        text = without_markers(piece["text"], self.counts, at_start=piece["first"], at_end=piece["last"])
        if not text.strip():
            self.counts["empty"] += 1
        else:
            yield text if piece["first"] else Continuation(text)

    def _row_documents(self, row: Fields) -> Iterator[str]:
        """A named cell may spell a list of lines."""
        if self.text_field:
            lines = unfolded(row.get(self.text_field))
            if lines and isinstance(lines, list) and all(isinstance(line, str) for line in lines):
                row[self.text_field] = lines
        return self._documents(row)

    def _documents(self, record: Fields) -> Iterator[str]:
        turns = to_texts(record, self.text_field)
        if len(turns) == 1:
            return self._texts(split_documents(turns[0]))
        return self._texts([joined(*(without_markers(turn, self.counts) for turn in turns))])

    def _texts(self, documents: list[str]) -> Iterator[str]:
        for document in documents:
            text = without_markers(document, self.counts)
            if not text or text.isspace():
                self.counts["empty"] += 1
            elif len(text) > _MAX_DOCUMENT:
                yield from pieces(text)
            else:
                yield text

    def conversations(self, path: Path, pairs: bool = False) -> Parsed:
        """Each record's one conversation or, of `pairs`, its chosen and its rejected one.

        An answer that is not to be trained on comes as a `Context`, which is a kind of `Message`.
        """
        if container(path) == "text":
            raise UserError(f"{path}: plain text holds no conversations. Use JSON, CSV, TSV or parquet.")
        headers = shapes.CHAT_HEADERS
        remedy = shapes.PAIR_REMEDY if pairs else shapes.CHAT_REMEDY
        if named := {name for name in (self.prompt_field, self.answer_field) if name}:
            headers = [named]
            remedy += f" (every file must have what you named: {', '.join(sorted(named))})"
        return self._read(path, Header(headers, remedy), self._pair if pairs else self._chat)

    def _chat(self, record: Fields) -> Iterator[list[list[Message]]]:
        messages = to_messages(record, self.prompt_field, self.answer_field)
        if messages := self._clean(record, messages, self.counts):
            if not self.answer_field and shapes.chosen_field(record):
                self.counts["preference pairs, of which only the chosen answer is used"] += 1
            yield [messages]

    def _pair(self, record: Fields) -> Iterator[list[list[Message]]]:
        """Only the last answers differ, and are trained on."""
        sides = []
        counts: Counter[str] = Counter()
        for messages in to_pair(record, self.prompt_field):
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

    def _clean(self, record: Fields, messages: list[Message], counts: Counter[str]) -> list[Message]:
        unknown = {turn.role for turn in messages} - {*ROLES, "tool"}
        self._leave_out("roles not known", *unknown)
        if self._rules.checks_chats:
            messages = with_tools(record, messages)
            messages = [turn._replace(content=without_markers(turn.content, counts)) for turn in messages]
            if any(MARKER.search(turn.content) for turn in messages):
                counts["records with a marker such as </s> inside a turn, kept as text"] += 1
        return clean(messages, counts)

    def _read(self, path: Path, header: Header, read: _Read) -> Parsed:
        """What `read` makes of each record."""

        def found() -> Parsed:
            named = self.text_field or self.prompt_field
            for place, fields in self.records(path, header):
                try:
                    for record in [fields] if named else shapes.instances(fields):
                        items = [(place, item) for item in read(record)]
                        self._leave_out("fields not used", *record.unused())
                        yield from items
                except UnknownShape as error:
                    self.reject(place, BadRecord(error.cause, error.detail, header.remedy))
                except BadRecord as error:
                    self.reject(place, error)

        return self.round_trip.keep(path, found(), self.counts) if self.round_trip else found()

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

    def records(self, path: Path, header: Header) -> Parsed:
        """Each record's fields under lower-case names. Running text comes in pieces, each under "text"."""
        refuse_lfs_pointer(path)
        done = 0
        with path.open("rb", buffering=0) as file:
            for place, value in self._parse(path, file, header):
                if (position := file.tell()) > done:
                    self.on_progress(position - done)
                    done = position
                if isinstance(value, str | list):  # a bare string is a text, and a bare list a conversation
                    value = {"text" if isinstance(value, str) else "messages": value}
                if isinstance(value, BadRecord):
                    self.reject(place, value)
                    continue
                try:
                    yield place, Fields(value)
                except BadRecord as error:
                    self.reject(place, error)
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
                pass_over = partial(self._leave_out, "sheets not used")
                yield from parse_workbook(path, file, header, pass_over)
            elif "\0" in text().read(100):  # UTF-16 can pass for UTF-8, and would be misread
                raise UserError(f"{path}: has NUL characters. Remove them, or try --encoding utf-16.")
            elif kind == "table":
                yield from parse_table(path, text, header)
            elif kind == "json":
                yield from parse_json(path, text)
            else:
                yield from parse_text(path, text())
        except UserError:
            raise
        except Exception as error:  # the errors of gzip, zip, XML, openpyxl and pyarrow have no common base
            raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UserError:
    if isinstance(error, UnicodeError) and container(path) in TEXT_CONTAINERS:
        return UserError(f"{path}: {WRONG_ENCODING}.")
    if "requires too much memory" in str(error):  # pyarrow passes on zstd's words, but not its code
        unpack = shell_line("zstd", "-d", "--long=31", path)
        return UserError(f"{path}: has too long a zstd window. Unpack it first: {unpack}")
    packed = {".gz": "whole gzip", ".zst": "whole zstd"}.get(path.suffix.lower())
    kind = packed or f"readable {container(path)}"
    cause = str(error) or type(error).__name__
    return UserError(f"{path}: not a {kind} file ({cause}). It is damaged: download or save it again.")
