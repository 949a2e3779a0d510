"""Whole conversations packed into full sequences."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from corpus.mixing import shuffled
from corpus.records import Place
from corpus.rows import IGNORE, Row
from corpus.shards import read_array

# tokens.bin holds the conversations end to end: id * 2, plus 1 where the token is trained on.
TOKEN = np.dtype("<u4")
# conversations.bin has an entry for each, in packed order.
ENTRY = np.dtype([(name, "<i8") for name in ("start", "size", "file", "line", "record")])


def pack(sizes: np.ndarray, length: int) -> list[list[int]]:
    """Groups of indices into `sizes`. Each takes the largest item that still fits, until none does."""
    waiting: dict[int, list[int]] = {}
    for item, size in enumerate(sizes.ravel().tolist()):
        waiting.setdefault(size, []).append(item)
    available = sorted(waiting)
    if available and available[-1] > length:
        raise ValueError(f"an item of {available[-1]} cannot go in a sequence of {length}")
    rows = []
    while available:
        row = []
        room = length
        while fitting := bisect_right(available, room):
            size = available[fitting - 1]
            row.append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                del available[fitting - 1]
        rows.append(row)
    return rows


@dataclass
class PackedRows:
    """Some sequences of one split in a cache's folder."""

    folder: Path
    files: Sequence[Path]
    length: int
    offsets: np.ndarray  # the first entry of each sequence in the split, and the end of the last
    rows: range
    shuffle_key: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.join(self.entries(index))

    def span(self, index: int) -> tuple[int, int]:
        """Where the entries of a sample index start and stop."""
        row = self.rows[shuffled(index, len(self), self.shuffle_key)]
        return int(self.offsets[row]), int(self.offsets[row + 1])

    def entries(self, index: int) -> np.ndarray:
        return read_array(self.folder / "conversations.bin", ENTRY, *self.span(index))

    def join(self, entries: np.ndarray) -> Row:
        """Those conversations as one sequence."""
        inputs, positions = np.zeros((2, self.length), np.int64)
        targets = np.full(self.length, IGNORE, np.int64)
        used = 0
        for start, size, *_ in entries.tolist():
            tokens = read_array(self.folder / "tokens.bin", TOKEN, start, start + size).astype(np.int64)
            ids, trained = np.divmod(tokens, 2)
            part = slice(used, used + size - 1)
            inputs[part] = ids[:-1]
            targets[part] = np.where(trained, ids, IGNORE)[1:]
            positions[part] = np.arange(size - 1)
            used = part.stop
        positions[used:] = np.arange(self.length - used)  # the unused tail is a conversation of its own
        return Row(inputs, targets, positions)

    def locate(self, index: int) -> str:
        entries = self.entries(index).tolist()
        places = (Place(self.files[file], line, record) for _, _, file, line, record in entries)
        return "; ".join(map(str, dict.fromkeys(places)))
