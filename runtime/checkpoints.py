"""Checkpoints and final/: one format for any number of ranks, whole or absent, checked when opened."""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError
from runtime.older_formats import older_optimizer_states, older_token_count
from runtime.progress import Progress, read_progress
from runtime.settings_file import Record
from runtime.state_dicts import flatten, read_state
from saved_models.checksums import changed_files, write_checksums
from saved_models.config_json import write_config
from saved_models.locate import base_of, list_checkpoints, run_folder_of, step_of
from saved_models.tensors import NamedTensors, read_tensors, stored_buffers, write_tensors
from saved_models.weights import holds_adapters, merge_adapters, read_weights, write_lora_base
from storage import (
    FORMAT_VERSION,
    NewerFormatError,
    read_json,
    remove_folder,
    whole_folder,
    write_json,
)
from tokenizer.load import load_tokenizer
from training.build import fill
from training.distributed import full_tensor, on_main, rank
from training.optimizer import trained_weights
from training.state import TrainState

_KEEP = 3  # of the newest


def sound_checkpoints(run: Path, run_id: str | None, up_to: float = float("inf")) -> Iterator[Path]:
    """Those up to this step that are undamaged and the run's own, newest first."""
    for checkpoint in reversed(list_checkpoints(run)):
        if step_of(checkpoint) <= up_to and _is_sound(checkpoint) and not is_foreign(checkpoint, run_id):
            yield checkpoint


def healthy_checkpoint(run: Path, run_id: str | None, up_to: int) -> Path | None:
    """The newest that a rollback, or another run, can go on from."""
    for checkpoint in sound_checkpoints(run, run_id, up_to):
        if read_progress(checkpoint).healthy:
            return checkpoint
    return None


def is_foreign(checkpoint: Path, run_id: str | None) -> bool:
    """Whether it says that it is another run's."""
    with suppress(UserError, OSError):
        return bool(run_id) and read_json(checkpoint / "run.json").get("id") != run_id
    return False


def _is_sound(checkpoint: Path) -> bool:
    try:
        read_json(checkpoint / "training.json")
        if (checkpoint / "checksums.json").exists():
            return not changed_files(checkpoint)
        _read_whole(checkpoint)  # the checksums are deleted after an edit, as our own error advises
        return True
    except NewerFormatError:
        raise
    except (UserError, OSError):
        return False


def _read_whole(checkpoint: Path) -> None:
    """Raises if a file is missing or cut short."""
    for path in {checkpoint / "config.json", *checkpoint.glob("*.json")}:
        read_json(path)
    load_tokenizer(checkpoint)
    registered = {path.name.partition(".")[0] for path in checkpoint.glob("state_*")}
    for stem in ("adapter" if holds_adapters(checkpoint) else "model", "optimizer", *registered):
        for _ in read_tensors(checkpoint, stem, allow_infinite=stem in registered):
            pass


def set_aside(folder: Path) -> str:
    """A damaged folder of the run's own. Returns a warning."""
    name = f"damaged_{folder.name}_{len(list(folder.parent.glob('damaged_*')))}"
    folder.rename(folder.with_name(name))
    return f"warning: {folder} is damaged; set aside as {name}"


def set_aside_damaged(run: Path) -> list[str]:
    """Those that are newer than the checkpoint to resume from. Returns a warning for each."""
    warnings = []
    for checkpoint in reversed(list_checkpoints(run)):
        if _is_sound(checkpoint):
            break
        warnings.append(set_aside(checkpoint))
    return warnings


def save_checkpoint(
    run: Path, state: TrainState, stateful: dict[str, Any], progress: Progress, record: Record
) -> None:
    """With the `state_dict` of each of `stateful`."""
    stem, weights = _changing_tensors(state)
    tensors = {stem: _gathered(weights)}
    training = {
        "format_version": FORMAT_VERSION,
        "progress": dataclasses.asdict(progress),
        "loss_scale": state.loss_scale,
        "steady_updates": state.steady_updates,
    }
    texts = {"training": training, "run": record}  # the second can stand in for settings.json
    for name, owner in stateful.items():
        outline, leaves = flatten(owner.state_dict())
        texts[name] = {"state": outline}
        tensors[name] = _gathered(leaves)
    _write(run / "checkpoints" / f"step_{progress.step:06d}", state, tensors, texts)


def prune(run: Path, needed: tuple[int | None, ...]) -> None:
    """Remove all but the newest checkpoints, and those at the steps that are `needed`."""
    for leftover in run.glob("checkpoints/.*.partial"):  # of a killed launch
        shutil.rmtree(leftover, ignore_errors=True)
    for folder in list_checkpoints(run)[:-_KEEP]:
        if step_of(folder) not in needed:
            with suppress(PermissionError):  # on Windows, one that is open waits for the next save
                remove_folder(folder)


def load_checkpoint(folder: Path, state: TrainState, stateful: dict[str, Any]) -> Progress:
    stem, weights = _changing_tensors(state)
    fill(weights, read_tensors(folder, stem), folder)
    stored = read_json(folder / "training.json")
    for name, owner in stateful.items():
        if name == "optimizer" and (older := older_optimizer_states(folder, stored["progress"], state)):
            owner.load_state_dict(older)
        else:
            load_state(folder, name, owner, state.plan.device)
    was_in_fp16 = stored["loss_scale"] > 1  # any other precision has a scale of 1
    if was_in_fp16 and state.plan.dtype == torch.float16:
        state.loss_scale = stored["loss_scale"]
        state.steady_updates = stored["steady_updates"]
    progress = read_progress(folder)
    progress.tokens = progress.tokens or older_token_count(progress.step, state.recipe)
    return progress


def load_state(folder: Path, name: str, stateful: Any, device: torch.device) -> bool:
    """Returns whether the checkpoint has it."""
    if not (folder / f"{name}.json").exists():
        return False
    stateful.load_state_dict(read_state(folder, name, stateful.state_dict(), device))
    return True


def save_final(run: Path, state: TrainState) -> None:
    _, weights = _changing_tensors(state)
    tensors = _gathered(weights)
    if state.config.lora_rank:  # merged into the base's own weights, not what 16 or 4 bits have kept of them
        adapters = {name: adapter.cpu() for name, adapter in tensors}
        base = read_weights(state.config.checked_source(_kept_base(run))) if rank() == 0 else ()
        tensors = merge_adapters(((name, weight.float()) for name, weight in base), adapters)
    _write(run / "final", state, {"model": tensors}, {})


def keep_base(base: Path, run: Path) -> None:
    """Adapters need their base for good. A checkpoint may be pruned, so the run takes hard links to it."""
    is_checkpoint = (base / "training.json").exists()
    if not is_checkpoint or _kept_base(run):
        return
    with whole_folder(run / "start") as scratch:
        for path in base.iterdir():
            if path.name == "lora.json":  # which names its own base by a relative path
                write_lora_base(scratch, base_of(base), read_json(path)["fingerprint"])
            elif not path.name.startswith(("optimizer", "checksums")):
                try:
                    os.link(path, scratch / path.name)
                except OSError:  # another disk, or a file system without links
                    shutil.copyfile(path, scratch / path.name)
        write_checksums(scratch)


def _kept_base(run: Path) -> Path | None:
    return run / "start" if (run / "start").exists() else None


def _changing_tensors(state: TrainState) -> tuple[str, dict[str, Tensor]]:
    """What training may change, and the name of its file. Under LoRA the rest is in the base model."""
    if state.config.lora_rank:
        return "adapter", {**trained_weights(state.model), **stored_buffers(state.model)}
    return "model", {**dict(state.model.named_parameters()), **stored_buffers(state.model)}


def _gathered(tensors: Mapping[str, Tensor]) -> NamedTensors:
    """One at a time, so that under FSDP no rank holds the whole model."""
    return ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())


def _write(folder: Path, state: TrainState, tensors: dict[str, NamedTensors], texts: dict[str, Any]) -> None:
    """Rank 0 writes each file by its stem. The others help to gather each tensor, and learn how it went."""
    config = state.config

    def gather_the_rest() -> None:
        for _ in chain.from_iterable(tensors.values()):
            pass

    def write() -> None:
        try:
            with whole_folder(folder) as scratch:
                for stem, named in tensors.items():
                    is_registered = stem.startswith("state_")  # a script's own, where infinity may be meant
                    write_tensors(scratch, stem, named, allow_infinite=is_registered)
                for stem, content in texts.items():
                    write_json(scratch / f"{stem}.json", content)
                if "adapter" in tensors and config.source and config.source_fingerprint:
                    base = _kept_base(run_folder_of(folder)) or config.source
                    write_lora_base(scratch, base, config.source_fingerprint)
                write_config(scratch, state.model, config.tokenizer, torch.float32)
                write_checksums(scratch)
        finally:
            gather_the_rest()  # after a failure, the other ranks are still waiting for the rest

    if rank() > 0:
        gather_the_rest()
    on_main(write)
