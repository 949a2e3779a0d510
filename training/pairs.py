"""Micro-batches of preference pairs, and the log-probabilities of their answers.

Shapes: P pairs, whose answers have N tokens in all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corpus.pairs import PairRow
from training.batches import collate
from training.devices import widest_float
from training.loss import Loss, token_log_probs


class PairBatch(NamedTuple):
    """The first four are MicroBatch's."""

    inputs: Tensor
    positions: Tensor
    where: Tensor
    targets: Tensor
    answers: Tensor  # (N,) whose each target is: 2p for pair p's chosen answer, 2p + 1 for its rejected one
    numbers: Tensor  # (P,) of the pairs, in their split
    reference: Tensor  # (P, 2) the reference model's log-probabilities of the answers

    @property
    def denominator(self) -> int:
        return len(self.numbers)


def collate_pairs(rows: Sequence[Any]) -> PairBatch:
    batch: Any = collate(rows)
    answers, count = [], 0
    for row in rows:
        answers.append(row.answers.ravel() + 2 * count)
        count += len(row.numbers)
    if not len(batch.targets):  # a rank's filler has no targets, and so no pairs
        count = 0
    return PairBatch(  # type: ignore[misc]
        *batch,
        answers=torch.from_numpy(np.concatenate(answers))[batch.where],
        numbers=torch.from_numpy(np.concatenate([row.numbers for row in rows])[:count]),
        reference=torch.from_numpy(np.concatenate([row.reference for row in rows])[:count]),
    )


def made_up_pair(length: int) -> PairRow:
    """For a dry run that has no data."""
    answers, positions = np.indices((2, length))
    ids = np.zeros_like(positions)
    return PairRow(ids, ids, positions, answers, np.arange(1), np.zeros((1, 2)))


def answer_log_probs(batch: PairBatch) -> Loss:
    """Each pair's log-probabilities of its chosen and its rejected answer, (P, 2)."""

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        wide = widest_float(hidden.device)  # for large sums, whose small differences count
        tokens = token_log_probs(batch)(hidden, weight).to(wide)
        return tokens.new_zeros(batch.reference.numel()).index_add(0, batch.answers, tokens).view(-1, 2)

    return loss
