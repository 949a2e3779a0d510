"""CSV, TSV and xlsx as people save them: find the header and its separator, then read cells as text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

from cli import UserError, import_extra
from corpus.reading.record_shapes import LIST_COLUMNS
from corpus.reading.records import MAX_RECORD, TOO_LARGE, BadRecord, Location, Parsed, undecodable

_SEPARATORS = ",;\t"
_BLANK = _SEPARATORS + '" \n'
_HEAD = 50  # lines in which the header is looked for
_Head = dict[int, dict[str, list[str]]]  # by line, blank ones left out: its cells under each separator
_NO_SEPARATOR = "\x1f"  # for a single column, so that its commas need no quotes


class _Layout(NamedTuple):
    skip: int  # the lines before the first record
    separator: str
    names: list[str]  # of the columns


class Header(NamedTuple):
    """What to look for in a table."""

    known: Sequence[set[str]]  # the header is the first row that holds every name of one of these
    remedy: str = ""  # for a table in which none is found
    columns: Sequence[str] = ()  # those of a table that has no header, and this many cells in a row


class NoHeader(UserError):
    """`example` is the table's second row under the names in its first, as if that were the header."""

    def __init__(self, cause: str, remedy: str, example: dict[str, str]) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.example = example


def parse_table(path: Path, open_text: Callable[[], IO[str]], header: Header) -> Parsed:
    csv.field_size_limit(2 * MAX_RECORD)  # so that the limit on the whole record is met first
    start = open_text().read(MAX_RECORD // 16)
    lines = start.split("\n")[:_HEAD]
    head = {
        number: {separator: _first_row([text], separator) for separator in _SEPARATORS}
        for number, text in enumerate(lines, 1)
        if text.strip(_BLANK)
    }
    if not head and len(lines) < _HEAD:
        return
    widths = {separator: len(_first_row(lines, separator)) for separator in _SEPARATORS}
    if not (found := _find_header(path, head, widths, header)):
        raise _no_header(path, head, header)
    skip, separator, names = found
    spaced = skip > 0 and separator + " " in lines[skip - 1]  # typed as "prompt, answer"
    remedy = f"Quote cells that hold {separator!r}"

    def read(quoting: Any) -> Parsed:
        dialect = {"delimiter": separator, "skipinitialspace": spaced, "quoting": quoting}
        return _records(_csv_rows(path, open_text(), skip, dialect), names, remedy)

    def faults(quoting: Any) -> int:
        """Counted up to _HEAD."""
        bad_rows = (row for _, row in read(quoting) if isinstance(row, BadRecord))
        with suppress(UserError):
            return len(list(islice(bad_rows, _HEAD)))
        return _HEAD

    # Spreadsheets quote a TSV's cells, and most scripts do not: there, a quote is part of the text.
    quoted_faults = faults(csv.QUOTE_MINIMAL) if separator == "\t" else 0
    unquoted = quoted_faults > 0 and faults(csv.QUOTE_NONE) < quoted_faults
    yield from read(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL)


def _csv_rows(path: Path, file: IO[str], skip: int, dialect: dict[str, Any]) -> Parsed:
    """The cells of each row after the first `skip` lines."""
    size = 0  # of the row that is being read

    def lines() -> Iterator[str]:
        nonlocal size
        all_lines = iter(lambda: file.readline(MAX_RECORD + 1), "")
        for text in islice(all_lines, skip, None):
            size += len(text)
            if size > MAX_RECORD:
                raise UserError(f"{Location(path, line + 1)}: {TOO_LARGE}, or close its quote.")
            yield text

    rows = csv.reader(lines(), strict=True, **dialect)
    while True:
        line = skip + rows.line_num  # the last one before this row
        size = 0
        try:
            cells = next(rows)
            yield Location(path, line + 1), undecodable("".join(cells)) or cells
        except StopIteration:
            return
        except csv.Error:
            fault = BadRecord("a quote is misplaced", remedy='Quote the cell and double each " in it')
            for lost in range(line, skip + rows.line_num):  # an open quote swallows the lines after it
                yield Location(path, lost + 1), fault


def parse_workbook(path: Path, file: IO[bytes], header: Header, pass_over: Callable[[str], None]) -> Parsed:
    """Each visible sheet that has a header."""
    workbook = import_extra("openpyxl", "xlsx").load_workbook(file, read_only=True, data_only=True)
    sheets = workbook.worksheets
    refusals = []
    has_data = False
    for sheet in sheets:
        name = path.with_name(f"{path.name}, sheet {sheet.title}") if len(sheets) > 1 else path
        sheet.reset_dimensions()  # the stated size counts cells that are only formatted, and may be too small
        width = max((len(cells) for _, cells in _sheet_rows(sheet, 0)), default=0)
        first_rows = islice(_sheet_rows(sheet, width), _HEAD)
        head = {number: {",": cells} for number, cells in first_rows}
        visible = sheet.sheet_state == "visible"
        if visible and (layout := _find_header(name, head, {",": width}, header)):
            has_data = True
            numbered = _sheet_rows(sheet, width)
            rows = ((Location(name, line), cells) for line, cells in numbered if line > layout.skip)
            yield from _records(rows, layout.names, "Remove the others")
        elif head:
            hidden = UserError(f"{name}: is hidden. Unhide the sheet that holds the data.")
            refusals.append(_no_header(name, head, header) if visible else hidden)
            pass_over(sheet.title)
    if refusals and not has_data:
        raise refusals[0]


def _sheet_rows(sheet: Any, width: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold a value, by number, each up to its last value or padded to `width`."""
    for number, row in enumerate(sheet.values, 1):
        filled = [column for column, value in enumerate(row, 1) if value not in (None, "")]
        if filled:
            cells = [_cell_text(value) for value in row[: filled[-1]]]
            yield number, cells + [""] * (width - len(cells))


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else re.sub("(_x000D_|\r)\n?", "\n", str(value))  # as CRLF in a text file


def _records(rows: Parsed, names: list[str], remedy: str) -> Parsed:
    """Each row's cells under the columns' names. `remedy` is for a row that has too many."""
    last = {name: at for at, name in enumerate(names)}  # columns that share a name, or have none, all count
    keys = [name if last[name] == at else f"column {at + 1}" for at, name in enumerate(names)]
    for place, cells in rows:
        if isinstance(cells, BadRecord):
            yield place, cells
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield place, BadRecord("more cells than columns", f"{len(cells)} for {len(names)}", remedy)
        elif not any(cell.strip() for cell in cells) or _names(cells) == names:
            continue  # joined files repeat the header
        elif any(names[len(cells) :]):  # nothing says which cell is the missing one
            yield place, BadRecord("fewer cells than columns", f"{len(cells)} for {len(names)}", "Add them")
        else:
            yield place, dict(zip(keys, cells, strict=False))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _first_row(lines: Iterable[str], separator: str) -> list[str]:
    with suppress(csv.Error):
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return next((row for row in rows if any(row)), [])
    return []


def _find_header(path: Path, head: _Head, widths: dict[str, int], header: Header) -> _Layout | None:
    for number, following in pairwise([*head, 0]):
        # The next line's cells under each separator, which tell a header from a title above it.
        below = [_filled_names(cells) for cells in head.get(following, {}).values()]
        # A title may well say "Data" or "Messages". A column of that name has lists under it.
        lists_follow = not below or "[" in "".join(below[0])
        possible = [known for known in header.known if lists_follow or not known <= LIST_COLUMNS]
        # And a lone word such as "Content" is a title if a wider header follows it.
        wide_rows = [row for row in below if len(row) > 1]
        wider_follows = any(known <= row for row in wide_rows for known in header.known)

        widest_first = sorted(head[number].items(), key=lambda reading: -len(reading[1]))
        for separator, cells in widest_first:
            names = _names(cells)
            filled = _filled_names(cells)
            found = [name for known in possible if known <= filled for name in known]
            if twice := [name for name in found if names.count(name) > 1]:
                raise UserError(f"{Location(path, number)}: two columns are named {twice[0]!r}. Rename one.")
            is_title = wider_follows and len(filled) == 1
            if found and not is_title:
                return _Layout(number, separator if len(names) > 1 else _NO_SEPARATOR, names)
    for separator, width in widths.items():
        if 0 < width == len(header.columns):
            return _Layout(0, separator, list(header.columns))
    return None


def _filled_names(cells: Sequence[str]) -> set[str]:
    return set(_names(cells)) - {""}


def _no_header(path: Path, head: _Head, header: Header) -> UserError:
    rows = [max(readings.values(), key=len) for readings in head.values()] or [[]]
    if fault := undecodable("".join(cell for row in rows for cell in row)):
        return UserError(f"{path}: {fault}.")
    past_any_title = [row for row in rows[:5] if sum(map(bool, row)) > 1]
    first_row = (past_any_title or rows)[0]
    cause = (
        f"{path}: no header with a known field in the first {_HEAD} lines, with a comma, semicolon or tab "
        f"as separator (the first row holds: {', '.join(first_row)[:200]})"
    )
    below = rows[rows.index(first_row) + 1 :]
    cells = chain(below[0] if below else [], repeat("..."))  # a row's first line may not hold all its cells
    return NoHeader(cause, header.remedy, dict(zip(first_row, cells, strict=False)))
