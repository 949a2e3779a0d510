"""Checkpoints and final/: one format for any number of ranks, whole or absent, checked when opened."""

import dataclasses
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError
from runtime.older_formats import older_optimizer_states, upgraded_progress
from runtime.settings_file import record_of
from runtime.state_dicts import flatten, read_state
from storage import (
    FORMAT_VERSION,
    NewerFormatError,
    read_json,
    remove_folder,
    remove_leftovers,
    whole_folder,
    write_json,
)
from training.config import TrainState
from training.distributed import full_tensor, on_main, rank
from training.init import stored_buffers
from training.locate import list_checkpoints
from training.lora import base_of, merge_adapters
from training.model_config import write_config
from training.optimizer import trained_weights
from training.weights import (
    NamedTensors,
    changed_files,
    fill,
    read_tensors,
    read_weights,
    write_checksums,
    write_lora_base,
    write_tensors,
)

_KEEP = 3


@dataclasses.dataclass
class Progress:
    """Where a run stands. Its fields are a format on disk."""

    step: int = 0  # updates made or skipped
    position: int = 0  # the global index of the next sequence
    tokens: int = 0
    seconds: float = 0.0  # over all launches, and the runs that this one continues
    deadline: float | None = None  # under --hours, in those seconds
    stop_seconds: float = 0.0  # the longest stop to validate and save
    validated: int | None = None  # the step of the last validation
    best_val_loss: float | None = None
    best_step: int | None = None

    # The NaN guard's.
    smoothed: float | None = None  # the training loss
    lowest: float | None = None  # of `smoothed`
    trouble: int = 0
    start: list[float] | None = None  # the probe's position, and its loss and variation at the start
    lowest_probe: float | None = None
    healthy: bool = True  # the probe's verdict at the last save
    last_healthy_step: int = 0  # where a rollback goes
    rollbacks: int = 0  # since the run last got past `trouble_step`
    trouble_step: int = 0
    lr_cut: float = 1.0
    explained: bool = False  # whether nonfinite.json has been written


def read_progress(folder: Path) -> Progress:
    return Progress(**upgraded_progress(read_json(folder / "training.json")["progress"]))


def sound_checkpoints(run: Path, run_id: str | None, up_to: float = float("inf")) -> Iterator[Path]:
    """Those up to this step that are undamaged and the run's own, newest first."""
    for step, folder in reversed(list_checkpoints(run).items()):
        if step <= up_to and not _fault(folder, run_id):
            yield folder


def healthy_checkpoint(run: Path, run_id: str | None, up_to: int) -> Path | None:
    """The newest that a rollback, or another run, can go on from."""
    return next((one for one in sound_checkpoints(run, run_id, up_to) if read_progress(one).healthy), None)


def _fault(folder: Path, run_id: str | None) -> str | None:
    try:
        read_json(folder / "training.json")
        if changed_files(folder):
            return "is damaged"
        return "is another run's" if run_id and read_json(folder / "run.json").get("id") != run_id else None
    except NewerFormatError:
        raise
    except (UserError, OSError):
        return "is damaged"


def set_aside(folder: Path) -> Path:
    number = len(list(folder.parent.glob("damaged_*")))
    return folder.rename(folder.with_name(f"damaged_{folder.name}_{number}"))


def set_aside_unsound(run: Path, run_id: str | None) -> list[str]:
    """Those that are newer than the checkpoint to resume from. Returns a warning for each."""
    warnings = []
    for folder in reversed(list_checkpoints(run).values()):
        if not (fault := _fault(folder, run_id)):
            break
        warnings.append(f"warning: {folder} {fault}; set aside as {set_aside(folder).name}")
    return warnings


def save_checkpoint(run: Path, state: TrainState, stateful: dict[str, Any], progress: Progress) -> None:
    """Save, with the `state_dict` of each of `stateful`, and only then remove those no longer needed."""
    config = state.config
    stem, tensors = _changing_tensors(state)
    files, outlines = {stem: _gathered(tensors)}, {}
    for name, one in stateful.items():
        outlines[name], leaves = flatten(one.state_dict())
        files[name] = _gathered(leaves)

    def complete(folder: Path) -> None:
        for name, outline in outlines.items():
            write_json(folder / f"{name}.json", {"state": outline})
        if config.lora_rank and config.source:
            write_lora_base(folder, config.source, config.record["identity"]["weights"])
        write_json(folder / "run.json", record_of(config))  # it can stand in for a damaged settings.json
        scaler = {"loss_scale": state.loss_scale, "steady_updates": state.steady_updates}
        stored = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), **scaler}
        write_json(folder / "training.json", stored)

    def prune() -> None:
        remove_leftovers(run / "checkpoints")
        for step, folder in list(list_checkpoints(run).items())[:-_KEEP]:
            if step not in (progress.best_step, progress.last_healthy_step, config.recipe.decay_start):
                with suppress(PermissionError):  # on Windows, one that is open waits for the next save
                    remove_folder(folder)

    _write(run / "checkpoints" / f"step_{progress.step:06d}", state, files, complete)
    on_main(prune)


def load_checkpoint(folder: Path, state: TrainState, stateful: dict[str, Any]) -> Progress:
    stem, tensors = _changing_tensors(state)
    fill(tensors, read_tensors(folder, stem), folder)
    stored = read_json(folder / "training.json")
    for name, one in stateful.items():
        if name == "optimizer" and "anchor" in stored["progress"]:
            one.load_state_dict(older_optimizer_states(folder, state))
        else:
            load_state(folder, name, one, state.plan.device)
    if state.loss_scale > 1 and stored["loss_scale"] > 1:  # both are in fp16
        state.loss_scale, state.steady_updates = stored["loss_scale"], stored["steady_updates"]
    return read_progress(folder)


def load_state(folder: Path, name: str, stateful: Any, device: torch.device) -> bool:
    """If the checkpoint has it."""
    if found := (folder / f"{name}.json").exists():
        stateful.load_state_dict(read_state(folder, name, stateful.state_dict(), device))
    return found


def save_final(run: Path, state: TrainState) -> None:
    weights = _gathered(_changing_tensors(state)[1])
    if state.config.lora_rank:  # into the base's own weights, not what 16 or 4 bits have kept of them
        adapters = {name: adapter.cpu() for name, adapter in weights}
        base = read_weights(state.config.checked_source()) if rank() == 0 else ()
        weights = merge_adapters(((name, weight.float()) for name, weight in base), adapters)
    _write(run / "final", state, {"model": weights})


def keep_base(base: Path, run: Path) -> Path:
    """Adapters need their base for good. A checkpoint may be pruned, so the run takes hard links to it."""
    if not (base / "training.json").exists() or base == run / "start":
        return base
    if not (run / "start").exists():
        with whole_folder(run / "start") as scratch:
            for path in base.iterdir():
                if path.name == "lora.json":
                    write_lora_base(scratch, base_of(base), read_json(path, "fingerprint")["fingerprint"])
                elif not path.name.startswith(("optimizer", "checksums")):
                    try:
                        os.link(path, scratch / path.name)
                    except OSError:  # another disk, or a file system without links
                        shutil.copyfile(path, scratch / path.name)
            write_checksums(scratch)
    return run / "start"


def _changing_tensors(state: TrainState) -> tuple[str, dict[str, Tensor]]:
    """What training may change, and the name of its file. Under LoRA the rest is in the base model."""
    if state.config.lora_rank:
        return "adapter", {**trained_weights(state.model), **stored_buffers(state.model)}
    return "model", {**dict(state.model.named_parameters()), **stored_buffers(state.model)}


def _gathered(tensors: Mapping[str, Tensor]) -> NamedTensors:
    return ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())


def _write(
    folder: Path,
    state: TrainState,
    files: dict[str, NamedTensors],
    complete: Callable[[Path], None] | None = None,
) -> None:
    """Rank 0 writes. The others take part in gathering each tensor, and learn how it went."""

    def gather_the_rest() -> None:
        for tensors in files.values():
            deque(tensors, maxlen=0)

    def write() -> None:
        try:
            with whole_folder(folder) as scratch:
                for stem, tensors in files.items():
                    write_tensors(scratch, stem, tensors, allow_infinite=stem.startswith("state_"))
                write_config(scratch, state.model, state.config.tokenizer, torch.float32)
                state.config.tokenizer.save(scratch)
                if complete:
                    complete(scratch)
                write_checksums(scratch)
        finally:
            gather_the_rest()  # after a failure, the other ranks are still waiting for them

    if rank() > 0:
        gather_the_rest()
    on_main(write)
