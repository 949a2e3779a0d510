"""Whole conversations packed into full sequences."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from corpus.mixing import shuffled
from corpus.records import Location
from corpus.rows import IGNORE, Row
from corpus.shards import read_array

# A cache's tokens.bin holds the conversations end to end: id * 2, plus 1 where the token is trained on.
TOKEN = np.dtype("<u4")
# Of a conversation: its tokens in that file, its place in the user's files, and two hashes of its example.
# `key` is that of the tokens. `group` decides what is held out, and for a pair is that of the prompt.
_FIELDS = ("start", "size", "targets", "file", "line", "record")
ENTRY = np.dtype([*((name, "<i8") for name in _FIELDS), ("key", "<u8"), ("group", "<u8")])


def read_tokens(path: Path, entries: np.ndarray) -> list[np.ndarray]:
    return [read_array(path, TOKEN, start, start + size) for start, size, *_ in entries.tolist()]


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
    tokens: Path
    files: Sequence[Path]
    length: int
    entries: np.ndarray  # (examples, conversations in each), in packed order
    offsets: np.ndarray  # the first example of each sequence, and the end of the last
    shuffle_key: str

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Row:
        return self.join(self.entries[self.span(index), 0])

    def span(self, index: int) -> np.ndarray:
        """The numbers of the examples at a sample index."""
        row = shuffled(index, len(self), self.shuffle_key)
        return np.arange(self.offsets[row], self.offsets[row + 1])

    def join(self, entries: np.ndarray) -> Row:
        """Those conversations as one sequence."""
        inputs, positions = np.zeros((2, self.length), np.int64)
        targets = np.full(self.length, IGNORE, np.int64)
        used = 0
        for tokens in read_tokens(self.tokens, entries):
            ids, trained = np.divmod(tokens.astype(np.int64), 2)
            part = slice(used, used + len(ids) - 1)
            inputs[part] = ids[:-1]
            targets[part] = np.where(trained, ids, IGNORE)[1:]
            positions[part] = np.arange(len(ids) - 1)
            used = part.stop
        positions[used:] = np.arange(self.length - used)  # the unused tail is a conversation of its own
        return Row(inputs, targets, positions)

    def locate(self, index: int) -> str:
        entries = self.entries[self.span(index), 0][["file", "line", "record"]].tolist()
        return "; ".join(dict.fromkeys(str(Location(self.files[file], *where)) for file, *where in entries))
