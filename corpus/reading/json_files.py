"""JSON as people save it: JSON Lines, one array, or indented values one after another."""

import json
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import ijson

from cli import UserError
from corpus.reading.records import MAX_RECORD, TOO_LARGE, BadRecord, Location, Parsed, undecodable
from corpus.reading.turns import is_turn

_CHUNK = 1 << 20
_MAX_NESTING = 100
_TOO_DEEP = BadRecord(f"a record is nested deeper than the limit of {_MAX_NESTING} levels")
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}  # by ijson's event


def parse_json(path: Path, open_text: Callable[[], IO[str]]) -> Parsed:
    """The content decides between JSON Lines and an array, as the file's name tells little."""
    start = open_text().read(_CHUNK).lstrip()
    file = open_text()
    if start.startswith("["):
        first_record = _array_that_is_one_record(start)
        if not first_record:
            return _parse_json_stream(path, file, level=1)
        is_indented = "\n" in first_record
    else:
        first_line = start.partition("\n")[0]
        is_indented = first_line.strip() == "{"
    if is_indented:
        return _parse_json_stream(path, file, level=0)
    return _parse_json_lines(path, file)


def _array_that_is_one_record(start: str) -> str:
    """The text of the file's first array, if that is a conversation and not the list of all records."""
    try:
        array, end = json.JSONDecoder(strict=False).raw_decode(start)
    except (ValueError, RecursionError):  # as when it goes on past `start`
        return ""
    if not array:
        return ""
    more_follow = bool(start[end:].strip())
    is_conversation = is_turn(array[0]) or (isinstance(array[0], str) and more_follow)
    return start[:end] if is_conversation else ""


def _parse_json_lines(path: Path, file: IO[str]) -> Parsed:
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False)  # 1.50 keeps its zero
    number = 0
    while line := file.readline(MAX_RECORD + 1):
        number += 1
        place = Location(path, number)
        if len(line) > MAX_RECORD and line[-1] != "\n":
            yield place, TOO_LARGE
            while line and line[-1] != "\n":  # pass over the rest of it
                line = file.readline(_CHUNK)
        elif not line.isspace():
            # Files joined with `cat` bring their byte order marks along.
            yield place, undecodable(line) or _decode(decoder, line.lstrip("\ufeff"))


def _decode(decoder: json.JSONDecoder, line: str) -> Any:
    try:
        value = decoder.decode(line)
    except RecursionError:
        return _TOO_DEEP
    except json.JSONDecodeError as error:
        return BadRecord("not valid JSON", f"{error.msg}: column {error.colno}", "Fix the line")
    except (ValueError, ArithmeticError):
        return BadRecord("not valid JSON", "a number", "Fix the line")
    brackets = line.count("[") + line.count("{")  # counting them is far quicker than walking the value
    if brackets > _MAX_NESTING and _is_too_deep(value):
        return _TOO_DEEP
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []  # the lists and objects at one depth
    for _ in range(_MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    return bool(level)


def _parse_json_stream(path: Path, file: IO[str], level: int) -> Parsed:
    """Yield the values at nesting `level`. Nothing tells where the next one starts after a fault."""
    events = ijson.sendable_list()
    # The basic events, since ijson's item paths take memory quadratic in the nesting.
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    builder = ijson.ObjectBuilder()
    line = 1
    first_line = 1  # of the record that is being built
    record = 1
    size = 0  # of that record, in characters
    depth = 0
    try:
        while chunk := file.readline(_CHUNK):
            size += len(chunk)
            if fault := undecodable(chunk):
                raise fault
            parser.send(chunk.encode())
            for event, value in events:
                before = depth
                depth += _NESTING.get(event, 0)
                if depth - level > _MAX_NESTING:
                    raise _TOO_DEEP
                if min(before, depth) < level:  # outside the array, where only its own brackets belong
                    if event not in ("start_array", "end_array"):
                        raise BadRecord("not valid JSON", "text after the end of the array", "Remove it")
                    continue
                if before == level:
                    builder = ijson.ObjectBuilder()
                    first_line = line
                builder.event(event, value)
                if depth == level:
                    yield Location(path, first_line, record), builder.value
                    record += 1
                    size = 0
            if size > MAX_RECORD + _CHUNK:
                raise TOO_LARGE
            events.clear()
            line += chunk.count("\n")
        parser.close()
    except BadRecord as error:
        raise UserError(f"{Location(path, line, record)}: {error}.") from None
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        detail = str(error).partition("\n")[0].rstrip(".")
        remedy = "Fix the file: only JSON Lines can be read on past a syntax error"
        raise UserError(f"{Location(path, line)}: not valid JSON ({detail}). {remedy}.") from None
