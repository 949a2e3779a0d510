"""settings.json: what makes a run the same run, and what a later launch takes from the first."""

import dataclasses
import json
import platform
import shlex
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from cli import UserError, notice
from storage import FORMAT_VERSION, read_json, write_json
from training.distributed import rank, world_size
from training.learner import Blueprint, Plan
from training.locate import RUNS, list_runs
from training.settings import TrainSettings
from training.weights import weights_fingerprint

_S = TypeVar("_S", bound=TrainSettings)
# These change speed, memory or reporting, and may differ at each launch.
_FREE = {"batch_size", "recompute", "compile", "fsdp", "device", "memory_gb", "report_to"}
_FREE |= {"log_interval", "eval_interval", "save_interval"}
_NEVER_RECALLED = {"out_dir", "resume", "dry_run", "world_size", "vocab_size", "gradient_accumulation_steps"}
# Files may move, since their content is what gets compared.
_PLACES = {"data_dir", "data", "tokenizer", "init_from"}


def _plain(value: Any) -> Any:
    """As it comes back from JSON."""
    return json.loads(json.dumps(dataclasses.asdict(value), default=str))


def _read_record(folder: Path | None) -> dict[str, Any]:
    if folder is None or not (folder / "settings.json").exists():
        return {}
    return read_json(folder / "settings.json", "kind", "settings", "given", "identity", "launches")


def recall(given: _S, kind: str) -> _S:
    """If `given` points at an existing run, that run's settings, with this launch's free ones."""
    folder = given.out_dir
    if given.resume and folder is None:
        if not (unfinished := list_runs(kind, finished=False)):
            raise UserError(f"--resume: no unfinished run under {RUNS}/. Name its folder with --out_dir.")
        folder = unfinished[-1]
    if not (record := _read_record(folder)):
        if given.resume:
            raise UserError(f"--resume: {folder} holds no run.")
        return given
    if record["kind"] != kind:
        raise UserError(f"{folder} holds a run of {record['kind']}.py. Choose another --out_dir.")

    defaults, differences = _plain(type(given)()), []
    values: dict[str, Any] = {}
    for name, typed in _plain(given).items():
        # A setting that the record lacks is newer than the run, which had its default.
        first, decided = (record[key].get(name, defaults[name]) for key in ("given", "settings"))
        left_out = typed == defaults[name] and (given.resume or name == "total_batch_size")
        if name in _NEVER_RECALLED or (name in _FREE and not left_out):
            continue
        if left_out or typed in (first, decided):
            values[name] = tuple(decided) if isinstance(decided, list) else decided
        elif name not in _PLACES:
            differences.append(f"--{name} was {decided}, now {'left out' if typed is None else typed}")
    _refuse(folder, differences)
    if given.gradient_accumulation_steps and rank() == 0:
        notice(f"the total batch stays {values['total_batch_size']} rows, as at the run's first launch")
    if given.resume and given.batch_size is None:
        values["batch_size"] = None  # the recorded micro-batch is kept only while it fits
    return dataclasses.replace(given, **values, out_dir=folder, gradient_accumulation_steps=None)


def _refuse(folder: Path | None, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(differences)}. Leave them as they were to continue "
            f"it, or choose another --out_dir (with --init_from {folder} to build on its weights)."
        )


def new_record(
    kind: str, given: _S, settings: _S, blueprint: Blueprint, data_fingerprint: str
) -> dict[str, Any]:
    """The record for this launch. Refuses one whose model, data or starting weights are not the folder's."""
    identity = {
        "model": _plain(blueprint.config),
        "data": data_fingerprint,
        "weights": blueprint.source and weights_fingerprint(blueprint.source),
    }
    earlier = _read_record(settings.out_dir)
    causes = {
        "model": "the model's shape has changed",
        "data": f"the data ({'--data' if kind == 'sft' else '--data_dir'}) has changed",
        "weights": "the weights of --init_from have changed",
    }
    if earlier:
        earlier["identity"]["model"] = identity["model"] | earlier["identity"]["model"]  # fields added since
        _refuse(
            settings.out_dir, [causes[key] for key in causes if earlier["identity"][key] != identity[key]]
        )
    launch = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": shlex.join(sys.argv),
        "ranks": world_size(),
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in ("torch", "numpy", "sentencepiece", "safetensors")},
        "git_commit": _git_commit(),
    }
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "settings": _plain(settings) | _plain(blueprint.recipe),
        "given": earlier.get("given", _plain(given)),
        "identity": identity,
        "micro_batch": earlier.get("micro_batch"),
        "launches": [*earlier.get("launches", []), launch],
    }


def write_record(folder: Path, record: dict[str, Any], plan: Plan) -> None:
    write_json(folder / "settings.json", record | {"micro_batch": plan.batch_size})


def _git_commit() -> str | None:
    root = Path(__file__).parent.parent
    command = ["git", "--git-dir", str(root / ".git"), "describe", "--always", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
