"""Whole conversations packed into full sequences. A preference pair has one side in each of two."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corpus.mixing import shuffled
from corpus.reading.records import Location
from corpus.rows import IGNORE, Row
from corpus.shards import read_array

# A cache's tokens.bin holds the conversations end to end: id * 2, plus 1 where the token is trained on.
TOKEN = np.dtype("<u4")
ENTRY = np.dtype(  # of one conversation
    [
        ("start", "<i8"),  # in tokens.bin
        ("size", "<i8"),
        ("targets", "<i8"),  # the number of tokens that are trained on
        ("file", "<i8"),  # these three are its place in the user's files
        ("line", "<i8"),
        ("record", "<i8"),
        ("key", "<u8"),  # the hash of its example's tokens
        ("group", "<u8"),  # the hash that decides what is held out: for a pair, that of the prompt
    ]
)
PLACE = ["file", "line", "record"]


def to_tokens(ids: list[int], trained: list[bool]) -> np.ndarray:
    return np.array(ids, TOKEN) << 1 | np.frombuffer(bytes(trained), np.uint8)


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return tokens >> 1


def trained_mask(tokens: np.ndarray) -> np.ndarray:
    return (tokens & 1).astype(bool)


def read_tokens(path: Path, entries: np.ndarray) -> list[np.ndarray]:
    spans = entries[["start", "size"]].tolist()
    return [read_array(path, TOKEN, start, start + size) for start, size in spans]


def pack(sizes: np.ndarray, length: int) -> list[list[int]]:
    """Groups of indices into `sizes`. Each takes the largest item that still fits, until none does."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for item, size in enumerate(sizes.ravel().tolist()):
        waiting[size].append(item)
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


def pack_pairs(sizes: np.ndarray, length: int) -> list[list[int]]:
    """Groups of indices into `sizes`, (n, 2). Each takes the largest pair that fits, until none does."""
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the longer side, ordered by the other
    least = np.full(length + 1, length + 1)  # the shortest other side in each of those lists
    pairs = [(min(pair), max(pair), item) for item, pair in enumerate(sizes.tolist())]
    for short, long, item in sorted(pairs):
        waiting[long].append((short, item))
        least[long] = waiting[long][0][0]
    rows = []
    while least.min() <= length:
        row = []
        less_room = more_room = length  # in the two sequences
        while len(fitting := np.flatnonzero(least[: more_room + 1] <= less_room)):
            long = int(fitting[-1])
            others = waiting[long]
            too_long = bisect_right(others, less_room, key=itemgetter(0))  # the first that does not fit
            short, item = others.pop(too_long - 1)
            least[long] = others[0][0] if others else length + 1
            row.append(item)
            less_room, more_room = sorted((less_room - short, more_room - long))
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
        inputs = np.zeros(self.length, np.int64)
        positions = np.zeros(self.length, np.int64)
        targets = np.full(self.length, IGNORE, np.int64)
        used = 0
        for tokens in read_tokens(self.tokens, entries):
            ids = ids_of(tokens).astype(np.int64)
            part = slice(used, used + len(ids) - 1)
            inputs[part] = ids[:-1]
            targets[part] = np.where(trained_mask(tokens), ids, IGNORE)[1:]
            positions[part] = np.arange(len(ids) - 1)
            used = part.stop
        positions[used:] = np.arange(self.length - used)  # the unused tail is a conversation of its own
        return Row(inputs, targets, positions)

    def locate(self, index: int) -> str:
        entries = self.entries[self.span(index), 0]
        places = [Location(self.files[file], line, record) for file, line, record in entries[PLACE].tolist()]
        return "; ".join(map(str, dict.fromkeys(places)))


class PairRow(NamedTuple):
    inputs: np.ndarray  # (2, T), like the next three
    targets: np.ndarray
    positions: np.ndarray
    answers: np.ndarray  # 2p in the chosen side of this row's pair p, and 2p + 1 in its rejected side
    numbers: np.ndarray  # (P,) each pair's number in its source
    reference: np.ndarray  # (P, 2) the reference model's log-probabilities of those answers


class Pairs(PackedRows):
    @cached_property
    def reference(self) -> np.ndarray:
        """(pairs, 2), which a run fills in."""
        return np.zeros(self.entries.shape)

    def __getitem__(self, index: int) -> Any:
        numbers = self.span(index)
        entries = self.entries[numbers].ravel()  # each chosen side, and then its rejected one
        sizes = entries["size"] - 1
        used = [0, 0]  # in each of the two sequences
        contents: list[list[int]] = [[], []]
        answers = np.zeros((2, self.length), np.int64)
        for chosen in range(0, len(entries), 2):
            # As pack_pairs assumed, the longer side goes where there is more room.
            shorter, longer = sorted((chosen, chosen + 1), key=lambda side: sizes[side])
            fuller, emptier = (0, 1) if used[0] >= used[1] else (1, 0)
            for side, sequence in ((shorter, fuller), (longer, emptier)):
                contents[sequence].append(side)
                answers[sequence, used[sequence] :] = side
                used[sequence] += sizes[side]
        rows: list[Any] = [self.join(entries[sides]) for sides in contents]
        inputs, targets, positions = np.stack(rows, 1)
        return PairRow(inputs, targets, positions, answers, numbers, self.reference[numbers])
