"""For DPO: micro-batches of pairs, and their answers' log-probabilities.

Shapes: P pairs, whose answers have N tokens in all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    numbers: Tensor  # (P,) of the pairs, in their source
    reference: Tensor  # (P, 2) the reference model's log-probabilities of the answers

    @property
    def denominator(self) -> int:
        return len(self.numbers)


def collate_pairs(rows: Sequence[Any]) -> PairBatch:
    batch: Any = collate(rows)
    answers = []
    pairs = 0
    for row in rows:
        answers.append(row.answers.ravel() + 2 * pairs)  # numbered through the batch, not the row
        pairs += len(row.numbers)
    if not len(batch.targets):  # a rank's filler has no targets, and so no pairs
        pairs = 0
    return PairBatch(  # type: ignore[misc]
        *batch,
        answers=torch.from_numpy(np.concatenate(answers))[batch.where],
        numbers=torch.from_numpy(np.concatenate([row.numbers for row in rows])[:pairs]),
        reference=torch.from_numpy(np.concatenate([row.reference for row in rows])[:pairs]),
    )


def answer_log_probs(batch: PairBatch) -> Loss:
    """Of each pair's chosen and rejected answer, (P, 2)."""

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        wide = widest_float(hidden.device)  # for large sums, whose small differences count
        by_token = token_log_probs(batch)(hidden, weight).to(wide)  # (N,)
        by_answer = by_token.new_zeros(batch.reference.numel()).index_add(0, batch.answers, by_token)  # (2P,)
        return by_answer.view(-1, 2)

    return loss
