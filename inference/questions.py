"""Multiple-choice files in the C-Eval and MMLU layouts, and the prompt that each question becomes."""

import ast
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from corpus.reader import Reader
from corpus.records import BadRecord, undecodable

HEADERS = [{"question", "a", "b"}, {"question", "choices"}, {"question", "options"}]
COLUMNS = ["question", "a", "b", "c", "d", "answer"]  # MMLU's own files have no header
_REMEDY = "Name the columns question, A, B, C, D and answer"
_LETTERS = "abcdefghij"


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int

    @property
    def prompt(self) -> str:
        """A space and a choice's text follow it. Small models cannot yet answer with a letter."""
        chinese = re.search("[\u4e00-\u9fff]", self.text)
        return f"问题：{self.text}\n答案：" if chinese else f"Question: {self.text}\nAnswer:"


def read_questions(reader: Reader, path: Path) -> Iterator[Question]:
    for place, record in reader.records(path, HEADERS, COLUMNS, _REMEDY):
        try:
            yield to_question(record)
        except BadRecord as error:
            reader.reject(place, error)


def to_question(record: dict[str, Any]) -> Question:
    listed = record.get("choices", record.get("options"))
    if isinstance(listed, str):  # a list saved in a table's cell
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            listed = ast.literal_eval(listed)
    cells = [record.get(letter) for letter in _LETTERS] if listed is None else listed
    choices = [_text(cell) for cell in cells] if isinstance(cells, list) else []
    while choices and not choices[-1]:
        choices.pop()
    question = _text(record.get("question"))
    if not question or len(choices) < 2 or not all(choices):
        raise BadRecord("a question or a choice is missing", remedy="Give a question and two or more choices")

    answer = unicodedata.normalize("NFKC", _text(record.get("answer"))).lower()
    keys = {letter: index for index, letter in enumerate(_LETTERS[: len(choices)])}
    if listed is not None:  # only in a list is it certain that counting starts at 0
        keys |= {spelling: index for index in range(len(choices)) for spelling in (f"{index}", f"{index}.0")}
    if not answer:
        raise BadRecord("no answer", remedy="Use a split that has answers, such as C-Eval's val")
    if answer == "answer":  # a header that we do not know, read as a question
        raise BadRecord("the header is not known", remedy=_REMEDY)
    if answer not in keys:
        wanted = "letter" if listed is None else "letter, or its index from 0"
        raise BadRecord("the answer names no choice", f"found {answer[:40]!r}", f"Give the choice's {wanted}")
    return Question(question, choices, keys[answer])


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadRecord("a field is not text", f"found {str(value)[:40]!r}")
    text = "" if value is None or value != value else str(value).strip()  # pandas writes a gap as NaN
    if fault := undecodable(text):
        raise fault
    return text
