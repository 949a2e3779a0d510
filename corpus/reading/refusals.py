"""What a refusal offers: a flag, if it would work, and the one layout that is always read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

from cli import UserError
from corpus.reading.record_shapes import CHAT_HEADERS, TEXT_HEADERS
from corpus.reading.records import BadRecord, Fields, Location

Names = dict[str, str]  # the fields that the user has named, by flag: {"text_field": "body"}


class Layout(NamedTuple):
    """What a script reads."""

    plain: str  # one record
    flags: tuple[str, ...]  # that name its fields
    headers: list[set[str]]  # one of which a table must have

    @property
    def advice(self) -> str:
        return f"This layout is always read, with a record on each line of a .jsonl file:\n{self.plain}"


_TURNS = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
TEXT = Layout('{"text": "..."}', ("text_field",), TEXT_HEADERS)
CHAT = Layout(f'{{"messages": {_TURNS}}}', ("prompt_field", "answer_field"), CHAT_HEADERS)
PAIR = Layout('{"prompt": "...", "chosen": "...", "rejected": "..."}', ("prompt_field",), CHAT_HEADERS)

_NAMING = {
    ("text_field",): "Name the field that holds the text with --text_field",
    ("prompt_field",): "Name the field that holds the prompt, or the list of turns, with --prompt_field",
    ("prompt_field", "answer_field"): (
        "If one field holds a prompt and another its answer, name them with --prompt_field and --answer_field"
    ),
}
_MOST_TRIED = 12  # of a record's fields


class RefusedRecord(UserError):
    def __init__(self, place: Location, error: BadRecord) -> None:
        super().__init__(f"{place}: {error}, or pass --skip_bad_records.")
        self.without_skipping = f"{place}: {error}."
        self.error = error


def remedy_for(
    record: Fields, layout: Layout, named: Names, read: Callable[[Fields, Names], Iterable]
) -> str:
    """For a record whose fields were not recognised. A flag is tried, with `read`, before it is advised."""
    for flag, name in named.items():
        if name not in record:  # the flags are taken, for other records
            return f"Nor has it the field {name!r} of --{flag}. Convert the file"
    by_size = sorted(record, key=lambda name: -len(str(record.get(name))))[:_MOST_TRIED]
    for names in _namings(layout.flags, by_size):
        trial = Fields(dict(record))
        with suppress(BadRecord):
            # Any id would pass for a prompt. So the reading must also take in the longest field.
            if list(read(trial, names)) and by_size[0] not in trial.unused():
                return _NAMING[tuple(names)]
    return "Convert the file"


def _namings(flags: tuple[str, ...], fields: list[str]) -> Iterator[Names]:
    """Each way to give those fields to the flags, with the fewest flags first."""
    for count in range(1, len(flags) + 1):
        for chosen in permutations(fields, count):
            yield dict(zip(flags, chosen, strict=False))
