"""A record: its place in a file, its fields as text, lists and marks, and the limits on it."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

MAX_RECORD = 16_000_000  # characters


class Location(NamedTuple):
    path: Path
    line: int = 0  # 0 where the container has no lines
    record: int = 0  # 0 where the line says enough

    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        record = f", record {self.record}" if self.record else ""
        return f"{self.path}{line}{record}"


Parsed = Iterator[tuple[Location, Any]]  # what a parser yields. A value may be a BadRecord


class BadRecord(Exception):
    """One record is unusable, and the next may be fine. Records are counted by `cause`."""

    def __init__(self, cause: str, detail: str = "", remedy: str = "Fix the record") -> None:
        super().__init__(f"{cause} ({detail}). {remedy}" if detail else f"{cause}. {remedy}")
        self.cause = cause
        self.detail = detail


class UnknownShape(BadRecord):
    """The fields to read were not found. Each script has other flags to name them, so `Reader` says how."""


TOO_LARGE = BadRecord(f"a record is over the limit of {MAX_RECORD:,} characters", remedy="Split it")
WRONG_ENCODING = BadRecord(
    "cannot be decoded as text",
    remedy="Save the file as UTF-8, or name its encoding with --encoding: gb18030 (mainland China), big5 "
    "(Taiwan, Hong Kong), cp1252 (Windows in Western Europe and the Americas) or utf-16 (Windows' Unicode). "
    "Where files differ, name each by itself, and give an encoding for each",
)


def undecodable(text: str) -> BadRecord | None:
    """Files are opened so that a byte which is not in their encoding arrives as a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return WRONG_ENCODING
    return None


# A list's item and the gap after it. numpy prints no commas there, and so nor does `datasets` in a CSV.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[}\]])(\s+(?=['"{\[]))?""")


def field_name(name: Any) -> str:
    """Letter case, and the space around a name, do not matter."""
    return str(name).strip().lower()


class Fields(dict[str, Any]):
    """An object's fields under lower-case names.

    `fields[name]` counts as a use, and gives None for an absent field. `get` and `in` only look.
    """

    def __init__(self, value: Any, field: str = "") -> None:
        if not isinstance(value, dict):
            raise BadRecord("not an object with fields", quoted(value, field))
        super().__init__({field_name(name): item for name, item in value.items()})
        if len(self) < len(value):  # of "Text" and "text", the second is the one we know
            self.update({name: value[name] for name in self if name in value})
        if "" in self:  # a column with no name. `first` returns "" to mean that no field was found
            self["(no name)"] = self.pop("")
        self._used: set[str] = set()
        self._marks: set[str] = set()
        self.inner: list[Fields] = []

    def __getitem__(self, name: str) -> Any:
        self._used.add(name)
        return self.get(name)

    def text(self, name: str) -> str:
        return as_text(self[name], name)

    def open(self, value: Any, field: str = "") -> "Fields":
        """An object within this record, such as a turn."""
        self.inner.append(Fields(value, field))
        return self.inner[-1]

    def first(self, *names: str) -> str:
        """Which of `names` is here, if any. Parquet gives every record every column, so a null gives way."""
        here = [name for name in names if name in self]
        for name in here:
            if self.get(name) is not None:
                return name
        return here[0] if here else ""

    def mark(self, name: str) -> bool | None:
        """True or false, however it is spelled. None for other text, and for a field already read as text."""
        if name in self._used:
            return None
        value = _truth(self.get(name))
        if value is not None:
            self._marks.add(name)
        return value

    def unused(self) -> set[str]:
        unread = self.keys() - self._used - self._marks
        names = {name for name in unread if _holds_text(self.get(name))}
        return names.union(*(inner.unused() for inner in self.inner))

    def found(self) -> str:
        return f"fields found: {', '.join(self)[:200] or 'none'}"


def _truth(value: Any) -> bool | None:
    word = str(value).strip().lower()
    if word in ("true", "yes", "false", "no"):
        return word in ("true", "yes")
    try:
        return None if word == "nan" else float(word) > 0
    except ValueError:
        return None


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and filled(value)


def filled(value: Any) -> bool:
    """False for each spelling of nothing, in JSON or in a table's cell."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return bool(value) and value == value  # pandas writes a missing value as NaN


def quoted(value: Any, field: str = "") -> str:
    """For a refusal: the start of a value, and the field that it came from."""
    found = f"found {str(value)[:40]!r}"
    return f"{found} in {field!r}" if field else found


def as_text(value: Any, field: str = "") -> str:
    if isinstance(value, str):
        if undecodable(value):
            raise BadRecord("half of a Unicode character", r"a lone escape from \ud800 to \udfff")
        return value
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, int | float | Decimal):
        return str(value).lower()  # true and false as JSON spells them
    raise BadRecord("a field is not text", quoted(value, field))


def joined(*values: Any, field: str = "") -> str:
    texts = [as_text(value, field) for value in values]
    return "\n".join(filter(None, texts))


def unfolded(value: Any) -> Any:
    """The list or object that a cell spells, in JSON or in Python. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, ArithmeticError, RecursionError):
            return json.loads(value, parse_float=Decimal, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_ITEM.sub(_with_comma, value.strip()))
    return value


def _with_comma(found: re.Match[str]) -> str:
    item, gap = found.groups()
    return f"{item}," if gap else item


def as_list(value: Any, field: str = "") -> list[Any]:
    value = unfolded(value) if filled(value) else []
    if not isinstance(value, list):
        raise BadRecord("a field is not a list", quoted(value, field))
    return value
