"""The objective's sums over held-out data."""

from collections import Counter
from functools import partial

import torch

from corpus.rows import Rows
from training.batches import MicroBatches, to_device
from training.distributed import all_reduce
from training.state import TrainState
from training.step import rehearsing, with_retries

_VALIDATION_TOKENS = 2**17  # of each source


def validated_indices(rows: Rows, length: int) -> range:
    return range(min(len(rows), max(1, _VALIDATION_TOKENS // length)))


@torch.no_grad()
def evaluate_rows(state: TrainState, rows: Rows, indices: range) -> tuple[dict[str, float], int]:
    """The sums that the objective gives these sequences, over all ranks, and what to divide them by."""
    sums: Counter[str] = Counter()
    count = 0
    with rehearsing(state):
        for batch in MicroBatches(rows, indices, state.plan.batch_size):
            terms = state.objective.evaluate(state.model, to_device(batch, state.plan.device))
            sums.update({name: term.item() for name, term in terms.items()})
            count += batch.denominator
    figures = torch.tensor([count, *sums.values()], dtype=torch.float64)
    count, *totals = all_reduce(figures).tolist()
    return dict(zip(sums, totals, strict=True)), int(count)


def validate(state: TrainState, sources: dict[str, Rows], weights: list[float] | None) -> dict[str, float]:
    """`val_loss` and any other terms and, if there are several sources, each one's loss.

    The sources count by their `weights` or, without any, by their held-out targets.
    """
    totals: Counter[str] = Counter()
    total_weight = 0.0
    by_source = {}
    for number, (name, rows) in enumerate(sources.items()):
        indices = validated_indices(rows, state.recipe.max_seq_len)
        sums, count = with_retries(state, partial(evaluate_rows, state, rows, indices))
        if count:
            weight = weights[number] if weights else count
            totals.update({term: weight * total / count for term, total in sums.items()})
            total_weight += weight
            by_source[f"val_loss/{name}"] = sums["loss"] / count
    losses = {f"val_{term}": total / total_weight for term, total in totals.items()}
    return losses | by_source if len(by_source) > 1 else losses
