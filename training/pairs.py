"""For DPO: micro-batches of pairs, and their answers' log-probabilities under the model and its reference.

The reference is the starting model. It scores each pair once, and the run keeps those scores.
Shapes: P pairs, whose answers have N tokens in all.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cli import UserError
from corpus.rows import Data
from model import Llama
from saved_models.checksums import changed_files, write_checksums
from saved_models.locate import run_folder_of
from saved_models.tensors import read_tensors, write_tensors
from storage import remove_folder, whole_folder
from training.batches import MicroBatches, collate, to_device
from training.build import give_starting_weights
from training.config import Plan, RunConfig
from training.devices import autocast, widest_float
from training.distributed import all_reduce, on_main, rank
from training.loss import Loss, token_log_probs

_NAME = "reference"  # of the folder and its file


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


def answer_log_probs(batch: PairBatch) -> Loss:
    """Of each pair's chosen and rejected answer, (P, 2)."""

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        wide = widest_float(hidden.device)  # for large sums, whose small differences count
        tokens = token_log_probs(batch)(hidden, weight).to(wide)
        return tokens.new_zeros(batch.reference.numel()).index_add(0, batch.answers, tokens).view(-1, 2)

    return loss


def give_reference(config: RunConfig, plan: Plan, model: Llama, data: Data) -> dict[str, Tensor]:
    """Fill each source's `reference` table, from the run's or its parent's store or else by scoring."""
    train: Any = data.train
    splits: list[Any] = [*train.sources.values(), *data.validation.values()]
    for rows in (train, *splits):
        rows.collate = collate_pairs
    key = f"{data.fingerprint} {config.record['identity']['weights']}"
    parent = config.parent
    stored = on_main(lambda: _read(parent and run_folder_of(parent)) | _read(config.settings.out_dir))
    scores = stored.get(key, stored.get(data.fingerprint))  # afbfa69 named the data alone
    if scores is None:
        if parent and config.source == parent:  # it starts from weights that have been trained since
            raise UserError(
                "--continue_from keeps its run's reference model, which has not scored these pairs. "
                f"Use that run's data, or --init_from {parent}, which becomes the new reference."
            )
        if config.checkpoint:
            give_starting_weights(model, config)
        scores = torch.cat([_score_split(plan, model.eval(), rows) for rows in splits])
        model.train()
    for rows, part in zip(splits, scores.split([len(rows.reference) for rows in splits]), strict=True):
        rows.reference[:] = part.numpy()
    return {key: scores}


def store_reference(run: Path, reference: dict[str, Tensor]) -> None:
    if _read(run).keys() != reference.keys():
        if (run / _NAME).exists():
            remove_folder(run / _NAME)
        with whole_folder(run / _NAME) as scratch:
            write_tensors(scratch, _NAME, reference.items())
            write_checksums(scratch)


def _read(run: Path | None) -> dict[str, Tensor]:
    """Nothing, if it is missing or damaged."""
    with suppress(UserError, OSError):
        if run and not changed_files(run / _NAME):
            return dict(read_tensors(run / _NAME, _NAME))
    return {}


@torch.no_grad()
def _score_split(plan: Plan, model: Llama, rows: Any) -> Tensor:
    scores = torch.zeros(rows.reference.shape, dtype=widest_float(plan.device), device=plan.device)
    batches = MicroBatches(rows, range(len(rows)), plan.batch_size)
    for batch in tqdm(batches, "reference", leave=False, disable=rank() > 0 or not sys.stderr.isatty()):
        batch = to_device(batch, plan.device)
        with autocast(model):
            scores[batch.numbers] = model(batch.inputs, batch.positions, loss=answer_log_probs(batch))
    scores = all_reduce(scores.cpu().double())
    finite = scores.isfinite().all(1).numpy()
    if not finite.all():
        index = next(index for index in range(len(rows)) if not finite[rows[index].numbers].all())
        remedy = "Start a new run with another --dtype, or from another model"
        raise UserError(f"{rows.locate(index)}: the starting model gives NaN or infinity. {remedy}.")
    return scores
