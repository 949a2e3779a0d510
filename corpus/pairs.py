"""Preference pairs, packed two sequences at a time. Each pair has one of its sides in either sequence."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from corpus.examples import Examples
from corpus.finetuning import load_packed
from corpus.mixing import Mix
from corpus.packing import PackedRows
from corpus.reader import Reader
from corpus.rows import DATA_VERSION, Data
from tokenizer.codec import Tokenizer


class PairRow(NamedTuple):
    inputs: np.ndarray  # (2, T), like the next three
    targets: np.ndarray
    positions: np.ndarray
    answers: np.ndarray  # 2p in the chosen side of this row's pair p, and 2p + 1 in its rejected side
    numbers: np.ndarray  # (P,) each pair's number in its split
    reference: np.ndarray  # (P, 2) the reference model's log-probabilities of those answers


@dataclass
class Pairs(PackedRows):
    first: int = 0  # the number in its split of the first pair here
    reference: Any = None  # (pairs in the split, 2), which a run fills in

    def __post_init__(self) -> None:
        if self.reference is None:
            self.reference = np.zeros(self.entries.shape)

    def __getitem__(self, index: int) -> Any:
        entries = self.entries[self.span(index)].ravel()  # each chosen side, and then its rejected one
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
        numbers = self.first + self.span(index)
        return PairRow(inputs, targets, positions, answers, numbers, self.reference[numbers])


class PairMix(Mix):
    """`reference` is filled from `unmixed`, which has every training pair once, whatever the weights."""

    def __init__(
        self, sources: dict[str, Pairs], weights: Sequence[float], fingerprints: Sequence[str]
    ) -> None:
        parts = list(sources.values())
        entries = np.concatenate([part.entries for part in parts])
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
        self.unmixed = replace(parts[0], entries=entries, offsets=offsets, reference=None)
        self.reference = self.unmixed.reference
        first = 0
        for part in parts:
            part.first, part.reference = first, self.reference
            first += len(part.entries)
        super().__init__(sources, weights, fingerprints)


def pack_pairs(sizes: np.ndarray, length: int) -> list[list[int]]:
    """Groups of indices into `sizes`, (n, 2). Each takes the largest pair that fits, until none does."""
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the longer side, ordered by the other
    least = np.full(length + 1, length + 1)  # the shortest other side in each of those lists
    for short, long, item in sorted((*sorted(pair), item) for item, pair in enumerate(sizes.tolist())):
        waiting[long].append((short, item))
        least[long] = waiting[long][0][0]
    rows = []
    while least.min() <= length:
        row = []
        less_room = more_room = length  # in the two sequences
        while len(fitting := np.flatnonzero(least[: more_room + 1] <= less_room)):
            long = int(fitting[-1])
            others = waiting[long]
            short, item = others.pop(bisect_right(others, less_room, key=lambda other: other[0]) - 1)
            least[long] = others[0][0] if others else length + 1
            row.append(item)
            less_room, more_room = sorted((less_room - short, more_room - long))
        rows.append(row)
    return rows


def load_pairs(
    files: Sequence[str],
    val_files: Sequence[str],
    tokenizer: Tokenizer,
    length: int,
    seed: int,
    reader: Reader,
    *,
    weights: Sequence[float] | None = None,
    lengthen: bool = False,
    version: int = DATA_VERSION,
) -> tuple[Data, float]:
    """The pairs, and the mean number of tokens in an answer. The arguments are as in `load_finetuning`."""
    examples = Examples(replace(reader, version=version), tokenizer, length, lengthen, pairs=True)
    return load_packed(files, val_files, weights, examples, seed, pack_pairs, Pairs, PairMix)


def show_pairs(
    files: Sequence[str],
    tokenizer: Tokenizer,
    length: int,
    count: int,
    reader: Reader,
    *,
    lengthen: bool = False,
) -> str:
    """The first pairs as the model sees them, with each stretch marked as masked or trained."""
    return Examples(reader, tokenizer, length, lengthen, pairs=True).show(files, count)
