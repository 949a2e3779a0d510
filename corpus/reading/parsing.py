"""One file to its raw records, by the parser that its name calls for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

from cli import UserError, shell_line
from corpus.reading.arrow_files import parse_arrow
from corpus.reading.containers import RENAME_JSON, SNIFFED, TEXT_CONTAINERS, container, looks_like_json
from corpus.reading.json_files import parse_json
from corpus.reading.records import WRONG_ENCODING, Parsed
from corpus.reading.tables import Header, parse_table, parse_workbook
from corpus.reading.text_files import open_text, parse_text


class MisnamedJson(UserError):
    pass


def parse_file(
    path: Path,
    file: IO[bytes],
    header: Header,
    encoding: str,
    by_lines: bool,
    pass_over_sheet: Callable[[str], None],
) -> Parsed:
    kind = container(path)
    text = partial(open_text, path, file, encoding)
    try:
        if kind in ("parquet", "arrow"):
            yield from parse_arrow(path, file)
        elif kind == "xlsx":
            yield from parse_workbook(path, file, header, pass_over_sheet)
        else:
            _refuse_other_content(path, text().read(SNIFFED))
            if kind == "table":
                yield from parse_table(path, text, header)
            elif kind == "json":
                yield from parse_json(path, text)
            else:
                yield from parse_text(path, text(), by_lines)
    except UserError:
        raise
    except Exception as error:  # the errors of gzip, zip, XML, openpyxl and pyarrow have no common base
        raise _damaged(path, error) from None


def _refuse_other_content(path: Path, start: str) -> None:
    if "\0" in start[:100]:  # UTF-16 can pass for UTF-8, and would be misread
        raise UserError(f"{path}: has NUL characters. Remove them, or try --encoding utf-16 or utf-16-le.")
    if container(path) != "json" and looks_like_json(start):
        raise MisnamedJson(f"{path}: {RENAME_JSON}.")


def _damaged(path: Path, error: Exception) -> UserError:
    if isinstance(error, UnicodeError) and container(path) in TEXT_CONTAINERS:
        return UserError(f"{path}: {WRONG_ENCODING}.")
    if "requires too much memory" in str(error):  # pyarrow passes on zstd's words, but not its code
        unpack = shell_line("zstd", "-d", "--long=31", path)
        return UserError(f"{path}: has too long a zstd window. Unpack it first: {unpack}")
    packed = {".gz": "whole gzip", ".zst": "whole zstd"}.get(path.suffix.lower())
    kind = packed or f"readable {container(path)}"
    cause = str(error) or type(error).__name__
    return UserError(f"{path}: not a {kind} file ({cause}). It is damaged: download or save it again.")
