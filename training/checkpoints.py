"""Checkpoints and final/: one format for any number of ranks, whole or absent, checked when opened."""

import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from cli import UserError
from storage import (
    FORMAT_VERSION,
    NewerFormatError,
    read_json,
    remove_folder,
    remove_leftovers,
    whole_folder,
    write_json,
)
from tokenizer.codec import Tokenizer
from training.distributed import on_main, rank, whole
from training.guard import Progress
from training.learner import Learner, optimizer_state, reset
from training.locate import list_checkpoints
from training.lora import merge
from training.model_config import write_config
from training.weights import NamedTensors, fill, read_tensors, write_lora_base, write_tensors

_KEEP = 3
_CHECKSUMS = "checksums.json"


def _gathered(tensors: Mapping[str, Tensor]) -> NamedTensors:
    return ((name, whole(tensor.detach())) for name, tensor in tensors.items())


def _write(
    folder: Path,
    learner: Learner,
    tokenizer: Tokenizer,
    files: dict[str, NamedTensors],
    complete: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Rank 0 writes. The others take part in gathering each tensor, and learn how it went."""

    def gather_the_rest() -> None:
        for tensors in files.values():
            deque(tensors, maxlen=0)

    def write() -> None:
        try:
            with whole_folder(folder) as scratch:
                for stem, tensors in files.items():
                    write_tensors(scratch, stem, tensors)
                write_config(scratch, learner.model, tokenizer, torch.float32)
                tokenizer.save(scratch)
                complete(scratch)
        finally:
            gather_the_rest()  # after a failure, the other ranks are still waiting for them

    if rank() > 0:
        gather_the_rest()
    on_main(write)


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name != _CHECKSUMS:
            sums[path.name] = 0
            with path.open("rb") as file:
                while block := file.read(2**22):
                    sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _is_whole(folder: Path) -> bool:
    try:
        read_json(folder / "training.json")
        return read_json(folder / _CHECKSUMS).items() <= _checksums(folder).items()
    except NewerFormatError:
        raise
    except (UserError, OSError):
        return False


def save_checkpoint(run: Path, learner: Learner, tokenizer: Tokenizer, progress: Progress) -> None:
    """Save, and only then remove the checkpoints that are no longer needed."""
    blueprint = learner.blueprint

    def complete(folder: Path) -> None:
        if blueprint.lora_rank and blueprint.source:
            write_lora_base(folder, blueprint.source)
        scaler = {"loss_scale": learner.loss_scale, "steady_updates": learner.steady_updates}
        state = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), **scaler}
        write_json(folder / "training.json", state)
        write_json(folder / _CHECKSUMS, _checksums(folder))

    def prune() -> None:
        remove_leftovers(run / "checkpoints")
        for step, folder in list(list_checkpoints(run).items())[:-_KEEP]:
            if step not in (progress.best_step, progress.anchor, progress.candidate):
                remove_folder(folder)

    files = {
        _weights_stem(learner): _gathered(learner.trained),
        "optimizer": _gathered(optimizer_state(learner)),
    }
    _write(run / "checkpoints" / f"step_{progress.step:06d}", learner, tokenizer, files, complete)
    on_main(prune)


def save_final(run: Path, learner: Learner, tokenizer: Tokenizer) -> None:
    weights = dict(learner.model.named_parameters())
    adapters = dict(_gathered({name: weights.pop(name) for name in list(weights) if ".lora_" in name}))
    merged = ((name, merge(name, weight.float(), adapters)) for name, weight in _gathered(weights))
    _write(run / "final", learner, tokenizer, {"model": merged})


def _weights_stem(learner: Learner) -> str:
    return "adapter" if learner.blueprint.lora_rank else "model"


def restore(run: Path, learner: Learner, warn: Callable[[str], None], up_to: int | None = None) -> Progress:
    """Load the newest whole checkpoint, or else the start. Those after step `up_to` are removed."""

    def choose() -> Path | None:
        for step, folder in reversed(list_checkpoints(run).items()):
            if up_to is not None and step > up_to:
                remove_folder(folder)  # newest first: killed midway, the run gets here again
            elif _is_whole(folder):
                return folder
            else:
                aside = folder.with_name(
                    f"damaged_{folder.name}_{len(list(folder.parent.glob('damaged_*')))}"
                )
                warn(f"warning: {folder} is damaged; set aside as {aside.name}; trying the one before")
                folder.rename(aside)
        return None

    folder = on_main(choose)
    if folder is None or learner.blueprint.lora_rank:
        reset(learner)
    if folder is None:
        return Progress()
    state = read_json(folder / "training.json")
    fill(dict(learner.trained), read_tensors(folder, _weights_stem(learner)), folder)
    fill(optimizer_state(learner), read_tensors(folder, "optimizer"), folder)
    if learner.plan.dtype == torch.float16:
        learner.loss_scale, learner.steady_updates = state["loss_scale"], state["steady_updates"]
    progress = Progress(**state["progress"])
    progress.passed_over = [(start, end) for start, end in progress.passed_over]  # JSON has only lists
    return progress
