"""Whether a launch is a new run, a resumed one or a continued one, and what it takes from the disk."""

import uuid
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cli import UserError, command, launch_time, notice
from corpus.rows import DATA_VERSION
from runtime.checkpoints import healthy_checkpoint, read_progress, sound_checkpoints
from runtime.run_folder import refuse_if_live
from runtime.settings_file import Record, read_record
from saved_models.checksums import is_damaged, verify_checksums
from saved_models.config_json import read_config, read_tokenizer
from saved_models.locate import RUNS, base_of, fetch_again, find_model, list_runs, step_of
from saved_models.weights import holds_adapters, is_same_model, weights_fingerprint
from training.config import Recipe, RunConfig
from training.distributed import all_gather, on_main, rank, world_size
from training.settings import MAX_STEPS, TrainSettings, as_json, from_json


def load_config(flags: TrainSettings, kind: str, after: str | None = None) -> RunConfig:
    """The flags over any stored settings, with the shape, tokenizer and recipe where the disk has them.

    Runs go in out/`kind`/. For a script that needs a model, `after` is the kind whose newest run it takes.
    """
    config = RunConfig(flags, started=launch_time())
    config.record = {"revision": DATA_VERSION, "id": all_gather(uuid.uuid4().hex)[0], "kind": kind}
    config.record |= {"given": as_json(flags), "launches": []}  # unless a stored run brings its own
    if flags.hours and flags.max_steps:
        raise UserError("--hours takes the place of --max_steps. Leave one of them out.")
    folder = flags.out_dir or (_newest_unfinished(kind) if flags.resume else None)
    if folder and (record := read_record(folder)):
        _resume(config, folder, record)
    elif flags.resume:
        raise UserError(f"--resume: {folder} holds no run.")
    elif flags.continue_from:
        _continue(config, Path(flags.continue_from).expanduser())
    else:
        _new(config, after)
    if config.source:
        if not config.checkpoint or config.lora_rank:
            on_main(lambda: verify_checksums(config.checked_source()))
        config.settings = replace(config.settings, init_from=str(config.source))
    if model := config.checkpoint or config.source:
        config.shape = read_config(model)
        config.tokenizer = read_tokenizer(model, config.shape)
    return config


def _new(config: RunConfig, after: str | None) -> None:
    flags, source = config.settings, None
    if after and flags.preset and not flags.dry_run:
        raise UserError("--preset goes with --dry_run here. A real run takes its shape from --init_from.")
    shaping = [name for name, scope in _scopes(flags).items() if scope == "shape" and flags.was_typed(name)]
    if flags.init_from and shaping:
        raise UserError(f"--init_from brings its own shape and weights. Leave out --{', --'.join(shaping)}.")
    if not flags.dry_run and (flags.init_from or after):
        source = finished_model(flags.init_from, after)
    elif flags.init_from or (after and list_runs(after, finished=True) and not flags.preset):
        source = find_model(flags.init_from, after, download_weights=False)
    fingerprint = weights_fingerprint(source) if source and not flags.dry_run else None
    config.record["identity"] = {"weights": fingerprint, "parent": None}
    config.settings, config.source = replace(flags, total_batch_size=_total_batch(flags)), source


def _resume(config: RunConfig, folder: Path, record: Record) -> None:
    if record["kind"] != config.record["kind"]:
        raise UserError(f"{folder} holds a run of {record['kind']}.py. Choose another --out_dir.")
    on_main(refuse_if_live, folder)
    flags, identity = config.settings, record["identity"]
    now, defaults = as_json(flags), as_json(type(flags)())  # for a flag that is newer than the run
    given, stored = defaults | record["given"], defaults | record["settings"]
    values, differences = {"out_dir": folder}, []
    for name, scope in _scopes(flags).items():
        # Without --resume, the command must be the run's own: leaving a flag out asks for its default.
        # These two have none but the run's.
        left_out = not flags.was_typed(name) and (flags.resume or name in ("total_batch_size", "init_from"))
        if scope == "launch" or (scope == "free" and not left_out and now[name] is not None):
            continue
        if left_out or scope == "free" or now[name] in (given[name], stored[name]):
            values[name] = stored[name]
        elif scope != "path":
            value = "left out" if now[name] is None else now[name]
            differences.append(f"--{name} was {stored[name]}, now {value}")
    if differences:
        raise another_run(folder, "; ".join(differences))
    settings = config.settings = _with_stored(flags, values, folder)
    if flags.gradient_accumulation_steps and rank() == 0:
        notice(f"the total batch stays {settings.total_batch_size} sequences, as at the run's first launch")

    config.record = record
    config.recipe = from_json(Recipe, record["settings"])
    parent = config.parent
    config.checkpoint = on_main(lambda: next(sound_checkpoints(folder, record["id"]), None)) or parent
    if parent and config.checkpoint == parent and not is_same_model(parent, identity["parent"]):
        raise UserError(f"this run goes on from {parent}, which is gone or holds other weights. Put it back.")
    source = config.source = _source(config, folder, moved=settings.init_from != stored["init_from"])
    if source and source != parent and source.exists() and not is_same_model(source, identity["weights"]):
        raise another_run(folder, "the weights of --init_from have changed (if they moved, say where to)")


def _continue(config: RunConfig, folder: Path) -> None:
    flags, kind, parent = config.settings, config.record["kind"], read_record(folder)
    if parent is None or parent["kind"] != kind:
        raise UserError(f"--continue_from {folder}: not the folder of a run of {kind}.py.")
    recipe = config.recipe = from_json(Recipe, parent["settings"])
    checkpoint = config.checkpoint = on_main(healthy_checkpoint, folder, parent["id"], recipe.decay_start)
    if not (checkpoint and step_of(checkpoint)):
        raise UserError(
            f"{folder} has no healthy checkpoint from before its learning rate began to fall, at step "
            f"{recipe.decay_start:,}. Pass --resume, which rolls back by itself, or --init_from {folder}."
        )
    recipe.learning_rate *= read_progress(checkpoint).lr_cut
    is_lora = holds_adapters(checkpoint)
    if flags.init_from and not is_lora:  # with adapters, it names their base's new place
        raise UserError("--continue_from takes the place of --init_from. Leave one of them out.")

    values: dict[str, Any] = {"continue_from": str(checkpoint)}
    other_data = any(getattr(flags, name, ()) for name in ("data", "data_dir"))
    for name, scope in _scopes(flags).items():
        stored = parent["given" if scope == "free" else "settings"]
        earlier = stored.get(name, getattr(type(flags), name, None))
        if scope in ("fixed", "shape") and flags.was_typed(name) and getattr(flags, name) != earlier:
            raise UserError(f"--continue_from cannot change --{name}, which was {earlier}. Leave it out.")
        outdated = other_data and name in ("data_weights", "tokenizer")
        if not (flags.was_typed(name) or scope in ("launch", "length") or outdated):
            values[name] = earlier
    values["total_batch_size"] = _total_batch(flags) or recipe.total_batch_size
    config.settings = _with_stored(flags, values, folder)
    config.source = _source(config, folder, moved=bool(flags.init_from)) if is_lora else checkpoint
    config.record["revision"] = DATA_VERSION if other_data else parent["revision"]
    config.record["identity"] = parent["identity"] | {"parent": weights_fingerprint(checkpoint)}


def finished_model(name: str | None, kind: str | None = None) -> Path:
    """As `find_model`, for building on: a run that has not ended well must be named by its checkpoint."""
    runs = list_runs(kind, finished=None)
    folder = Path(name).expanduser() if name else runs[-1] if runs else None
    if folder and not (folder / "final").exists() and (record := read_record(folder)):
        fault = f"is unfinished. Finish it with: {command(record['kind'], '--resume', '--out_dir', folder)}"
        if record.get("diverged"):
            fault = "has diverged, which --resume will not cure."
        healthy = healthy_checkpoint(folder, record["id"], MAX_STEPS)
        other = f"its last healthy checkpoint, {healthy}, or another model" if healthy else "another model"
        run = folder if name else f"{folder}, the newest run,"
        raise UserError(f"{run} {fault}\nTo go on without that, name {other}.")
    return find_model(name, kind)


def another_run(folder: Path, difference: str) -> UserError:
    return UserError(
        f"{folder} holds a different run: {difference}. Leave them as they were to continue "
        f"it, or choose another --out_dir (with --continue_from {folder} to go on from it)."
    )


def _newest_unfinished(kind: str) -> Path:
    if unfinished := list_runs(kind, finished=False):
        return unfinished[-1]
    if (finished := list_runs(kind, finished=True)) and is_damaged(finished[-1] / "final"):
        return finished[-1]
    for path in (*RUNS.glob("*/settings.json"), *RUNS.glob("*/*/settings.json")):
        read_record(path.parent)  # a damaged one is not listed, and may be the one meant
    raise UserError(
        f"--resume: no unfinished run of {kind}.py under {RUNS}/. Name its folder with --out_dir."
    )


def _source(config: RunConfig, run: Path, moved: bool) -> Path | None:
    """Where a stored run's starting model is now. Once there is a checkpoint, only adapters need it."""
    name, checkpoint = config.settings.init_from, config.checkpoint
    if name is None or moved:
        return find_model(name) if name else None
    source = run / "start" if (run / "start").exists() else Path(name)
    if source.exists() or (checkpoint and not holds_adapters(checkpoint)):
        return source
    found = base_of(checkpoint) if checkpoint else fetch_again(source)
    return found if found.exists() else source


def _scopes(flags: TrainSettings) -> dict[str, str]:
    return {spec.name: spec.metadata.get("scope", "run") for spec in fields(flags) if spec.name != "typed"}


def _with_stored(flags: TrainSettings, values: dict[str, Any], folder: Path) -> Any:
    try:
        return replace(flags, **values)
    except UserError as error:  # the typed flags have passed already
        raise UserError(f"{folder}/settings.json holds a wrong value: {error} Mend the file.") from None


def _total_batch(flags: TrainSettings) -> int | None:
    """--total_batch_size, or what --gradient_accumulation_steps makes of it."""
    if not (flags.gradient_accumulation_steps and flags.batch_size):
        return flags.total_batch_size
    implied = flags.batch_size * flags.gradient_accumulation_steps * (flags.world_size or world_size())
    if flags.total_batch_size not in (None, implied):
        raise UserError(
            f"--total_batch_size is {flags.total_batch_size}, but --batch_size x "
            f"--gradient_accumulation_steps x ranks is {implied}. Leave one of them out."
        )
    return implied
