"""Checkpoints and final/: one format for any number of ranks, whole or absent, checked when opened."""

import dataclasses
import os
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError
from runtime.older_formats import older_optimizer_states, upgraded_progress
from runtime.settings_file import record_of
from runtime.state_dicts import flatten, read_state
from saved_models.checksums import changed_files, write_checksums
from saved_models.config_json import write_config
from saved_models.locate import base_of, list_checkpoints, step_of
from saved_models.tensors import NamedTensors, read_tensors, stored_buffers, write_tensors
from saved_models.weights import merge_adapters, read_weights, write_lora_base
from storage import FORMAT_VERSION, NewerFormatError, read_json, remove_folder, whole_folder, write_json
from training.build import fill
from training.config import TrainState
from training.distributed import full_tensor, on_main, rank
from training.optimizer import trained_weights
from training.settings import from_json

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


def read_progress(folder: Path) -> Progress:
    return from_json(Progress, upgraded_progress(read_json(folder / "training.json")["progress"]))


def sound_checkpoints(run: Path, run_id: str | None, up_to: float = float("inf")) -> Iterator[Path]:
    """Those up to this step that are undamaged and the run's own, newest first."""
    return (one for one in list_checkpoints(run)[::-1] if step_of(one) <= up_to and not _fault(one, run_id))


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


def set_aside(folder: Path, fault: str) -> str:
    """Returns a warning."""
    name = f"damaged_{folder.name}_{len(list(folder.parent.glob('damaged_*')))}"
    folder.rename(folder.with_name(name))
    return f"warning: {folder} {fault}; set aside as {name}"


def set_aside_unsound(run: Path, run_id: str | None) -> list[str]:
    """Those that are newer than the checkpoint to resume from. Returns a warning for each."""
    warnings = []
    for folder in reversed(list_checkpoints(run)):
        if not (fault := _fault(folder, run_id)):
            break
        warnings.append(set_aside(folder, fault))
    return warnings


def save_checkpoint(run: Path, state: TrainState, stateful: dict[str, Any], progress: Progress) -> None:
    """Save, with the `state_dict` of each of `stateful`, and only then remove those no longer needed."""
    config = state.config
    stem, changing = _changing_tensors(state)
    scaler = {"loss_scale": state.loss_scale, "steady_updates": state.steady_updates}
    training = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), **scaler}
    texts = {"training": training, "run": record_of(config)}  # the second can stand in for settings.json
    tensors = {stem: _gathered(changing)}
    for name, one in stateful.items():
        outline, leaves = flatten(one.state_dict())
        texts[name], tensors[name] = {"state": outline}, _gathered(leaves)
    _write(run / "checkpoints" / f"step_{progress.step:06d}", state, tensors, texts)
    on_main(_prune, run, (progress.best_step, progress.last_healthy_step, config.recipe.decay_start))


def _prune(run: Path, needed: tuple[int | None, ...]) -> None:
    for leftover in run.glob("checkpoints/.*.partial"):  # of a killed launch
        shutil.rmtree(leftover, ignore_errors=True)
    for folder in list_checkpoints(run)[:-_KEEP]:
        if step_of(folder) not in needed:
            with suppress(PermissionError):  # on Windows, one that is open waits for the next save
                remove_folder(folder)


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
    tensors = _gathered(_changing_tensors(state)[1])
    if state.config.lora_rank:  # into the base's own weights, not what 16 or 4 bits have kept of them
        adapters = {name: adapter.cpu() for name, adapter in tensors}
        base = read_weights(state.config.checked_source()) if rank() == 0 else ()
        tensors = merge_adapters(((name, weight.float()) for name, weight in base), adapters)
    _write(run / "final", state, {"model": tensors}, {})


def keep_base(base: Path, run: Path) -> Path:
    """Adapters need their base for good. A checkpoint may be pruned, so the run takes hard links to it."""
    if not (base / "training.json").exists() or base == run / "start":
        return base
    if not (run / "start").exists():
        with whole_folder(run / "start") as scratch:
            for path in base.iterdir():
                if path.name == "lora.json":
                    write_lora_base(scratch, base_of(base), read_json(path)["fingerprint"])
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


def _write(folder: Path, state: TrainState, tensors: dict[str, NamedTensors], texts: dict[str, Any]) -> None:
    """Rank 0 writes each file by its stem. The others help to gather each tensor, and learn how it went."""
    config, gathering = state.config, chain.from_iterable(tensors.values())

    def write() -> None:
        try:
            with whole_folder(folder) as scratch:
                for stem, named in tensors.items():
                    write_tensors(scratch, stem, named, allow_infinite=stem.startswith("state_"))
                for stem, content in texts.items():
                    write_json(scratch / f"{stem}.json", content)
                if "adapter" in tensors and config.source:
                    write_lora_base(scratch, config.source, config.record["identity"]["weights"])
                write_config(scratch, state.model, config.tokenizer, torch.float32)
                write_checksums(scratch)
        finally:
            deque(gathering, maxlen=0)  # after a failure, the other ranks are still waiting for the rest

    if rank() > 0:
        deque(gathering, maxlen=0)
    on_main(write)
