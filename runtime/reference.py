"""DPO's reference is the starting model. It scores each pair once, and the run keeps those scores."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError, progress_bar
from corpus.rows import Data
from model import Llama
from runtime.older_formats import older_reference
from runtime.packing import choose_varlen
from saved_models.checksums import changed_files, write_checksums
from saved_models.locate import run_folder_of
from saved_models.tensors import read_tensors, write_tensors
from storage import remove_folder, whole_folder
from training.batches import MicroBatches, to_device
from training.build import give_starting_weights
from training.config import Plan, TrainConfig
from training.devices import autocast, widest_float
from training.distributed import all_reduce, on_main, rank
from training.pairs import answer_log_probs, collate_pairs

_NAME = "reference"  # of the folder and its file


def give_reference(config: TrainConfig, plan: Plan, model: Llama, data: Data) -> dict[str, Tensor]:
    """Fill each source's `reference` table. Returns the scores, for `store_reference`."""
    mix: Any = data.train
    sources: list[Any] = [*mix.sources.values(), *data.validation.values()]
    for rows in (mix, *sources):
        rows.collate = collate_pairs

    key = f"{data.fingerprint} {config.source_fingerprint}"  # scores hold for these pairs and this model
    stored = on_main(_read, config.parent and run_folder_of(config.parent))
    stored |= on_main(_read, config.settings.out_dir)
    scores = stored.get(key, older_reference(stored, data.fingerprint))
    if scores is None:
        scores = _score(config, plan, model, sources)

    sizes = [len(rows.reference) for rows in sources]
    for rows, part in zip(sources, scores.split(sizes), strict=True):
        rows.reference[:] = part.numpy()
    return {key: scores}


def store_reference(run: Path, reference: dict[str, Tensor]) -> None:
    if _read(run).keys() == reference.keys():
        return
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


def _score(config: TrainConfig, plan: Plan, model: Llama, sources: list[Any]) -> Tensor:
    if (
        config.parent and config.source == config.parent
    ):  # it starts from weights that have been trained since
        raise UserError(
            "--continue_from keeps its run's reference model, which has not scored these pairs. "
            f"Use that run's data, or --init_from {config.parent}, which becomes the new reference."
        )
    if config.checkpoint:  # the model was left empty, for the checkpoint to fill
        give_starting_weights(model, config)
    choose_varlen(config, plan, model)  # as training will, which then says so in the log
    model.eval()
    scores = torch.cat([_score_source(plan, model, rows) for rows in sources])
    model.train()
    return scores


@torch.no_grad()
def _score_source(plan: Plan, model: Llama, rows: Any) -> Tensor:
    """(pairs, 2). Each rank fills in its share, and leaves zeros for the rest."""
    scores = torch.zeros(rows.reference.shape, dtype=widest_float(plan.device), device=plan.device)
    batches = MicroBatches(rows, range(len(rows)), plan.batch_size)
    label = "scoring with the reference model"
    for batch in progress_bar(label, len(batches), iterable=batches, unit="batch", disable=rank() > 0):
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
