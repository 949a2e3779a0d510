"""The order of the data: each source shuffled, and several mixed into one stream at their shares."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from cli import UserError
from corpus.rows import Row, Rows


class Place(NamedTuple):
    """How a run reads one source. Its fields are a format on disk."""

    fingerprint: str
    shuffle_key: str
    start: int  # the index in the source at which the run begins
    weight: float


def _shares(weights: Sequence[float]) -> list[Fraction]:
    """Each source's share of the indices that the sources before it leave over; the last one's is 1."""
    exact = [Fraction(weight) for weight in weights]  # a rounded share would skip or repeat an index
    return [weight / sum(exact[number:]) for number, weight in enumerate(exact)]


def places_after(places: Sequence[Place], rows: int) -> list[Place]:
    """Where each source stands once a run has read `rows` sequences in all."""
    moved = []
    for place, share in zip(places, _shares([place.weight for place in places]), strict=True):
        taken = math.floor(rows * share)
        moved.append(place._replace(start=place.start + taken))
        rows -= taken
    return moved


def check_weights(weights: Sequence[float] | None, count: int, flag: str) -> None:
    if weights and (len(weights) != count or not all(0 < weight < math.inf for weight in weights)):
        raise UserError(f"--data_weights needs {count} numbers above 0, one for each entry of {flag}.")


class Mix:
    """Deals sample indices out to the sources evenly, with no state: any stretch holds each at its share."""

    def __init__(
        self, sources: dict[str, Any], weights: Sequence[float], fingerprints: Sequence[str]
    ) -> None:
        """`fingerprints` are those that the sources would have alone."""
        self.sources = sources
        self._shares = _shares(weights)
        self.places = [
            Place(fingerprint, rows.shuffle_key, start=0, weight=weight)
            for rows, weight, fingerprint in zip(sources.values(), weights, fingerprints, strict=True)
        ]

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def __getitem__(self, index: int) -> Row:
        rows, index = self._find(index)
        return rows[index]

    def locate(self, index: int) -> str:
        rows, index = self._find(index)
        return rows.locate(index)

    def shares(self) -> dict[str, float]:
        """Of all the sequences, by source."""
        weights = [place.weight for place in self.places]
        return {name: weight / sum(weights) for name, weight in zip(self.sources, weights, strict=True)}

    def rows_within(self, passes: float) -> float:
        """How many sequences can be read before one of the sources has had more than so many passes."""
        shares = self.shares()
        rows_left = {name: passes * len(rows) for name, rows in self.sources.items()}
        for name, place in zip(self.sources, self.places, strict=True):
            rows_left[name] -= place.start  # read by the runs that this one continues
        return min(rows_left[name] / shares[name] for name in self.sources)

    def repeats(self, rows: int) -> dict[str, float]:
        """The passes that will have been made over each source after `rows` sequences."""
        ends = places_after(self.places, rows)
        return {
            name: end.start / len(self.sources[name]) for name, end in zip(self.sources, ends, strict=True)
        }

    def go_on_from(self, earlier: Sequence[Place]) -> None:
        """Each source that is among those, wherever it now lies, keeps its order and its place."""
        unmatched = list(earlier)
        for number, rows in enumerate(self.sources.values()):
            place = self.places[number]
            same = [old for old in unmatched if old.fingerprint == place.fingerprint]
            if same:
                unmatched.remove(same[0])  # two folders may hold the same tokens
                self.places[number] = same[0]._replace(weight=place.weight)
                rows.shuffle_key = same[0].shuffle_key

    def _find(self, index: int) -> tuple[Rows, int]:
        """The source that has this index, and its own index for it."""
        for source, share, place in zip(self.sources.values(), self._shares, self.places, strict=True):
            taken = math.floor(index * share)  # by this source, of the indices before this one
            if math.floor((index + 1) * share) > taken:
                return source, place.start + taken
            index -= taken  # now counted among those that are left for the later sources
        raise AssertionError("the last source takes every index that is left")


def shuffled(index: int, size: int, key: str) -> int:
    """The item at place `index` among `size`. Past `size` a new epoch starts, in a new order.

    A Feistel network gives each item by itself, so no table of a billion sequences is kept.
    """
    epoch, item = divmod(index, size)
    half = ((size - 1).bit_length() + 1) // 2  # of the bits of an item
    mask = (1 << half) - 1
    # The network permutes range(4**half). Going on until the result is below `size` permutes that.
    while True:
        left, right = divmod(item, 1 << half)
        for step in range(6):
            digest = hashlib.blake2b(f"{key} {epoch} {step} {right}".encode(), digest_size=8).digest()
            noise = int.from_bytes(digest, "little")
            left, right = right, (left + noise) & mask
        item = left << half | right
        if item < size:
            return item
