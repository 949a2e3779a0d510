"""Unpacking and decoding a file, and reading running text in pieces of bounded size."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from corpus.reading.markers import after_markers, cuts_a_chat, find_ending, rendered_chat
from corpus.reading.records import Location, Parsed, undecodable

_PIECE = 4000  # characters in a piece of a long text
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
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # which passes over a byte order mark
    # A bad byte becomes a lone surrogate, so that the error can name its line.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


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


class _Cut(NamedTuple):
    piece: str
    end: int  # where the next piece begins
    ends_document: bool
    is_before_answer: bool = False  # of a rendered chat


def parse_text(path: Path, file: IO[str], by_lines: bool) -> Parsed:
    """Running text in pieces, each with whether it is the first and the last of its document."""
    line = 1
    text = ""  # read, and not yet yielded. Two pieces' worth, so that the end of a document is seen in time
    first = True
    is_answer = False  # to a prompt that was refused as part of a rendered chat
    while text := text + file.read(2 * _PIECE - len(text)):
        if first and (blank := _BLANK_LINES.match(text)):
            end = blank.end()
        else:
            piece, end, last, is_before_answer = _first_piece(text, first, by_lines)
            if fault := undecodable(piece):
                yield Location(path, line + _lines_before_fault(piece)), fault
            elif is_before_answer:
                *above, last_line = piece.rstrip().split("\n")  # which ends with the marker
                yield Location(path, line + len(above)), rendered_chat(last_line)
            elif piece.strip() and not is_answer:
                yield Location(path, line), {"text": piece, "first": first, "last": last}
            first = last
            if last:
                is_answer = is_before_answer
        line += text.count("\n", 0, end)
        text = text[end:]


def _first_piece(text: str, opens_document: bool, by_lines: bool) -> _Cut:
    start = after_markers(text, 0) if opens_document else 0
    line_end = text.find("\n", start) if by_lines else -1
    stop = line_end + 1 if line_end >= 0 else len(text)
    ending = find_ending(text, start, stop)
    rest = text[: ending.start() if ending else stop].rstrip()  # of the document
    if len(rest) > _PIECE:
        end = _cut_point(text, 0)
        return _Cut(text[:end], end, ends_document=False)
    if not ending:
        return _Cut(rest, stop, ends_document=True)
    with_marker = rest + ending[0].rstrip() if rest else ""  # the reader removes and counts it
    return _Cut(with_marker, ending.end(), True, cuts_a_chat(text, start, ending))


def _lines_before_fault(piece: str) -> int:
    return next(number for number, line in enumerate(piece.split("\n")) if undecodable(line))
