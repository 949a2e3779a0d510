"""Multiple-choice files, read by their parts: a passage, the question, the choices and the answer."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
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
# A choice may have a column of its own: B, Option B, sol2, B选项.
_LETTERS = "abcdefghij"
_FORMS = ["ending ?", "option ?", "choice ?", "answer ?", "mc answer?", "sol ?", "op ?", "选项 ?", "? 选项"]
_COLUMNS = [
    {label: form.replace("?", label) for label in labels}
    for form, labels in [("?", _LETTERS), *product(_FORMS, [_LETTERS, "0123456789", "123456789"])]
]
_ANY_CHOICES = r"(answers|choices?|options?|distractor|incorrectanswers?|targetscores|mc\dtargets)\d?"

_HEADERS = [*product([*_QUESTIONS, "ctx"], _CHOICES + _ANSWERS), *product(_QUESTIONS + _ANSWERS, "a", "b")]
_HEADERS += [tuple(columns.values())[:2] for columns in _COLUMNS[1:]]
_GAPS = {tuple(name.replace(" ", gap) for name in names) for names in _HEADERS for gap in (" ", "_", "-", "")}
_HEADER = Header([set(names) for names in sorted(_GAPS)], LAYOUT, _MMLU)

# The ways in which an answer can name a choice.
_LABEL, _TEXT, _FROM_0, _FROM_1 = "a label", "a choice's text", "an index from 0", "an index from 1"


class Question(NamedTuple):
    prompt: str  # a space and a choice's text follow it: small models cannot yet answer with a letter
    choices: list[str]
    answer: str  # the right choice's text


def holds_questions(reader: Reader, path: Path) -> bool:
    """By the first records. Those that only look like questions are refused."""
    records: list[Fields] = []
    with suppress(UserError):  # it comes again when the file is read
        records.extend(_named(fields) for _, fields in islice(reader.records(path, _HEADER), 50))
    if records and "unnamed" in records[0]:
        if _key(records[0]["unnamed"]) not in list("abcd"):  # the first row is another kind's header
            return False
        ids = all(re.fullmatch(r"(?a:[-#.\w]*)|\w{,3}", record["question"]) for record in records)
        if ids or all(record["a"].endswith(("?", "？")) for record in records):
            raise UserError(f"{path}: has no header, and its first column is not the question. {LAYOUT}.")
    asked = [record for outer in records for record in _objects(outer) if _first(record, _QUESTIONS)]
    with_choices = [record for record in records if _first(record, _CHOICES) or _columns(record)]
    if any(_first(record, [*_QUESTIONS, "ctx", "startphrase", "endings"]) for record in with_choices):
        return True
    if any(_first(record, _ANSWERS) for record in with_choices) or (asked and all(map(_is_closed, asked))):
        raise UserError(f"{path}: has questions in an unknown layout ({records[0].found()}). {LAYOUT}.")
    return False


def _objects(value: Any) -> list[Fields]:
    """A record, and those in its lists."""
    if isinstance(value, dict):
        return [_named(value), *_objects([item for item in value.values() if isinstance(item, list)])]
    return [found for item in value for found in _objects(item)] if isinstance(value, list) else []


def _is_closed(record: Fields) -> bool:
    """Whether the answer is one of a few, so that its loss as a chat would say nothing."""
    if _columns(record) or _first(record, [name for name in record if re.fullmatch(_ANY_CHOICES, name)]):
        return True
    question, answer = (str(record.get(_first(record, names), "")) for names in (_QUESTIONS, _ANSWERS))
    if answer.isdigit() and any(isinstance(value, list) and len(value) > 1 for value in record.values()):
        return True
    inline = answer and re.search(r"(?s)\bA[.)）．、].+\bB[.)）．、]", question)
    return bool(inline) or _key(answer) in (*_LETTERS, "true", "false", "yes", "no")


def read_questions(reader: Reader, path: Path) -> list[Question]:
    """All the answers of a file are read in one way, and no other way may give them another meaning."""
    found = []
    ways = [_LABEL, _FROM_0, _FROM_1, _TEXT]  # those that fit so far
    for place, fields in reader.records(path, _HEADER):
        record = _named(fields)
        try:
            prompt, (labels, choices) = _prompt(record), _choices(record)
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
    for place, _, _, readings in found:
        if len({readings[way] for way in ways}) > 1:
            meanings = ", or ".join(f"{readings[way][:40]!r} as {way}" for way in ways)
            raise UserError(f"{place}: the answer is ambiguous: it names {meanings}. {LAYOUT}.")
    return [Question(prompt, choices, readings[ways[0]]) for _, prompt, choices, readings in found]


def _prompt(record: Fields) -> str:
    # The question may be a whole prompt already, with the labels that ours adds.
    text = re.sub(r"(?i)\n(answer|答案)[:：]$", "", _text(record[_first(record, _QUESTIONS)]))
    *before, text = map(str.strip, re.split(r"(?im)^(?:question|问题)[:：]", text, maxsplit=1))
    parts = [_text(record[_key(name)]) for name in _PASSAGES]
    passage = joined(*(part for part in dict.fromkeys(parts + before) if part != text))
    continued = _first(record, ["endings", "ending 1", "ending a"]) or (not text and "ctx" in record)
    if not (text or (continued and passage)):
        raise BadRecord("the question is missing", record.found())
    if continued:
        return passage or text
    if re.search("[\u4e00-\u9fff]", text):
        return joined(passage, f"问题：{text}", "答案：")
    return joined(passage, f"Question: {text}", "Answer:")


def _choices(record: Fields) -> tuple[list[str], list[str]]:
    """Their own labels, if they have any, and their texts."""
    name = _first(record, _CHOICES)
    value = unfolded(record[name]) if name else {at: record[key] for at, key in _columns(record).items()}
    if isinstance(value, dict) and "text" in value:  # {"text": [...], "label": [...]}
        labels, items = as_list(value.get("label")), as_list(value["text"])
    elif isinstance(value, dict):  # {"A": ..., "B": ...}
        labels, items = list(value) if name or not _first(record, _INDICES) else [], list(value.values())
    elif all(isinstance(item, dict) for item in as_list(value)):  # [{"label": ..., "text": ...}, ...]
        inner = list(map(_named, as_list(value)))
        labels = [item[key] for item in inner if (key := item.first("label", "key"))]
        items = [item[item.first("text", "value")] for item in inner]
    else:
        labels, items = [], value
    choices = list(map(_text, items))
    while choices and not choices[-1]:
        choices.pop()
    if len(choices) < 2 or not all(choices):
        raise BadRecord("a choice is missing", record.found())
    labels = [_key(_text(label)) for label in labels[: len(choices)]]
    own, texts = map(list, zip(*map(_split_label, choices), strict=True))
    # "B. Paris" has a label only among others, which count from the start: "B. subtilis" has none.
    if "".join(sorted(own)) in (each[: len(choices)] for each in (_LETTERS, "0123456789", "123456789")):
        if labels != own and set(labels) == set(own):
            raise BadRecord("a choice has two labels", f"found {choices[0][:40]!r} under {labels[0]!r}")
        return own, texts
    if labels and len(set(labels)) != len(choices):
        raise BadRecord("the choices do not have one label each")
    return labels or (own if all(own) and len(set(own)) == len(own) else []), choices


def _answer(record: Fields, labels: list[str], choices: list[str]) -> dict[str, str]:
    """The choice that is named, by each way of reading that fits."""
    answers = [_text(record[key]) for name in _ANSWERS if (key := _first(record, [name]))]
    if not answers:
        raise BadRecord("no answer, as in many test splits", record.found())
    readings, *others = (_readings(answer, labels, choices) for answer in answers)
    for other in filter(None, others):  # a record may give both a letter and a text, and they must agree
        readings = {way: choice for way, choice in readings.items() if choice in other.values()}
    if not readings:
        raise BadRecord("the answer names no choice, or two", f"found {' and '.join(answers)[:80]!r}")
    return readings


def _readings(answer: str, labels: list[str], choices: list[str]) -> dict[str, str]:
    label, text = _split_label(answer)
    key = label or _folded(answer).removesuffix(".0").strip("().")
    indices = {}
    if re.fullmatch(r"\d{1,4}", key):
        indices = {_FROM_0: int(key), _FROM_1: int(key) - 1}
        indices |= {_LABEL: labels.index(key)} if key in labels else {}
    elif key in (letters := labels if labels and not labels[0].isdigit() else list(_LETTERS)):
        indices = dict.fromkeys([_LABEL, _FROM_0, _FROM_1], letters.index(key))  # it may stand among indices
    readings = {way: choices[index] for way, index in indices.items() if 0 <= index < len(choices)}
    if label:  # "B. Paris" must be both B and Paris
        readings = {way: choice for way, choice in readings.items() if _folded(choice) == _folded(text)}
    alike = {answer} & set(choices) or {choice for choice in choices if _folded(choice) == _folded(answer)}
    return readings | ({_TEXT: alike.pop()} if len(alike) == 1 else {})


def _split_label(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"(?is)[(（]?([a-j]|\d(?![.:：、]\d))\s*[.)）．、:：]\s*(.+)", text)
    return (_key(found[1]), found[2]) if found else ("", text)


def _named(fields: dict[Any, Any]) -> Fields:
    """Some files nest the question's text and its choices under "question"."""
    if isinstance(inner := fields.get("question"), dict):
        fields = fields | {"question": None} | inner
    return Fields({_key(str(name)): value for name, value in fields.items()})


def _columns(record: Fields) -> dict[str, str]:
    """The choices' own fields, by label."""
    named = ({label: _key(name) for label, name in columns.items()} for columns in _COLUMNS)
    return next((keys for keys in named if all(key in record for key in [*keys.values()][:2])), {})


def _first(record: Fields, names: list[str]) -> str:
    """The first of these fields that holds anything. 0 and false count."""
    return next((key for key in map(_key, names) if filled(record.get(key)) or record.get(key) == 0), "")


def _text(value: Any) -> str:
    return joined(*value) if isinstance(value, list) else as_text(value).strip()


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


@lru_cache(1024)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _folded(name))
