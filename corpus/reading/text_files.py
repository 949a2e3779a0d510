"""Unpacking and decoding a file, and reading running text in pieces of bounded size."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from cli import UserError
from corpus.reading.records import Location, Parsed, undecodable

_PIECE = 4000  # characters in a piece of a long text
_END_OF_TEXT = "<|endoftext|>"
_BLANK_LINES = re.compile(r"\s*\n")


def open_text(path: Path, file: IO[bytes], encoding: str) -> IO[str]:
    """The text from its start. `file` is unbuffered, tells how far the reading is, and stays open."""
    file.seek(0)
    stream: Any = open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    if path.suffix.lower() == ".gz":
        stream = gzip.GzipFile(fileobj=stream)
    elif path.suffix.lower() == ".zst":
        import pyarrow  # slow to import, so only where it is needed

        stream = pyarrow.CompressedInputStream(stream, "zstd")
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"  # which passes over a byte order mark
        # A bad byte becomes a lone surrogate, so that the error can name its line.
        return io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try utf-8, gb18030 or utf-16.") from None


class Continuation(str):
    """A piece of a long text that goes on from the piece before it."""


def _cut_point(text: str, start: int) -> int:
    """Where the piece from `start` ends: after its last line, else its last word, else at its limit."""
    limit = start + _PIECE
    after_line = text.rfind("\n", start + _PIECE // 2, limit) + 1
    after_word = text.rfind(" ", limit - 100, limit) + 1
    return after_line or after_word or limit


def pieces(text: str) -> Iterator[str]:
    """`text` cut at line ends into parts of bounded size."""
    start = 0
    while start < len(text):
        is_last = len(text) - start <= _PIECE
        end = len(text) if is_last else _cut_point(text, start)
        yield Continuation(text[start:end]) if start else text[:end]
        start = end


def parse_text(path: Path, file: IO[str]) -> Parsed:
    """Running text in pieces, each with whether it is the first and the last of its document."""
    line = 1
    text = ""  # read, and not yet yielded. Two pieces' worth, so that the end of a document is seen in time
    first = True
    while text := text + file.read(2 * _PIECE - len(text)):
        if first and (blank := _BLANK_LINES.match(text)):
            end = blank.end()
        else:
            document, marker, _ = text.partition(_END_OF_TEXT)
            last = len(document.rstrip()) <= _PIECE
            if last:
                end = len(document + marker)
                piece = document.rstrip()
            else:
                end = _cut_point(text, 0)
                piece = text[:end]
            if fault := undecodable(piece):
                yield Location(path, line + _lines_before_fault(piece)), fault
            elif piece.strip():
                yield Location(path, line), {"text": piece, "first": first, "last": last}
            first = last
        line += text.count("\n", 0, end)
        text = text[end:]


def _lines_before_fault(piece: str) -> int:
    return next(number for number, line in enumerate(piece.split("\n")) if undecodable(line))
