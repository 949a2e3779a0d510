"""What the trainers see of their data: rows of a batch, each a sequence and a pure function of its index."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

IGNORE = -1  # the target of a position that is not trained on
# Of the rules by which files become rows. A run records it, and passes it to the loaders when it resumes.
# corpus/revisions.py says how they differ.
DATA_VERSION = 3


class Row(NamedTuple):
    inputs: np.ndarray  # (T,) int64
    targets: np.ndarray  # (T,) int64: the token after each input, or IGNORE
    positions: np.ndarray | None  # (T,) int64, back to 0 at each packed conversation; None in pretraining


class Rows(Protocol):
    def __len__(self) -> int:
        """Rows in one epoch."""

    def __getitem__(self, index: int) -> Row:
        """The row at a global sample index. Training rows go on past one epoch, each in a new order."""

    def locate(self, index: int) -> str:
        """Where that row lies in the user's files, for a person to read."""


@dataclass
class Data:
    train: Rows
    validation: dict[str, Rows]  # by source; empty when nothing is held out
    fingerprint: str  # changes when the data does
    summary: list[str]  # lines for the log: sizes, and what was dropped and why
    files_fingerprint: str = ""  # of the raw files' bytes alone, however they are read; "" in pretraining
    is_sample: bool = False  # the shipped sample, which is meant to be learnt by heart
    is_assumed: bool = False  # none was read: a dry run plans for a made-up row, repeated
    length: int = 0  # of the sequences, in fine-tuning, where the loader may choose it
    answer_tokens: float = 1.0  # the mean, in fine-tuning
    system: str | None = None  # the system prompt, if every conversation has the same one


@dataclass(frozen=True)
class _SameRow:
    row: Row
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        return self.row


def made_up_row(length: int, packed: bool) -> Row:
    ids = np.zeros(length, np.int64)
    return Row(ids, ids, np.arange(length) if packed else None)


def assumed_data(row: Row, count: int) -> Data:
    return Data(_SameRow(row, count), {}, "", [], is_assumed=True)  # type: ignore[arg-type]
