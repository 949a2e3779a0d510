"""Multiple-choice files, read by their parts: a passage, the question, the choices and the answer."""

import re
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError
from corpus.reading.reader import Reader
from corpus.reading.records import BadRecord, Fields, as_list, as_text, filled, joined, unfolded
from corpus.reading.tables import Header

LAYOUT = "Give multiple-choice questions the fields question, A, B, C, D and answer, with a letter as the "
LAYOUT += "answer. Run a published benchmark with lm-eval"

# The names of each part. Case, spaces and punctuation in a field's name do not matter.
_PASSAGES = ["passage", "article", "context", "paragraph", "story", "premise", "support", "text", "ctx"]
_PASSAGES += ["passages", "paragraphs", "document", "dialogue", "flores passage", "startphrase", "材料"]
_QUESTIONS = ["question", "query", "question stem", "stem", "goal", "prompt", "input", "问题", "题目", "题干"]
_CHOICES = ["endings", "choices", "options", "candidates", "选项"]
_INDICES = ["answer idx", "answer index", "label", "gold"]  # a number here does not name a column
_ANSWERS = ["answer", "answer key", *_INDICES, "target", "correct", "correct answer", "correct answer num"]
_ANSWERS += ["correct option", "cop", "答案", "正确答案", "参考答案", "标准答案", "unnamed"]
_MMLU = ["question", "a", "b", "c", "d", "unnamed"]  # its files have no header
_LETTERS = "abcdefghij"
_LABELLINGS = [_LETTERS, "0123456789", "123456789"]
# A choice may have a column of its own: B, Option B, sol2, B选项.
_FORMS = ["ending ?", "option ?", "choice ?", "answer ?", "mc answer?", "sol ?", "op ?", "选项 ?", "? 选项"]
_COLUMNS = [  # for each way of naming them, the columns' names by label
    {label: form.replace("?", label) for label in labels}
    for form, labels in [("?", _LETTERS), *product(_FORMS, _LABELLINGS)]
]
_ANY_CHOICES = r"(answers|choices?|options?|distractor|incorrectanswers?|targetscores|mc\dtargets)\d?"
_AN_ID = r"(?a:[-#.\w]*)|\w{,3}"  # one ASCII word, or up to three characters of any script
_INLINE_CHOICES = r"(?s)\bA[.)）．、].+\bB[.)）．、]"
# "B. Paris" or "(2) Paris", but not "1.5".
_LABELLED = r"(?is)[(（]?([a-j]|\d(?![.:：、]\d))\s*[.)）．、:：]\s*(.+)"

# The ways in which an answer can name a choice.
_LABEL = "a label"
_TEXT = "a choice's text"
_FROM_0 = "an index from 0"
_FROM_1 = "an index from 1"
_Readings = dict[str, str]  # the choice that an answer names, by each of those ways that fits


class Question(NamedTuple):
    prompt: str  # a space and a choice's text follow it: small models cannot yet answer with a letter
    choices: list[str]
    answer: str  # the right choice's text


@cache
def _header() -> Header:
    """A table's header is the row that holds one of these combinations of names."""
    combinations = [
        *product([*_QUESTIONS, "ctx"], _CHOICES + _ANSWERS),
        *product(_QUESTIONS + _ANSWERS, ["a"], ["b"]),
        *(tuple(columns.values())[:2] for columns in _COLUMNS[1:]),
    ]
    spellings = set()
    for names, gap in product(combinations, [" ", "_", "-", ""]):
        spellings.add(tuple(name.replace(" ", gap) for name in names))
    return Header([set(names) for names in sorted(spellings)], LAYOUT, _MMLU)


def holds_questions(reader: Reader, path: Path) -> bool:
    """By the first records. Those that only look like questions are refused."""
    records = []
    with suppress(UserError):  # it comes again when the file is read
        for _, fields in islice(reader.records(path, _header()), 50):
            records.append(_named(fields))
    if records and "unnamed" in records[0]:  # a table that was read with _MMLU's columns
        if _key(records[0]["unnamed"]) not in list("abcd"):  # the first row is another kind's header
            return False
        starts_with_ids = all(re.fullmatch(_AN_ID, record["question"]) for record in records)
        asks_in_second = all(record["a"].endswith(("?", "？")) for record in records)
        if starts_with_ids or asks_in_second:
            raise UserError(f"{path}: has no header, and its first column is not the question. {LAYOUT}.")

    with_choices = [record for record in records if _first(record, _CHOICES) or _columns(record)]
    if any(_first(record, [*_QUESTIONS, "ctx", "startphrase", "endings"]) for record in with_choices):
        return True
    has_answers = any(_first(record, _ANSWERS) for record in with_choices)
    asked = [record for record in _objects(records) if _first(record, _QUESTIONS)]
    all_closed = bool(asked) and all(map(_is_closed, asked))
    if has_answers or all_closed:
        raise UserError(f"{path}: has questions in an unknown layout ({records[0].found()}). {LAYOUT}.")
    return False


def _objects(value: Any) -> list[Fields]:
    """A record, and those in its lists."""
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list)]
        return [_named(value), *_objects(lists)]
    if isinstance(value, list):
        return [found for item in value for found in _objects(item)]
    return []


def _is_closed(record: Fields) -> bool:
    """Whether the answer is one of a few, so that its loss as a chat would say nothing."""
    choice_fields = [name for name in record if re.fullmatch(_ANY_CHOICES, name)]
    if _columns(record) or _first(record, choice_fields):
        return True
    question = str(record.get(_first(record, _QUESTIONS), ""))
    answer = str(record.get(_first(record, _ANSWERS), ""))
    has_list = any(isinstance(value, list) and len(value) > 1 for value in record.values())
    if answer.isdigit() and has_list:  # an index into it
        return True
    if answer and re.search(_INLINE_CHOICES, question):
        return True
    return _key(answer) in (*_LETTERS, "true", "false", "yes", "no")


def read_questions(reader: Reader, path: Path) -> list[Question]:
    """All the answers of a file are read in one way, and no other way may give them another meaning."""
    found = []
    ways = [_LABEL, _FROM_0, _FROM_1, _TEXT]  # those that fit so far
    for place, fields in reader.records(path, _header()):
        record = _named(fields)
        try:
            prompt = _prompt(record)
            labels, choices = _choices(record)
            readings = _answer(record, labels, choices)
        except BadRecord as error:
            reader.reject(place, BadRecord(error.cause, error.detail, LAYOUT))
            continue
        if not readings.keys() & ways:
            both = f"{min(readings)}, where those before it are {ways[0]}"
            raise UserError(f"{place}: the answer is {both}. {LAYOUT}.")
        ways = [way for way in ways if way in readings]
        found.append((place, prompt, choices, readings))
        if unused := ", ".join(map(repr, sorted(record.unused()))):
            reader.counts[f"fields not used ({unused[:200]})"] += 1

    if _LABEL in ways:  # a choice's own label outranks its position
        ways = [way for way in ways if way in (_LABEL, _TEXT)]
    questions = []
    for place, prompt, choices, readings in found:
        answers = {readings[way] for way in ways}
        if len(answers) > 1:
            meanings = ", or ".join(f"{readings[way][:40]!r} as {way}" for way in ways)
            raise UserError(f"{place}: the answer is ambiguous: it names {meanings}. {LAYOUT}.")
        questions.append(Question(prompt, choices, answers.pop()))
    return questions


def _prompt(record: Fields) -> str:
    # The question may be a whole prompt already, with a passage and the labels that ours adds.
    text = _text(record[_first(record, _QUESTIONS)])
    text = re.sub(r"(?i)\n(answer|答案)[:：]$", "", text)
    pieces = re.split(r"(?im)^(?:question|问题)[:：]", text, maxsplit=1)
    *before, question = [piece.strip() for piece in pieces]
    passages = [_text(record[_key(name)]) for name in _PASSAGES] + before
    passage = joined(*(part for part in dict.fromkeys(passages) if part != question))

    # As in HellaSwag, the choices may continue a text, in place of answering a question.
    has_endings = _first(record, ["endings", "ending 1", "ending a"])
    is_continued = has_endings or ("ctx" in record and not question)
    if is_continued and (passage or question):
        return passage or question
    if not question:
        raise BadRecord("the question is missing", record.found())
    if re.search("[\u4e00-\u9fff]", question):
        return joined(passage, f"问题：{question}", "答案：")
    return joined(passage, f"Question: {question}", "Answer:")


def _choices(record: Fields) -> tuple[list[str], list[str]]:
    """Their own labels, if they have any, and their texts."""
    labels, items = _stored_choices(record)
    choices = [_text(item) for item in items]
    while choices and not choices[-1]:  # a table has columns for its longest question
        choices.pop()
    if len(choices) < 2 or not all(choices):
        raise BadRecord("a choice is missing", record.found())
    count = len(choices)
    labels = [_key(_text(label)) for label in labels[:count]]

    # "B. Paris" has a label only among others, which count from the start: "B. subtilis" has none.
    split = [_split_label(choice) for choice in choices]
    inline_labels = [label for label, _ in split]
    if "".join(sorted(inline_labels)) in [labelling[:count] for labelling in _LABELLINGS]:
        if labels != inline_labels and set(labels) == set(inline_labels):
            raise BadRecord("a choice has two labels", f"found {choices[0][:40]!r} under {labels[0]!r}")
        return inline_labels, [text for _, text in split]
    if labels and len(set(labels)) != count:
        raise BadRecord("the choices do not have one label each")
    if not labels and all(inline_labels) and len(set(inline_labels)) == count:
        return inline_labels, choices
    return labels, choices


def _stored_choices(record: Fields) -> tuple[list[Any], list[Any]]:
    """The labels and the texts, as the file has them."""
    name = _first(record, _CHOICES)
    if not name:  # a column for each
        columns = _columns(record)
        labels = [] if _first(record, _INDICES) else list(columns)
        return labels, [record[key] for key in columns.values()]
    value = unfolded(record[name])
    if isinstance(value, dict) and "text" in value:  # {"text": [...], "label": [...]}
        return as_list(value.get("label")), as_list(value["text"])
    if isinstance(value, dict):  # {"A": ..., "B": ...}
        return list(value), list(value.values())
    items = as_list(value)
    if not all(isinstance(item, dict) for item in items):
        return [], items
    objects = [_named(item) for item in items]  # [{"label": ..., "text": ...}, ...]
    labels = [item[key] for item in objects if (key := item.first("label", "key"))]
    return labels, [item[item.first("text", "value")] for item in objects]


def _answer(record: Fields, labels: list[str], choices: list[str]) -> _Readings:
    keys = [_first(record, [name]) for name in _ANSWERS]
    answers = [_text(record[key]) for key in keys if key]
    if not answers:
        raise BadRecord("no answer, as in many test splits", record.found())
    readings = _readings(answers[0], labels, choices)
    for answer in answers[1:]:  # a record may give both a letter and a text, and they must agree
        if named := _readings(answer, labels, choices).values():
            readings = {way: choice for way, choice in readings.items() if choice in named}
    if not readings:
        raise BadRecord("the answer names no choice, or two", f"found {' and '.join(answers)[:80]!r}")
    return readings


def _readings(answer: str, labels: list[str], choices: list[str]) -> _Readings:
    label, text = _split_label(answer)
    key = label or _folded(answer).removesuffix(".0").strip("().")  # a spreadsheet writes 2 as 2.0
    readings = {}
    for way, index in _indices(key, labels).items():
        if not 0 <= index < len(choices):
            continue
        if not label or _folded(choices[index]) == _folded(text):  # "B. Paris" must be both B and Paris
            readings[way] = choices[index]
    alike = {choice for choice in choices if _folded(choice) == _folded(answer)}
    if answer in choices:
        readings[_TEXT] = answer
    elif len(alike) == 1:
        readings[_TEXT] = alike.pop()
    return readings


def _indices(key: str, labels: list[str]) -> dict[str, int]:
    """The place among the choices that a number or a letter means, by each way of reading."""
    if re.fullmatch(r"\d{1,4}", key):
        indices = {_FROM_0: int(key), _FROM_1: int(key) - 1}
        if key in labels:
            indices[_LABEL] = labels.index(key)
        return indices
    has_letters = labels and not labels[0].isdigit()
    letters = labels if has_letters else list(_LETTERS)
    if key in letters:  # a letter means the same among indices, so it fits those ways too
        return dict.fromkeys([_LABEL, _FROM_0, _FROM_1], letters.index(key))
    return {}


def _split_label(text: str) -> tuple[str, str]:
    found = re.fullmatch(_LABELLED, text)
    return (_key(found[1]), found[2]) if found else ("", text)


def _named(fields: dict[Any, Any]) -> Fields:
    """Some files nest the question's text and its choices under "question"."""
    if isinstance(inner := fields.get("question"), dict):
        fields = fields | {"question": None} | inner
    return Fields({_key(str(name)): value for name, value in fields.items()})


def _columns(record: Fields) -> dict[str, str]:
    """The choices' own fields, by label."""
    for columns in _COLUMNS:
        keys = {label: _key(name) for label, name in columns.items()}
        first, second, *_ = keys.values()
        if first in record and second in record:
            return keys
    return {}


def _first(record: Fields, names: list[str]) -> str:
    """The first of these fields that holds anything. 0 and false count."""
    for key in map(_key, names):
        if filled(record.get(key)) or record.get(key) == 0:
            return key
    return ""


def _text(value: Any) -> str:
    return joined(*value) if isinstance(value, list) else as_text(value).strip()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


@lru_cache(1024)
def _key(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", _folded(name))
