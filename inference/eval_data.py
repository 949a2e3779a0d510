"""What eval.py reads: whether a file holds text, chats, pairs or questions, and the file of --prompts."""

import re
from collections import Counter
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
from corpus.reading.reader import Reader
from corpus.reading.records import BadRecord, Fields, UnknownShape, undecodable
from corpus.reading.round_trip import RoundTrip
from corpus.reading.tables import Header
from corpus.reading.text_files import open_text
from inference.questions import LAYOUT, holds_questions, read_questions
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message

_PROMPT_FIELDS = ["prompt", "question", "query", "instruction", "input", "text", "问题"]
# Text that opens with a JSON object, or has a line that ends in an answer's letter.
_RECORDS = r'\A[\s\[]*\{\s*"[^"\n]*"\s*:|(?m:(^(?i:answer|答案)\s*[:：]\s*|[,;\t])[A-D]$)'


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
    """By the flags, and else by the names of the first records' fields."""
    if reader.text_field:
        return "text"
    with suppress(UserError):
        if not reader.answer_field and next(reader.conversations(path, pairs=True), None):
            return "pair"
    if reader.prompt_field or reader.answer_field:
        return "chat"
    if holds_questions(reader, path):
        return "choice"
    remedy = f"Name its fields with --text_field, or with --prompt_field and --answer_field. {LAYOUT}"
    records = reader.records(path, Header(shapes.TEXT_HEADERS, remedy))
    is_text = container(path) == "text"
    for _, fields in islice(records, 1 if is_text else 50):
        if is_text and re.search(_RECORDS, fields["text"]):
            advice = "Rename it to .jsonl or .csv, or score it as prose with --text_field text"
            raise UserError(f"{path}: looks like JSON Lines or questions, not prose. {advice}. {LAYOUT}.")
        with suppress(BadRecord):
            if "text" not in fields and to_messages(shapes.instances(fields)[0]):
                return "chat"
        # A choice such as "text" can pass for a header, and then its answer's letter names a column.
        letters = fields.keys() & set("abcd")
        if container(path) == "table" and len(fields) >= 5 and len(letters) == 1:
            raise UserError(f"{path}: looks like questions with no header. {LAYOUT}.")
    return "text"


def read_prompts(reader: Reader, source: Path) -> list[list[Message]]:
    """Each line of a text file, and each record's prompt as training builds it; of a chat, the first."""
    name = reader.prompt_field
    headers = [{name}] if name else [{field} for field in _PROMPT_FIELDS] + shapes.CHAT_HEADERS
    prompts = []
    for path in find_files([source]):
        records = list(reader.records(path, Header(headers, "Name its field with --prompt_field")))
        if container(path) == "text":  # known to be sound by now, but its records are not whole lines
            with path.open("rb", buffering=0) as file:
                lines = filterfalse(undecodable, open_text(path, file, reader.encoding))
                prompts += [[Message("user", line.strip())] for line in lines]
            continue
        for place, fields in records:
            try:
                prompts.append(_prompt(fields, name))
            except BadRecord as error:
                reader.reject(place, error)
    for line in reader.summary():
        notice(f"{source}: {line}")
    prompts = [turns for turns in prompts if turns and turns[-1].content.strip()]
    if not prompts:
        raise UserError(f"{source}: holds no prompt. Write one on each line.")
    return prompts


def _prompt(fields: Fields, name: str | None) -> list[Message]:
    try:
        turns = to_messages(fields, name)
    except UnknownShape:  # it has no answer, or is only text
        blank = {"output": ""} | ({"user": fields["text"]} if "text" in fields else {})
        turns = to_messages(Fields(blank | fields), name)
    asked = user_turns(turns)
    if not asked:
        return []
    has_prompt_field = any(map(fields.get, [*_PROMPT_FIELDS, "history"]))
    # The turns before a prompt are its context. A whole chat is asked from its start.
    last = asked[-1] if has_prompt_field else asked[0]
    return turns[: last + 1]
