"""Parquet, and the Arrow files of Hugging Face's `datasets`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from corpus.reading.containers import container
from corpus.reading.records import MAX_RECORD, TOO_LARGE, Location, Parsed

_ROWS = 64  # turned into Python's objects at once


def parse_arrow(path: Path, file: IO[bytes]) -> Parsed:
    """`file` is only moved along, to tell how far the reading is."""
    import pyarrow  # slow to import, so only where it is needed

    # pyarrow opens the file itself. Given Python's, its threads call into the interpreter,
    # and one that does so while Python exits aborts the process.
    with pyarrow.OSFile(os.fsencode(path)) as native:
        batches = _parquet_batches(native) if container(path) == "parquet" else _arrow_batches(native)
        number = 0
        for batch in batches:
            batch.validate(full=True)  # pyarrow trusts a file's offsets, and a wrong one crashes the process
            file.seek(native.tell())
            for start in range(0, len(batch), _ROWS):
                for value in _values(batch.slice(start, _ROWS)):
                    number += 1
                    yield Location(path, record=number), value


def _values(rows: Any) -> Iterator[Any]:
    if rows.nbytes <= MAX_RECORD:
        yield from rows.to_pylist()
    elif len(rows) == 1:
        yield TOO_LARGE
    else:
        for number in range(len(rows)):
            yield from _values(rows.slice(number, 1))


def _parquet_batches(file: Any) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, page_checksum_verification=True, pre_buffer=False
    )
    rows = 0
    for batch in table.iter_batches(batch_size=_ROWS, use_threads=False):
        rows += len(batch)
        yield batch
    if rows != table.metadata.num_rows:
        raise ValueError(f"it gives {rows:,} rows, and its footer says {table.metadata.num_rows:,}")


def _arrow_batches(file: Any) -> Iterator[Any]:
    """Arrow has two layouts: a file with an index at its end, and a stream."""
    import pyarrow

    if file.read(6) == b"ARROW1":
        table = pyarrow.ipc.open_file(file)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        file.seek(0)
        yield from pyarrow.ipc.open_stream(file)
        if file.read(1):
            raise ValueError("data after the end of the stream")
