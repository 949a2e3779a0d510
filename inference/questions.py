"""Multiple-choice files, read by their parts: a passage, the question, the choices and the answer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError
from corpus.files import container
from corpus.reader import Reader
from corpus.records import BadRecord, Fields, Place, as_list, as_text, fields_of, joined, unfolded

# The names of each part. To read another layout, add its names here.
_PASSAGES = ["passage", "article", "context", "paragraph", "story", "premise", "support", "text", "ctx"]
_PASSAGES += ["passages", "paragraphs", "document", "dialogue", "flores_passage", "startphrase", "材料"]
_QUESTIONS = ["question", "query", "question_stem", "stem", "goal", "prompt", "input", "问题", "题目"]
_CHOICES = ["endings", "choices", "options", "candidates", "answers", "选项"]
_ANSWERS = ["answer", "answerkey", "answer_key", "answer_idx", "answer_index", "label", "gold", "target"]
_ANSWERS += ["correct", "correct_answer", "correct_answer_num", "correct_option", "cop", "答案", "正确答案"]
# A choice's own column is a prefix and a label: B, option_b, sol2, ending1.
_LETTERS = "abcdefghij"
_PREFIXES = ["ending", "option", "choice", "answer", "mc_answer", "sol", "op", "选项"]
_CHOICE_COLUMNS = [("", _LETTERS)] + [
    (prefix + separator, labels)
    for prefix, separator, labels in product(_PREFIXES, ["", "_", " "], [_LETTERS, "0123456789", "123456789"])
]

_CHOICE_HEADERS = [{name} for name in _CHOICES]
_CHOICE_HEADERS += [{prefix + labels[0], prefix + labels[1]} for prefix, labels in _CHOICE_COLUMNS]
HEADERS = [{name} | choices for name in (*_QUESTIONS, "ctx", "startphrase") for choices in _CHOICE_HEADERS]
COLUMNS = ["question", "a", "b", "c", "d", "answer"]  # MMLU's own files have no header
_REMEDY = "Name the columns question, A, B, C, D and answer"

# The ways in which an answer can name a choice.
_LABEL, _TEXT, _FROM_0, _FROM_1 = "a label", "a choice's text", "an index from 0", "an index from 1"


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int
    passage: str = ""  # with no `text`, the choices continue it

    @property
    def prompt(self) -> str:
        """A space and a choice's text follow it. Small models cannot yet answer with a letter."""
        if not self.text:
            return self.passage
        if re.search("[\u4e00-\u9fff]", self.text):
            return joined(self.passage, f"问题：{self.text}", "答案：")
        return joined(self.passage, f"Question: {self.text}", "Answer:")


class _Undecided(NamedTuple):
    """A question whose answer may mean several things, until the whole file has been seen."""

    question: Question
    answer: str
    readings: dict[str, int]  # the choice that it names, by each way of reading that fits it
    usual: str  # the way that settles a tie in this layout
    could_be_text: bool  # not so for a JSON number among choices that are strings


def holds_questions(reader: Reader, path: Path, count: int) -> bool:
    """By the first `count` records."""
    with suppress(UserError):
        for _, fields in islice(reader.records(path, HEADERS, COLUMNS), count):
            # Any table of six columns can be read as COLUMNS. Questions show by their answers.
            if list(fields) == COLUMNS and container(path) in ("table", "xlsx"):
                if _folded(fields["answer"]) in list("abcd"):
                    return True
            elif is_question(fields):
                return True
    return False


def is_question(fields: dict[str, Any]) -> bool:
    record = Fields(_flattened(fields))
    has_choices = _first(record, _CHOICES) or _choice_columns(record)
    return bool(has_choices and record.first(*_QUESTIONS, *_ANSWERS))


def read_questions(reader: Reader, path: Path) -> Iterator[Question]:
    """Every answer of a file is read in the same way: the one that fits most of them."""
    found: list[tuple[Place, _Undecided]] = []
    for place, fields in reader.records(path, HEADERS, COLUMNS, _REMEDY):
        record = Fields(_flattened(fields))
        try:
            found.append((place, _parse(record)))
        except BadRecord as error:
            reader.reject(place, error)
            continue
        if unused := ", ".join(map(repr, sorted(record.unused()))):
            reader.counts[f"fields not used ({unused[:200]})"] += 1
    way = _decide(found, reader.counts)
    for place, item in found:
        if way in item.readings:
            yield item.question._replace(answer=item.readings[way])
        else:
            detail = f"found {item.answer[:40]!r}, where most answers are {way}"
            reader.reject(place, BadRecord("the answer names no choice", detail, "Give the choice's letter"))


def _decide(found: list[tuple[Place, _Undecided]], counts: Counter[str]) -> str:
    fits = Counter(way for _, item in found for way in item.readings)
    best = [way for way in (_LABEL, _FROM_0, _FROM_1, _TEXT) if fits[way] == max(fits.values(), default=0)]
    for place, (question, answer, readings, usual, could_be_text) in found:
        named = {way: question.choices[readings[way]] for way in best if way in readings}
        if len(set(named.values())) < 2:
            continue
        if usual in named and not (_TEXT in named and could_be_text):
            counts[f"answers taken as {usual}, although another reading fits too"] = len(found)
            return usual
        meanings = ", ".join(f"{choice[:40]!r} as {way}" for way, choice in named.items())
        raise UserError(
            f"{place}: the answer names no choice beyond doubt, and the rest of the file leaves it "
            f"ambiguous: {answer[:40]!r} is {meanings}. Give the answers as letters."
        )
    return best[0]


def _parse(record: Fields) -> _Undecided:
    field, labels, cells = _choices(record)
    choices = [_text(cell) for cell in cells]
    while choices and not choices[-1]:
        choices.pop()
    # The question may be a whole prompt already, with the labels that ours adds.
    text = re.sub(r"(?i)\n(answer|答案)[:：]$", "", _text(record[_first(record, _QUESTIONS)]))
    *before, text = map(str.strip, re.split(r"(?im)^(?:question|问题)[:：]", text, maxsplit=1))
    parts = dict.fromkeys([*(_lines(record[name]) for name in _PASSAGES), *before])
    passage = joined(*(part for part in parts if part != text))
    continued = field.startswith("ending") or (not text and "ctx" in record)
    if continued:
        text, passage = "", passage or text
    if not (passage if continued else text) or len(choices) < 2 or not all(choices):
        remedy = "Give a question and two or more choices"
        raise BadRecord("a question or a choice is missing", record.found(), remedy)

    name = _first(record, _ANSWERS)
    value = record[name]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    answer = _text(value)
    if not answer:
        raise BadRecord("no answer", record.found(), "Use a split that has answers, such as C-Eval's val")
    if answer.lower() in _ANSWERS and list(record) == COLUMNS and answer not in choices:
        raise BadRecord("the header is not known", remedy=_REMEDY)  # and so was read as a question
    readings = _readings(answer, labels, choices)
    if not readings:
        raise BadRecord("the answer names no choice", f"found {answer[:40]!r}", "Give the choice's letter")
    usual = _LABEL if labels and name not in ("label", "gold") else _FROM_0
    question = Question(text, _without_letters(choices), -1, passage)
    return _Undecided(question, answer, readings, usual, type(value) is type(cells[0]))


def _choices(record: Fields) -> tuple[str, list[Any], list[Any]]:
    """The choices' field or first column, their labels if they have any, and their values."""
    name = _first(record, _CHOICES)
    if not name:
        columns = _choice_columns(record)
        return min(columns.values(), default=""), list(columns), [record[key] for key in columns.values()]
    value = unfolded(record[name])
    if isinstance(value, dict) and "text" in value:  # {"text": [...], "label": [...]}
        return name, as_list(value.get("label")), as_list(value["text"])
    if isinstance(value, dict):  # {"A": ..., "B": ...}
        return name, list(value), list(value.values())
    items = as_list(value)
    if all(isinstance(item, dict) for item in items):  # [{"label": ..., "text": ...}, ...]
        inner = [Fields(fields_of(item)) for item in items]
        labels = [item[item.first("label", "key")] for item in inner]
        return name, labels if any(labels) else [], [item[item.first("text", "value")] for item in inner]
    return name, [], items


def _choice_columns(record: Fields) -> dict[str, str]:
    """By label."""
    for prefix, labels in _CHOICE_COLUMNS:
        if prefix + labels[0] in record and prefix + labels[1] in record:
            return {label: prefix + label for label in labels}
    return {}


def _readings(answer: str, labels: list[Any], choices: list[str]) -> dict[str, int]:
    key = _folded(answer).removesuffix(".0").strip("().")
    readings = {}
    keys = [_folded(_text(label)) for label in labels]
    if re.fullmatch(r"\d{1,4}", key):
        readings = {_FROM_0: int(key), _FROM_1: int(key) - 1}
        if key in keys:
            readings[_LABEL] = keys.index(key)
    elif key in (*keys, *_LETTERS):  # a letter may stand among indices
        index = keys.index(key) if key in keys else _LETTERS.index(key)
        readings = dict.fromkeys([_LABEL, _FROM_0, _FROM_1], index)
    for texts in (choices, _without_letters(choices)):
        folded = [_folded(text) for text in texts]
        if _folded(answer) in folded:
            readings[_TEXT] = texts.index(answer) if answer in texts else folded.index(_folded(answer))
    return {way: index for way, index in readings.items() if 0 <= index < len(choices)}


def _without_letters(choices: list[str]) -> list[str]:
    """Where every choice opens with its own letter: "(A)Ann", "B. Bo"."""
    bare = []
    for letter, choice in zip(_LETTERS, choices, strict=False):
        if found := re.fullmatch(rf"(?is)[(（]?{letter}\s*[.)）．、:：]\s*(.+)", choice):
            bare.append(found[1])
    return bare if len(bare) == len(choices) else choices


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """Some files nest the question's text and its choices under "question"."""
    if isinstance(inner := fields.get("question"), dict):
        return fields | {"question": None} | fields_of(inner)
    return fields


def _first(record: Fields, names: list[str]) -> str:
    """The first of these fields that holds anything. 0 counts."""
    return next((name for name in names if record.get(name) not in (None, "")), "")


def _text(value: Any) -> str:
    return as_text(value).strip()


def _lines(value: Any) -> str:
    return joined(*value) if isinstance(value, list) else _text(value)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()
