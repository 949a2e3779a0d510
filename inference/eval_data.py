"""What eval.py reads: whether a file holds text, chats, pairs or questions, and the file of --prompts."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError, notice
from corpus.pretraining import held_out_tokens, is_data_folder
from corpus.reading import record_shapes as shapes
from corpus.reading.containers import container
from corpus.reading.conversations import to_messages, user_turns
from corpus.reading.files import find_files
from corpus.reading.parsing import MisnamedJson
from corpus.reading.reader import Reader
from corpus.reading.records import BadRecord, Fields, UnknownShape, undecodable
from corpus.reading.refusals import CHAT, TEXT, Layout, Names
from corpus.reading.round_trip import RoundTrip
from corpus.reading.tables import Header, NoHeader
from corpus.reading.text_files import open_text
from inference.questions import LAYOUT, holds_questions, read_questions
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message

_PROMPT_FIELDS = ["prompt", "question", "query", "instruction", "input", "text", "问题"]
_ANSWER_LETTER = re.compile(r"(?m)(^(?i:answer|答案)\s*[:：]\s*|[,;\t])[A-D]$")  # at the end of a line
_PROMPTS = Layout(
    '{"prompt": "..."}', ("prompt_field",), [{name} for name in _PROMPT_FIELDS] + shapes.CHAT_HEADERS
)


class EvalFile(NamedTuple):
    path: Path
    kind: str  # held_out, text, chat, pair or choice
    records: list[Any]  # none for a data folder, whose tokens depend on the model


def read_file(reader: Reader, path: Path) -> EvalFile:
    if is_data_folder(path):
        return EvalFile(path, "held_out", [])
    kind = _kind(deepcopy(reader), path)  # a copy, so that nothing is counted twice
    if kind == "choice":
        records: list[Any] = read_questions(reader, path)
    elif kind == "text":
        records = [text for _, text in reader.documents(path)]
    else:  # a chat is a pair without its rejected side
        records = [sides for _, sides in reader.conversations(path, pairs=kind == "pair")]
    for line in reader.summary():
        notice(f"{path}: {line}")
    if not records:
        raise UserError(f"{path}: holds nothing to score. Leave it out of --data.")
    return EvalFile(path, kind, records)


def spelled_by(tokenizer: Tokenizer, file: EvalFile) -> EvalFile:
    """Without the few records that the tokenizer loses text of. A file with more of them is refused."""
    if file.kind == "held_out":
        held_out_tokens(file.path, tokenizer)  # which refuses another tokenizer's folder
    counts: Counter[str] = Counter()
    records = list(RoundTrip(tokenizer).keep(file.path, file.records, counts))
    for reason, count in counts.items():
        notice(f"{file.path}: {reason}: {count:,}")
    return file._replace(records=records)


def _kind(reader: Reader, path: Path) -> str:
    """By the flags, if the file has the fields that they name, and else by the first records' fields."""
    if container(path) == "text":
        if not reader.text_field:
            _refuse_questions_as_text(reader, path)
        return "text"
    if reader.has_named_fields(path, TEXT):
        return "text"
    has_named_fields = reader.has_named_fields(path, CHAT)
    if has_named_fields and reader.answer_field:
        return "chat"
    with suppress(UserError):
        if next(reader.conversations(path, pairs=True), None):
            return "pair"
    if has_named_fields:
        return "chat"
    if holds_questions(reader, path):
        return "choice"
    for fields in _first_records(reader, path):
        with suppress(BadRecord):
            if "text" not in fields and to_messages(shapes.instances(fields)[0]):
                return "chat"
        # A choice such as "text" can pass for a header, and then its answer's letter names a column.
        letters = fields.keys() & set("abcd")
        if container(path) == "table" and len(fields) >= 5 and len(letters) == 1:
            raise UserError(f"{path}: looks like questions with no header. {LAYOUT}.")
    return "text"


def _first_records(reader: Reader, path: Path) -> list[Fields]:
    try:
        records = reader.records(path, Header(shapes.TEXT_HEADERS))
        return [fields for _, fields in islice(records, 50)]
    except NoHeader as error:
        flags = "Name its columns with --text_field, or with --prompt_field and --answer_field"
        raise UserError(f"{error.cause}. {flags}. {LAYOUT}.\n{TEXT.advice}") from None


def _refuse_questions_as_text(reader: Reader, path: Path) -> None:
    try:
        first = next(reader.records(path, Header([])), None)
    except MisnamedJson as error:
        raise UserError(f"{error} {LAYOUT}.") from None
    if first and _ANSWER_LETTER.search(first[1]["text"]):
        advice = "If it is a table, rename it to .csv. To score it as prose, pass --text_field text"
        raise UserError(f"{path}: looks like questions, not prose. {advice}. {LAYOUT}.")


def read_prompts(reader: Reader, source: Path) -> list[list[Message]]:
    """Each line of a text file, and each record's prompt as training builds it; of a chat, the first."""
    prompts = []
    for path in find_files([source]):
        if container(path) == "text":
            prompts += _prompt_lines(reader, path)
        else:
            prompts += [turns for _, turns in reader.read(path, _PROMPTS, _prompt)]
    for line in reader.summary():
        notice(f"{source}: {line}")
    prompts = [turns for turns in prompts if turns and turns[-1].content.strip()]
    if not prompts:
        raise UserError(f"{source}: holds no prompt. Write one on each line.")
    return prompts


def _prompt_lines(reader: Reader, path: Path) -> list[list[Message]]:
    """Whole lines, as they stand. A reader's pieces are not that, so it only checks the file."""
    for _ in reader.records(path, Header([])):
        pass
    with path.open("rb", buffering=0) as file:
        lines = filterfalse(undecodable, open_text(path, file, reader.encodings.of(path)))
        return [[Message("user", line.strip())] for line in lines]


def _prompt(reader: Reader, record: Fields, names: Names) -> Iterator[list[Message]]:
    turns = _turns_with_or_without_answer(record, names.get("prompt_field"))
    asked = user_turns(turns)
    has_prompt_field = any(map(record.get, [*_PROMPT_FIELDS, "history"]))
    if asked:  # the turns before a prompt are its context, and a whole chat is asked from its start
        last = asked[-1] if has_prompt_field else asked[0]
        yield turns[: last + 1]


def _turns_with_or_without_answer(record: Fields, name: str | None) -> list[Message]:
    try:
        return to_messages(record, name)
    except UnknownShape:  # it has no answer, or is only text
        found = record.found()
    stand_ins = {"output": ""}
    if "text" in record:
        stand_ins["user"] = record["text"]
    added = stand_ins.keys() - record.keys()
    record.update(stand_ins | record)
    try:
        return to_messages(record, name)
    except UnknownShape:
        raise UnknownShape("no field is known as a prompt", found) from None
    finally:  # so that no message names a field that the file does not have
        for field in added:
            del record[field]
