"""CSV, TSV and xlsx as people save them: find the header and its separator, then read cells as text."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from cli import UserError, import_extra
from corpus.file_formats import Parsed
from corpus.record_shapes import LIST_COLUMNS
from corpus.records import MAX_RECORD, BadRecord, Place, too_large, undecodable

_SEPARATORS = ",;\t"
_BLANK = _SEPARATORS + '" \n'
_HEAD = 50  # lines in which the header is looked for


class _NoHeader(UserError):
    pass


def parse_table(
    path: Path, file: IO[str], headers: Sequence[set[str]], columns: Sequence[str], remedy: str
) -> Parsed:
    """The header is the first row that holds one of `headers`. Without one, the cells are `columns`."""

    def lines() -> Iterator[str]:
        file.seek(0)
        return iter(lambda: file.readline(MAX_RECORD + 1), "")

    return _parse_lines(path, lines, headers, columns, remedy)


def parse_workbook(
    path: Path,
    file: IO[bytes],
    headers: Sequence[set[str]],
    columns: Sequence[str],
    remedy: str,
    pass_over: Callable[[str], None],
) -> Parsed:
    """Each visible sheet that has a header, read as the CSV that it would be saved as."""
    openpyxl = import_extra("openpyxl", "xlsx")
    try:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        refusals = []
        found = False
        for sheet in sheets:
            name = path.with_name(f"{path.name}, sheet {sheet.title}") if len(sheets) > 1 else path
            try:
                if sheet.sheet_state != "visible":
                    raise _NoHeader(f"{name}: is hidden. Unhide the sheet that holds the data.")
                lines = partial(_sheet_lines, sheet, *_used_range(sheet))
                for record in _parse_lines(name, lines, headers, columns, remedy):
                    found = True
                    yield record
            except _NoHeader as refusal:
                refusals.append(refusal)
                pass_over(sheet.title)
        if refusals and not found:
            raise refusals[0]
    except UserError:
        raise
    except Exception as error:  # those of zip, XML and openpyxl have no common base
        raise UserError(f"{path}: not a readable xlsx file ({error}). Save it again as .xlsx.") from None


def _used_range(sheet: Any) -> tuple[int, int]:
    """The last row and the last column that hold a value."""
    sheet.reset_dimensions()  # the stated size counts cells that are only formatted, and may be too small
    height = width = 0
    for number, row in enumerate(sheet.values, 1):
        if filled := [column for column, value in enumerate(row, 1) if value not in (None, "")]:
            height = number
            width = max(width, filled[-1])
    return height, width


def _sheet_lines(sheet: Any, height: int, width: int) -> Iterator[str]:
    for row in islice(sheet.values, height):
        cells = [*row, *[None] * width][:width] if row else []
        yield ",".join(map(_quoted_cell, cells)) + "\n"


def _quoted_cell(value: Any) -> str:
    if isinstance(value, datetime):
        value = str(value).removesuffix(" 00:00:00")
    text = "" if value is None else re.sub("(_x000D_|\r)\n?", "\n", str(value))  # as CRLF in a text file
    return '"' + text.replace('"', '""') + '"'


def _parse_lines(
    path: Path,
    lines: Callable[[], Iterator[str]],
    headers: Sequence[set[str]],
    columns: Sequence[str],
    remedy: str,
) -> Parsed:
    csv.field_size_limit(2 * MAX_RECORD)  # so that the limit on the whole record is met first
    head: list[str] = []
    for text in islice(lines(), _HEAD):
        head.append(text)
        if sum(map(len, head)) >= MAX_RECORD // 16:
            break
    if len(head) < _HEAD and not any(text.strip(_BLANK) for text in head):
        return
    skip, separator, names = _find_header(path, head, headers, columns, remedy)
    spaced = skip > 0 and separator + " " in head[skip - 1]  # typed as "prompt, answer"

    def read(quoting: Any) -> Parsed:
        body = islice(lines(), skip, None)
        return _records(path, body, skip, names, separator, skipinitialspace=spaced, quoting=quoting)

    def faults(quoting: Any) -> int:
        with suppress(UserError):
            return len(list(islice((1 for _, row in read(quoting) if isinstance(row, BadRecord)), _HEAD)))
        return _HEAD

    # Spreadsheets quote a TSV's cells, and most scripts do not: there, a quote is part of the text.
    quoted_faults = faults(csv.QUOTE_MINIMAL) if separator == "\t" else 0
    unquoted = quoted_faults > 0 and faults(csv.QUOTE_NONE) < quoted_faults
    yield from read(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL)


def _records(
    path: Path, body: Iterator[str], skip: int, names: list[str], separator: str, **dialect: Any
) -> Parsed:
    line = size = 0
    last = {name: at for at, name in enumerate(names)}  # columns that share a name, or have none, all count
    keys = [name if last[name] == at else f"column {at + 1}" for at, name in enumerate(names)]

    def limited() -> Iterator[str]:
        nonlocal size
        for text in body:
            size += len(text)
            if size > MAX_RECORD:
                raise UserError(f"{Place(path, line + 1)}: {too_large()}, or close its quote.")
            yield text

    rows = csv.reader(limited(), delimiter=separator, strict=True, **dialect)
    while True:
        line = skip + rows.line_num
        size = 0
        place = Place(path, line + 1)
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            remedy = 'Quote the cell and double each " in it'
            for lost in range(line, skip + rows.line_num):  # an open quote swallows the lines after it
                yield Place(path, lost + 1), BadRecord("a quote is misplaced", remedy=remedy)
            continue
        if fault := undecodable("".join(cells)):
            yield place, fault
        elif any(cell.strip() for cell in cells[len(names) :]):
            detail = f"{len(cells)} for {len(names)}"
            yield place, BadRecord("more cells than columns", detail, f"Quote cells that hold {separator!r}")
        elif not any(cell.strip() for cell in cells) or _names(cells) == names:
            continue  # joined files repeat the header
        elif any(names[len(cells) :]):  # nothing says which cell is the missing one
            yield place, BadRecord("fewer cells than columns", f"{len(cells)} for {len(names)}", "Add them")
        else:
            yield place, dict(zip(keys, cells, strict=False))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _first_row(lines: Sequence[str], separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(filter(any, csv.reader(lines, delimiter=separator, skipinitialspace=True)), [])
    return []


def _is_title(names: list[str], rest: list[str], headers: Sequence[set[str]]) -> bool:
    """A lone word such as "Content" is a title if a wider header follows it."""
    following = (set(_names(_first_row(rest, separator))) - {""} for separator in _SEPARATORS)
    wider = any(len(row) > 1 and header <= row for row in following for header in headers)
    return len(set(names) - {""}) == 1 and wider


def _find_header(
    path: Path, head: list[str], headers: Sequence[set[str]], columns: Sequence[str], remedy: str
) -> tuple[int, str, list[str]]:
    """The number of lines before the first record, the separator, and the columns' names."""
    for number, text in enumerate(head, 1):
        # A title may well say "Data" or "Messages". A column of that name has lists under it.
        lists_follow = "[" in next((line for line in head[number:] if line.strip(_BLANK)), "[")
        possible = [header for header in headers if lists_follow or not header <= LIST_COLUMNS]
        readings = [(_names(_first_row([text], separator)), separator) for separator in _SEPARATORS]
        for names, separator in sorted(readings, key=lambda reading: -len(reading[0])):
            known = [name for header in possible if header <= set(names) for name in header]
            if twice := [name for name in known if names.count(name) > 1]:
                raise UserError(f"{Place(path, number)}: two columns are named {twice[0]!r}. Rename one.")
            if known and not _is_title(names, head[number:], headers):
                # A single column has no separator, so its commas need no quotes.
                return number, separator if len(names) > 1 else "\x1f", names
    for separator in _SEPARATORS:
        if columns and len(_first_row(head, separator)) == len(columns):
            return 0, separator, list(columns)
    if fault := undecodable("".join(head)):
        raise UserError(f"{path}: {fault}.")
    rows = [max((_first_row(head[at:], each) for each in _SEPARATORS), key=len) for at in range(5)]
    found = next((row for row in rows if sum(map(bool, row)) > 1), rows[0])  # past any title
    raise _NoHeader(
        f"{path}: no header with a known field in the first {_HEAD} lines, with a comma, semicolon or tab "
        f"as separator (the first row holds: {', '.join(found)[:200]}). {remedy}."
    )
