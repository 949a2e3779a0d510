"""Whether a launch is a new run, a resumed one or a continued one, and what it takes from the disk."""

import uuid
from dataclasses import replace
from pathlib import Path

from cli import UserError, command, launch_time, notice
from corpus.rows import DATA_VERSION
from model import ModelConfig
from runtime.checkpoints import healthy_checkpoint, is_foreign, sound_checkpoints
from runtime.curves import read_metrics
from runtime.progress import read_progress
from runtime.run_config import RunConfig
from runtime.run_folder import RunFolder
from runtime.settings_file import Record, another_run, read_record
from runtime.stored_flags import (
    continued_settings,
    named_data,
    resumed_settings,
    scopes,
    total_batch_size,
    typed_hyperparameters,
)
from saved_models.checksums import is_damaged, verify_checksums
from saved_models.config_json import read_config, read_tokenizer
from saved_models.locate import RUNS, base_of, fetch_again, find_model, list_checkpoints, list_runs, step_of
from saved_models.weights import holds_adapters, is_same_model, weights_fingerprint
from storage import as_json, from_json
from training.distributed import all_gather, on_main, rank
from training.recipe import Recipe
from training.settings import MAX_STEPS, TrainSettings
from training.shapes import ASSUMED_VOCABULARY, DEFAULT_PRESET, preset_shape, shape_flags


def load_config(flags: TrainSettings, kind: str, after: str | None = None) -> RunConfig:
    """The flags over any stored settings, with the shape, tokenizer and recipe where the disk has them.

    Runs go in out/`kind`/. For a script that needs a model, `after` is the kind whose newest run it takes.
    """
    started = launch_time()
    if flags.hours and flags.max_steps:
        raise UserError("--hours takes the place of --max_steps. Leave one of them out.")
    folder = flags.out_dir or (_newest_unfinished(kind) if flags.resume else None)
    finished = folder is not None and on_main(_has_sound_final, folder)
    # Before the record is read, so that no other launch can change it from here on.
    owned = RunFolder(folder) if folder and not (finished or flags.dry_run) else None
    record = read_record(folder) if folder else None
    if folder and record:
        finished = finished or on_main(_has_sound_final, folder)  # the last owner may have just ended
        config = _resumed(flags, kind, folder, record, finished)
    elif flags.resume:
        raise UserError(f"--resume: {folder} holds no run.")
    elif flags.continue_from:
        config = _continued(flags, kind, Path(flags.continue_from).expanduser())
    else:
        config = _new(flags, kind, after)
    config.folder = owned
    config.started = started
    config.source_fingerprint = config.record["identity"]["weights"]

    if config.source:
        if config.lora_rank or not config.checkpoint:  # else the checkpoint holds all the weights
            on_main(lambda: verify_checksums(config.checked_source()))
        config.settings = replace(config.settings, init_from=str(config.source))
    if model := config.checkpoint or config.source:
        config.shape = read_config(model)
        _refuse_another_shape(flags, config.shape, model)
        config.tokenizer = read_tokenizer(model, config.shape)
    elif after:  # a dry run may have no model, and then plans for one of pretrain.py's
        config.shape = preset_shape(flags.preset or DEFAULT_PRESET, flags.vocab_size or ASSUMED_VOCABULARY)
    if model and flags.vocab_size:  # a dry run's
        config.shape = replace(config.shape, vocab_size=flags.vocab_size)
    return config


def _refuse_another_shape(flags: TrainSettings, shape: ModelConfig, model: Path) -> None:
    """A fork's flag reaches the ModelConfig field of its name only in a new model."""
    for name in shape_flags(flags):
        value = getattr(shape, name)
        if flags.was_typed(name) and getattr(flags, name) != value:
            raise UserError(f"{model} brings its own {name}, which is {value}. Leave out --{name}.")


def _new(flags: TrainSettings, kind: str, after: str | None) -> RunConfig:
    if after and flags.preset and not flags.dry_run:
        raise UserError("--preset goes with --dry_run here. A real run takes its shape from --init_from.")
    shaping = [name for name, scope in scopes(flags).items() if scope == "shape" and flags.was_typed(name)]
    if flags.init_from and shaping:
        raise UserError(f"--init_from brings its own shape and weights. Leave out --{', --'.join(shaping)}.")
    source = _starting_model(flags, after)
    fingerprint = weights_fingerprint(source) if source and not flags.dry_run else None
    return RunConfig(
        settings=replace(flags, total_batch_size=total_batch_size(flags)),
        source=source,
        record=_new_record(flags, kind, DATA_VERSION, identity={"weights": fingerprint, "parent": None}),
    )


def _starting_model(flags: TrainSettings, after: str | None) -> Path | None:
    if not (flags.init_from or after):
        return None
    if not flags.dry_run:
        return finished_model(flags.init_from, after)
    # A dry run needs only a shape, so it downloads no weights, and can do without a model.
    if flags.init_from or (list_runs(after, finished=True) and not flags.preset):
        return find_model(flags.init_from, after, download_weights=False)
    return None


def _resumed(flags: TrainSettings, kind: str, folder: Path, record: Record, finished: bool) -> RunConfig:
    if record["kind"] != kind:
        raise UserError(f"{folder} holds a run of {record['kind']}.py. Choose another --out_dir.")
    settings = resumed_settings(flags, folder, record)
    if flags.gradient_accumulation_steps and rank() == 0:
        notice(f"the total batch stays {settings.total_batch_size} sequences, as at the run's first launch")

    identity = record["identity"]
    parent = Path(settings.continue_from) if settings.continue_from else None
    checkpoint = on_main(_checkpoint_to_resume, folder, record["id"], parent, finished) or parent
    if parent and checkpoint == parent and not is_same_model(parent, identity["parent"]):
        raise UserError(f"this run goes on from {parent}, which is gone or holds other weights. Put it back.")

    has_moved = settings.init_from != record["settings"].get("init_from")
    source = _stored_source(settings.init_from, folder, checkpoint, has_moved)
    if source and source != parent and source.exists() and not is_same_model(source, identity["weights"]):
        raise another_run(folder, "the weights of --init_from have changed (if they moved, say where to)")
    return RunConfig(
        settings=settings,
        recipe=from_json(Recipe, record["settings"]),
        source=source,
        checkpoint=checkpoint,
        record=record,
        finished=finished and not flags.dry_run,  # a dry run still gets its plan
    )


def _checkpoint_to_resume(run: Path, run_id: str | None, parent: Path | None, finished: bool) -> Path | None:
    """The newest sound one. Refuses to begin again unasked, or to work among another run's checkpoints."""
    newest = next(sound_checkpoints(run, run_id), None)
    if finished:  # nothing will be trained or written
        return newest
    saved = list_checkpoints(run)
    for checkpoint in saved:
        if is_foreign(checkpoint, run_id):
            raise UserError(f"{checkpoint} is another run's. Move it away, and repeat the command.")

    first_step = step_of(parent) if parent else 0
    if newest and step_of(newest) > first_step:
        return newest
    # At best the checkpoint from before the first update is sound. Going on from that is right only if the
    # run was killed before it could save again. If that one is gone too, any logged update has been lost.
    reached = [step_of(checkpoint) for checkpoint in saved]
    if not newest:
        reached += [line["step"] for line in read_metrics(run)]
    if max(reached, default=0) > first_step:
        raise UserError(
            f"{run} had reached step {max(reached):,}, and every checkpoint since its start is damaged or "
            "gone. Restore one from a copy, or delete its checksums.json if you edited it. "
            f"To train again from the start, remove {run} or choose another --out_dir."
        )
    return newest


def _continued(flags: TrainSettings, kind: str, folder: Path) -> RunConfig:
    parent = read_record(folder)
    if parent is None or parent["kind"] != kind:
        raise UserError(f"--continue_from {folder}: not the folder of a run of {kind}.py.")
    recipe = from_json(Recipe, parent["settings"])
    checkpoint = on_main(healthy_checkpoint, folder, parent["id"], recipe.decay_start)
    if not checkpoint or step_of(checkpoint) == 0:
        raise UserError(
            f"{folder} has no healthy checkpoint from before its learning rate began to fall, at step "
            f"{recipe.decay_start:,}. Pass --resume, which rolls back by itself, or --init_from {folder}."
        )
    is_lora = holds_adapters(checkpoint)
    if flags.init_from and not is_lora:  # with adapters, it names their base's new place
        raise UserError("--continue_from takes the place of --init_from. Leave one of them out.")

    recipe.learning_rate *= read_progress(checkpoint).lr_cut  # as any rollbacks left it
    parent["settings"]["learning_rate"] = recipe.learning_rate
    settings = continued_settings(flags, folder, parent, checkpoint)
    source: Path | None = checkpoint
    if is_lora:
        source = _stored_source(settings.init_from, folder, checkpoint, has_moved=bool(flags.init_from))
    data_version = DATA_VERSION if named_data(flags) else parent["revision"]
    identity = parent["identity"] | {"parent": weights_fingerprint(checkpoint)}
    return RunConfig(
        settings=settings,
        parent_recipe=recipe,
        source=source,
        checkpoint=checkpoint,
        record=_new_record(flags, kind, data_version, identity)
        | {"inherited": typed_hyperparameters(flags, parent)},
    )


def _new_record(flags: TrainSettings, kind: str, data_version: int, identity: Record) -> Record:
    return {
        "id": all_gather(uuid.uuid4().hex)[0],  # rank 0's
        "kind": kind,
        "revision": data_version,
        "given": as_json(flags),
        "inherited": {},
        "identity": identity,
        "launches": [],
    }


def _has_sound_final(folder: Path) -> bool:
    """A damaged one is rebuilt from the checkpoints."""
    is_run = (folder / "settings.json").exists()
    return is_run and (folder / "final").exists() and not is_damaged(folder / "final")


def _stored_source(name: str | None, run: Path, checkpoint: Path | None, has_moved: bool) -> Path | None:
    """Where a stored run's starting model is now."""
    if name is None:
        return None
    if has_moved:
        return find_model(name)
    own_copy = run / "start"  # which a LoRA run keeps of a base that was another run's checkpoint
    source = own_copy if own_copy.exists() else Path(name)
    is_needed = checkpoint is None or holds_adapters(checkpoint)  # any other checkpoint has all the weights
    if source.exists() or not is_needed:
        return source
    # Adapters name their base themselves, and a hub model can be downloaded again.
    found = base_of(checkpoint) if checkpoint else fetch_again(source)
    return found if found.exists() else source  # the error will name the place that was recorded


def finished_model(name: str | None, kind: str | None = None) -> Path:
    """As `find_model`, for building on: a run that has not ended well must be named by its checkpoint."""
    if name:
        folder = Path(name).expanduser()
        _refuse_unfinished(folder, label=str(folder))
    elif runs := list_runs(kind, finished=None):
        _refuse_unfinished(runs[-1], label=f"{runs[-1]}, the newest run,")
    return find_model(name, kind)


def _refuse_unfinished(folder: Path, label: str) -> None:
    record = None if (folder / "final").exists() else read_record(folder)
    if record is None:
        return
    if record.get("diverged"):
        fault = "has diverged, which --resume will not cure."
    else:
        fault = f"is unfinished. Finish it with: {command(record['kind'], '--resume', '--out_dir', folder)}"
    healthy = healthy_checkpoint(folder, record["id"], MAX_STEPS)
    other = f"its last healthy checkpoint, {healthy}, or another model" if healthy else "another model"
    raise UserError(f"{label} {fault}\nTo go on without that, name {other}.")


def _newest_unfinished(kind: str) -> Path:
    if unfinished := list_runs(kind, finished=False):
        return unfinished[-1]
    finished = list_runs(kind, finished=True)
    if finished and is_damaged(finished[-1] / "final"):
        return finished[-1]
    for path in (*RUNS.glob("*/settings.json"), *RUNS.glob("*/*/settings.json")):
        read_record(path.parent)  # which refuses a damaged one: that is not listed, and may be the one meant
    raise UserError(
        f"--resume: no unfinished run of {kind}.py under {RUNS}/. Name its folder with --out_dir."
    )
