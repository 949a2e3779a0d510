"""DPO's reference: the starting model's log-probabilities of each pair, computed once and kept by the run."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from cli import UserError
from corpus.rows import Data
from model import Llama
from storage import remove_folder, whole_folder
from training.batches import MicroBatches, to_device
from training.build import give_starting_weights
from training.config import Plan, RunConfig
from training.devices import widest_float
from training.distributed import all_reduce, on_main, rank
from training.locate import run_folder_of
from training.pairs import collate_pairs
from training.weights import changed_files, read_tensors, write_checksums, write_tensors

_NAME = "reference"  # of the folder and its file
_Score = Callable[[Any, Any], Tensor]  # of the model and a micro-batch


def give_reference(
    config: RunConfig, plan: Plan, model: Llama, data: Data, score: _Score
) -> dict[str, Tensor]:
    """Fill each split's `reference` table, from the run's or its parent's store or else by `score`."""
    train: Any = data.train
    splits: list[Any] = [train.unmixed, *data.validation.values()]
    for rows in (train, *splits):
        rows.collate = collate_pairs
    key = f"{data.fingerprint} {config.record['identity']['weights']}"
    parent = Path(config.settings.continue_from) if config.settings.continue_from else None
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
        scores = torch.cat([_score_split(plan, model.eval(), rows, score) for rows in splits])
        model.train()
    for rows, part in zip(splits, scores.split([len(rows.reference) for rows in splits]), strict=True):
        rows.reference[:] = part.numpy()
    return {key: scores}


def store_reference(run: Path, reference: dict[str, Tensor]) -> None:
    def write() -> None:
        if (run / _NAME).exists():
            remove_folder(run / _NAME)
        with whole_folder(run / _NAME) as scratch:
            write_tensors(scratch, _NAME, reference.items())
            write_checksums(scratch)

    if on_main(lambda: _read(run).keys() != reference.keys()):
        on_main(write)


def _read(run: Path | None) -> dict[str, Tensor]:
    """Nothing, if it is missing or damaged."""
    with suppress(UserError, OSError):
        if run and not changed_files(run / _NAME):
            return dict(read_tensors(run / _NAME, _NAME))
    return {}


@torch.no_grad()
def _score_split(plan: Plan, model: Llama, rows: Any, score: _Score) -> Tensor:
    scores = torch.zeros(rows.reference.shape, dtype=widest_float(plan.device), device=plan.device)
    batches = MicroBatches(rows, range(len(rows)), plan.batch_size)
    for batch in tqdm(batches, "reference", leave=False, disable=rank() > 0 or not sys.stderr.isatty()):
        batch = to_device(batch, plan.device)
        scores[batch.numbers] = score(model, batch)
    scores = all_reduce(scores.cpu().double())
    finite = scores.isfinite().all(1).numpy()
    if not finite.all():
        index = next(index for index in range(len(rows)) if not finite[rows[index].numbers].all())
        raise UserError(
            f"{rows.locate(index)}: the starting model gives NaN or infinity. Start a new run with another "
            "--dtype, or from another model."
        )
    return scores
