"""The one reader behind every script: records with their place, and documents and conversations on top."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from cli import UserError, flags_for
from corpus.reading import record_shapes as shapes
from corpus.reading.cleaning import ROLES, clean
from corpus.reading.containers import container
from corpus.reading.conversations import to_messages, to_pair
from corpus.reading.documents import to_texts
from corpus.reading.encodings import Encodings
from corpus.reading.files import refuse_lfs_pointer
from corpus.reading.markers import MARKER, split_documents, without_markers
from corpus.reading.parsing import parse_file
from corpus.reading.placeholders import refuse_placeholders
from corpus.reading.records import (
    TOO_LARGE,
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
from corpus.reading.refusals import CHAT, PAIR, TEXT, Layout, Names, RefusedRecord, remedy_for
from corpus.reading.round_trip import RoundTrip
from corpus.reading.tables import Header, NoHeader
from corpus.reading.text_files import Continuation, pieces
from corpus.reading.turns import with_tools
from corpus.revisions import rules_of
from corpus.rows import DATA_VERSION
from tokenizer.chat_format import Message

_MAX_DOCUMENT = 1_000_000  # characters; a tokenizer needs some hundred bytes for each
_MOST_NAMES = 100  # of unused fields or unknown roles that are told apart
_LOOK_AHEAD = 1000  # records at a file's start, in which a named field or a good record is looked for
# Makes documents, or conversations, of a record. It takes the reader, so that a spare one can try things out.
_Read = Callable[["Reader", Fields, Names], Iterator[Any]]


@dataclass
class Reader:
    """A field without a comment is the flag of that name."""

    encodings: Encodings = Encodings()  # what --encoding says of each file
    skip_bad_records: bool = False
    text_field: str | None = None
    prompt_field: str | None = None
    answer_field: str | None = None
    split: Literal["lines"] | None = None
    version: int = DATA_VERSION  # the run's
    round_trip: RoundTrip | None = None  # drops or refuses text that its tokenizer loses

    def __post_init__(self) -> None:
        self.on_progress: Callable[[int], object] = lambda size: None  # told of each run of bytes read
        self.counts: Counter[str] = Counter()  # what was skipped, dropped or mended, by reason
        self._left_out: dict[str, Counter[str]] = defaultdict(Counter)  # records by unused field or role
        self._rules = rules_of(self.version)

    def documents(self, path: Path) -> Iterator[tuple[Location, str]]:
        """A long text comes in pieces. Each after the first is a `Continuation`, which is a kind of `str`."""
        if container(path) == "text":
            return self.read(path, TEXT, Reader._running_text)
        if container(path) in ("table", "xlsx"):
            return self.read(path, TEXT, Reader._row_documents)
        return self.read(path, TEXT, Reader._documents)

    def _running_text(self, piece: Fields, names: Names) -> Iterator[str]:
        text = without_markers(piece["text"], self.counts, piece["first"], piece["last"])
        if not text.strip():
            self.counts["empty"] += 1
        else:
            yield text if piece["first"] else Continuation(text)

    def _row_documents(self, row: Fields, names: Names) -> Iterator[str]:
        """A named cell may spell a list of lines."""
        if name := names.get("text_field"):
            lines = unfolded(row.get(name))
            if lines and isinstance(lines, list) and all(isinstance(line, str) for line in lines):
                row[name] = lines
        return self._documents(row, names)

    def _documents(self, record: Fields, names: Names) -> Iterator[str]:
        turns = to_texts(record, names.get("text_field"))
        if len(turns) == 1:
            whole = turns[0]
        else:
            whole = joined(*(without_markers(turn, self.counts) for turn in turns))
        for document in split_documents(whole):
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
        found = self.read(path, PAIR, Reader._pair) if pairs else self.read(path, CHAT, Reader._chat)
        return refuse_placeholders(path, found) if self._rules.refuses_misreads else found

    def _chat(self, record: Fields, names: Names) -> Iterator[list[list[Message]]]:
        answer = names.get("answer_field")
        messages = to_messages(record, names.get("prompt_field"), answer, self._rules)
        if messages := self._clean(record, messages, self.counts):
            if not answer and shapes.chosen_field(record):
                self.counts["preference pairs, of which only the chosen answer is used"] += 1
            yield [messages]

    def _pair(self, record: Fields, names: Names) -> Iterator[list[list[Message]]]:
        """Only the last answers differ, and are trained on."""
        sides = []
        counts: Counter[str] = Counter()
        for messages in to_pair(record, names.get("prompt_field"), self._rules):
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

    def read(self, path: Path, layout: Layout, read: _Read) -> Parsed:
        """What `read` makes of each record, less any text that the tokenizer loses."""
        found = self._read_or_advise(path, layout, read)
        return self.round_trip.keep(path, found, self.counts) if self.round_trip else found

    def _read_or_advise(self, path: Path, layout: Layout, read: _Read) -> Parsed:
        try:
            yield from self._read_records(self.records(path, self._header(layout)), layout, read)
        except NoHeader as error:
            remedy = self._remedy(Fields(error.example), layout, read)
            raise UserError(
                f"{error.cause}. If that row is data, add a header. {remedy}.\n{layout.advice}"
            ) from None
        except RefusedRecord as refusal:
            message = str(refusal) if self._has_good_record(path, layout, read) else refusal.without_skipping
            if refusal.error is not WRONG_ENCODING:
                message += f"\n{layout.advice}"
            raise UserError(message) from None

    def _read_records(self, records: Parsed, layout: Layout, read: _Read) -> Parsed:
        named = self._named(layout)
        for place, fields in records:
            names = named if _has_all(fields, named) or not self._rules.mixes_layouts else {}
            is_whole = "text_field" in names or "prompt_field" in names  # else it may hold several records
            try:
                for record in [fields] if is_whole else shapes.instances(fields):
                    items = [(place, item) for item in read(self, record, names)]
                    self._leave_out("fields not used", *record.unused())
                    yield from items
            except UnknownShape as error:
                remedy = "" if self.skip_bad_records else self._remedy(fields, layout, read)
                self.reject(place, BadRecord(error.cause, error.detail, remedy))
            except BadRecord as error:
                self.reject(place, error)

    def _named(self, layout: Layout) -> Names:
        names = {flag: field_name(getattr(self, flag) or "") for flag in layout.flags}
        return {flag: name for flag, name in names.items() if name}

    def _header(self, layout: Layout) -> Header:
        named = set(self._named(layout).values())
        if not named:
            return Header(layout.headers)
        return Header([named, *layout.headers] if self._rules.mixes_layouts else [named])

    def _spare(self) -> "Reader":
        """One with the same flags, whose counts are not kept."""
        return _LookAhead(**flags_for(Reader, self))

    def _remedy(self, record: Fields, layout: Layout, read: _Read) -> str:
        return remedy_for(record, layout, self._named(layout), partial(read, self._spare()))

    def _has_good_record(self, path: Path, layout: Layout, read: _Read) -> bool:
        """Whether --skip_bad_records would leave anything of the file."""
        spare = self._spare()
        with suppress(UserError):
            records = islice(spare.records(path, spare._header(layout)), _LOOK_AHEAD)
            return any(spare._read_records(records, layout, read))
        return False

    def has_named_fields(self, path: Path, layout: Layout) -> bool:
        """Whether fields are named, and a record near the file's start has them."""
        named = self._named(layout)
        if not named:
            return False
        with suppress(UserError):  # it comes again when the file is read
            records = islice(self._spare().records(path, self._header(layout)), _LOOK_AHEAD)
            return any(_has_all(record, named) for _, record in records)
        return False

    def refuse_absent_fields(self, paths: Sequence[Path], layout: Layout) -> None:
        """Records without the named fields are read as usual, so a mistyped name would go unnoticed."""
        named = self._named(layout)
        if not named or not self._rules.mixes_layouts:
            return
        if any(self.has_named_fields(path, layout) for path in paths):
            return
        firsts: list[tuple[Location, Fields]] = []
        for path in paths:
            if container(path) != "text":
                try:
                    firsts += islice(replace(self).records(path, self._header(layout)), 1)
                except UserError:
                    return  # this file may be the one that is meant, and reading it will say what is wrong
        if firsts and not any(_has_all(record, named) for _, record in firsts):
            place, record = firsts[0]
            flag = next(flag for flag, name in named.items() if name not in record)
            raise UserError(
                f"{place.path}: no field {named[flag]!r} ({record.found()}), and no file has the named "
                f"fields in its first {_LOOK_AHEAD:,} records. Correct --{flag}, or leave it out."
            )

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
        encoding = self.encodings.of(path)
        pass_over_sheet = partial(self._leave_out, "sheets not used")
        done = 0
        with path.open("rb", buffering=0) as file:
            for place, value in parse_file(
                path, file, header, encoding, self.split == "lines", pass_over_sheet
            ):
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
            raise RefusedRecord(place, error) from None
        self.counts[f"bad record: {error.cause}"] += 1


class _LookAhead(Reader):
    """Passes over bad records, but not so far that a refusal has to wait for a huge file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.skip_bad_records = True

    def reject(self, place: Location, error: BadRecord) -> None:
        if error is TOO_LARGE or self.counts.total() >= _LOOK_AHEAD:
            raise RefusedRecord(place, error)
        super().reject(place, error)


def _has_all(record: Fields, named: Names) -> bool:
    return all(name in record for name in named.values())
