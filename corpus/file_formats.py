"""Parsers for text, JSON, parquet and Arrow. Each yields (place, value); the value may be a BadRecord."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import ijson

from cli import UserError, shell_line
from corpus.files import container
from corpus.record_shapes import is_turn
from corpus.records import MAX_NESTING, MAX_RECORD, BadRecord, Place, too_deep, too_large, undecodable

Parsed = Iterator[tuple[Place, Any]]

PIECE = 4000  # characters in a document cut from running text
_END_OF_TEXT = "<|endoftext|>"
_CHUNK = 1 << 20
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}  # by ijson's event


def cut_point(text: str, start: int) -> int:
    """Where the piece from `start` ends: after its last line, else its last word, else at its limit."""
    limit = start + PIECE
    return text.rfind("\n", start + PIECE // 2, limit) + 1 or text.rfind(" ", limit - 100, limit) + 1 or limit


def parse_text(path: Path, file: IO[str]) -> Parsed:
    line = 1
    text = ""  # read, and not yet yielded
    at_document_start = True
    while text := text + file.read(2 * PIECE - len(text)):
        if at_document_start and (blank := re.match(r"\s*\n", text)):
            end = blank.end()
        else:
            piece, marker, _ = text.partition(_END_OF_TEXT)
            at_document_start = len(piece.rstrip()) <= PIECE  # if it fits, what follows is a new document
            end = len(piece + marker) if at_document_start else cut_point(text, 0)
            piece = piece.rstrip() if at_document_start else text[:end]
            if fault := undecodable(piece):
                yield Place(path, line + _first_bad_line(piece)), fault
            elif piece.strip():
                yield Place(path, line), piece
        line += text.count("\n", 0, end)
        text = text[end:]


def _first_bad_line(piece: str) -> int:
    return next(number for number, line in enumerate(piece.split("\n")) if undecodable(line))


def parse_json(path: Path, file: IO[str]) -> Parsed:
    """The content decides between JSON Lines and an array, as the file's name tells little."""
    start = file.read(_CHUNK).lstrip()
    file.seek(0)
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
        place = Place(path, number)
        if len(line) > MAX_RECORD and line[-1] != "\n":
            yield place, too_large()
            while line and line[-1] != "\n":
                line = file.readline(_CHUNK)
        elif not line.isspace():
            # Files joined with `cat` bring their byte order marks along.
            yield place, undecodable(line) or _decode(decoder, line.lstrip("\ufeff"))


def _decode(decoder: json.JSONDecoder, line: str) -> Any:
    try:
        value = decoder.decode(line)
    except RecursionError:
        return too_deep()
    except json.JSONDecodeError as error:
        return BadRecord("not valid JSON", f"{error.msg}: column {error.colno}", "Fix the line")
    except (ValueError, ArithmeticError):
        return BadRecord("not valid JSON", "a number", "Fix the line")
    if line.count("[") + line.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            groups = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if level:
            return too_deep()
    return value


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
                if depth - level > MAX_NESTING:
                    raise too_deep()
                if min(before, depth) < level:  # outside the array, where only its own brackets belong
                    if event not in ("start_array", "end_array"):
                        raise BadRecord("not valid JSON", "text after the end of the array", "Remove it")
                    continue
                if before == level:
                    builder = ijson.ObjectBuilder()
                    first_line = line
                builder.event(event, value)
                if depth == level:
                    yield Place(path, first_line, record), builder.value
                    record += 1
                    size = 0
            if size > MAX_RECORD + _CHUNK:
                raise too_large()
            events.clear()
            line += chunk.count("\n")
        parser.close()
    except BadRecord as error:
        raise UserError(f"{Place(path, line, record)}: {error}.") from None
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        detail = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{Place(path, line)}: not valid JSON ({detail}). Fix the file: only JSON Lines can be read "
            "on past a syntax error."
        ) from None


def parse_parquet(path: Path, file: IO[bytes]) -> Parsed:
    """Parquet, or the Arrow files of Hugging Face's `datasets`."""
    kind = container(path) or "parquet"
    try:
        for number, value in enumerate(_arrow_values(_arrow_batches(file, kind)), 1):
            yield Place(path, record=number), value
    except Exception as error:  # damaged sizes, dates and time zones each raise their own kind
        cause = str(error) or type(error).__name__
        raise UserError(
            f"{path}: not a readable {kind} file ({cause}). Download or write it again."
        ) from None


def _arrow_batches(file: IO[bytes], kind: str) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import, so only for these formats

    if kind != "arrow":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
        yield from table.iter_batches(batch_size=64, use_threads=False)
    elif file.read(6) == b"ARROW1":
        table = pyarrow.ipc.open_file(file)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        file.seek(0)
        yield from pyarrow.ipc.open_stream(file)
        if file.read(1):
            raise ValueError("data after the end of the stream")


def _arrow_values(batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and a wrong one crashes the process
        for start in range(0, len(batch), 64):
            some = batch.slice(start, 64)
            parts = [some] if some.nbytes <= MAX_RECORD else [some.slice(i, 1) for i in range(len(some))]
            for part in parts:
                yield from part.to_pylist() if part.nbytes <= MAX_RECORD else [too_large()]


class ZstdStream(io.RawIOBase):
    """A .zst file's content. Like gzip's, and unlike pyarrow's own stream, it can go back to its start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._streams: list[Any] = []  # all are kept, since dropping one would close the file
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._streams[-1].tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        import pyarrow

        self._streams.append(pyarrow.CompressedInputStream(self._file, "zstd"))
        return self._file.seek(0)

    def readinto(self, buffer: Any) -> int:
        try:
            return self._streams[-1].readinto(buffer)
        except OSError as error:
            name = self._file.name
            if "requires too much memory" in str(error):  # pyarrow passes on zstd's words, but not its code
                unpack = shell_line("zstd", "-d", "--long=31", name)
                raise UserError(f"{name}: has too long a zstd window. Unpack it first: {unpack}") from None
            raise UserError(f"{name}: not a whole zstd file ({error}). Download it again.") from None
