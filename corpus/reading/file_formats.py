"""Parsers for text, JSON, parquet and Arrow, and the unpacking and decoding of a text file."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import ijson

from cli import UserError
from corpus.reading.files import container
from corpus.reading.record_shapes import is_turn
from corpus.reading.records import MAX_RECORD, TOO_LARGE, BadRecord, Location, Parsed, undecodable

_PIECE = 4000  # characters in a piece of a long text
_END_OF_TEXT = "<|endoftext|>"
_CHUNK = 1 << 20
_MAX_NESTING = 100
_TOO_DEEP = BadRecord(f"a record is nested deeper than the limit of {_MAX_NESTING} levels")
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}  # by ijson's event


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
        with_mark = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        return io.TextIOWrapper(stream, with_mark, errors="surrogateescape")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try utf-8, gb18030 or utf-16.") from None


class Continuation(str):
    """A piece of a long text that goes on from the piece before it."""


def _cut_point(text: str, start: int) -> int:
    """Where the piece from `start` ends: after its last line, else its last word, else at its limit."""
    limit = start + _PIECE
    after_line = text.rfind("\n", start + _PIECE // 2, limit) + 1
    return after_line or text.rfind(" ", limit - 100, limit) + 1 or limit


def pieces(text: str) -> Iterator[str]:
    """`text` cut at line ends into parts of bounded size."""
    start = 0
    while start < len(text):
        end = _cut_point(text, start) if len(text) - start > _PIECE else len(text)
        yield Continuation(text[start:end]) if start else text[:end]
        start = end


def parse_text(path: Path, file: IO[str]) -> Parsed:
    """Running text in pieces, each with whether it is the first and the last of its document."""
    line = 1
    text = ""  # read, and not yet yielded
    first = True
    while text := text + file.read(2 * _PIECE - len(text)):
        if first and (blank := re.match(r"\s*\n", text)):
            end = blank.end()
        else:
            piece, marker, _ = text.partition(_END_OF_TEXT)
            last = len(piece.rstrip()) <= _PIECE
            end = len(piece + marker) if last else _cut_point(text, 0)
            piece = piece.rstrip() if last else text[:end]
            if fault := undecodable(piece):
                bad = next(at for at, part in enumerate(piece.split("\n"), line) if undecodable(part))
                yield Location(path, bad), fault
            elif piece.strip():
                yield Location(path, line), {"text": piece, "first": first, "last": last}
            first = last
        line += text.count("\n", 0, end)
        text = text[end:]


def parse_json(path: Path, open_text: Callable[[], IO[str]]) -> Parsed:
    """The content decides between JSON Lines and an array, as the file's name tells little."""
    start = open_text().read(_CHUNK).lstrip()
    file = open_text()
    if start.startswith("["):
        with suppress(ValueError, RecursionError, IndexError):
            first, end = json.JSONDecoder(strict=False).raw_decode(start)
            # An array of turns is one record, and so is each of several arrays of strings.
            if is_turn(first[0]) or (isinstance(first[0], str) and start[end:].strip()):
                indented = "\n" in start[:end]
                return _parse_json_stream(path, file, level=0) if indented else _parse_json_lines(path, file)
        return _parse_json_stream(path, file, level=1)
    if start.partition("\n")[0].strip() == "{":  # indented objects, one after another
        return _parse_json_stream(path, file, level=0)
    return _parse_json_lines(path, file)


def _parse_json_lines(path: Path, file: IO[str]) -> Parsed:
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False)  # 1.50 keeps its zero
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        place = Location(path, number)
        if len(line) > MAX_RECORD and line[-1] != "\n":
            yield place, TOO_LARGE
            while line and line[-1] != "\n":
                line = file.readline(_CHUNK)
        elif not line.isspace():
            # Files joined with `cat` bring their byte order marks along.
            yield place, undecodable(line) or _decode(decoder, line.lstrip("\ufeff"))


def _decode(decoder: json.JSONDecoder, line: str) -> Any:
    try:
        value = decoder.decode(line)
    except RecursionError:
        return _TOO_DEEP
    except (ValueError, ArithmeticError) as error:
        why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "a number"
        return BadRecord("not valid JSON", why, "Fix the line")
    if line.count("[") + line.count("{") <= _MAX_NESTING:
        return value
    level = [value]
    for _ in range(_MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    return _TOO_DEEP if level else value


def _parse_json_stream(path: Path, file: IO[str], level: int) -> Parsed:
    """Yield the values at nesting `level`. Nothing tells where the next one starts after a fault."""
    events = ijson.sendable_list()
    # The basic events, since ijson's item paths take memory quadratic in the nesting.
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    builder = ijson.ObjectBuilder()
    line = first_line = record = 1
    depth = size = 0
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


def parse_arrow(path: Path, file: IO[bytes]) -> Parsed:
    """Parquet, or the Arrow files of Hugging Face's `datasets`."""
    number = 0
    for batch in _arrow_batches(path, file):
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and a wrong one crashes the process
        for start in range(0, len(batch), 64):
            some = batch.slice(start, 64)
            for part in [some] if some.nbytes <= MAX_RECORD else [some.slice(i, 1) for i in range(len(some))]:
                for value in part.to_pylist() if part.nbytes <= MAX_RECORD else [TOO_LARGE]:
                    number += 1
                    yield Location(path, record=number), value


def _arrow_batches(path: Path, file: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    if container(path) == "parquet":
        options = {"buffer_size": _CHUNK, "page_checksum_verification": True, "pre_buffer": False}
        table, rows = pyarrow.parquet.ParquetFile(file, **options), 0
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            rows += len(batch)
            yield batch
        if rows != table.metadata.num_rows:
            raise ValueError(f"it gives {rows:,} rows, and its footer says {table.metadata.num_rows:,}")
    elif file.read(6) == b"ARROW1":
        table = pyarrow.ipc.open_file(file)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        file.seek(0)
        yield from pyarrow.ipc.open_stream(file)
        if file.read(1):
            raise ValueError("data after the end of the stream")
