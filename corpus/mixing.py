"""Several sources as one sequence of rows, each at its share."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from corpus.rows import Row, Rows


class Mix:
    """Deals sample indices out to the sources evenly, with no state: any stretch holds each at its share."""

    def __init__(self, sources: Mapping[str, Rows], weights: Sequence[float]) -> None:
        self._sources = sources
        exact = [Fraction(weight) for weight in weights]
        # Each source's share of the indices that the sources before it left over; the last one's is 1.
        self._shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]

    def __len__(self) -> int:
        return sum(map(len, self._sources.values()))

    def __getitem__(self, index: int) -> Row:
        rows, index = self._find(index)
        return rows[index]

    def locate(self, index: int) -> str:
        rows, index = self._find(index)
        return rows.locate(index)

    def repeats(self, rows: int) -> dict[str, float]:
        """The passes that a run of `rows` rows makes over each source."""
        passes = {}
        for (name, source), share in zip(self._sources.items(), self._shares, strict=True):
            taken = math.floor(rows * share)
            passes[name], rows = taken / len(source), rows - taken
        return passes

    def _find(self, index: int) -> tuple[Rows, int]:
        for source, share in zip(self._sources.values(), self._shares, strict=True):
            taken = math.floor(index * share)
            if math.floor((index + 1) * share) > taken:
                return source, taken
            index -= taken
        raise AssertionError("the last source takes every index that is left")
