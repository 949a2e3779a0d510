"""A run's config: what a new, resumed or continued run takes from the disk, and then from its data."""

import math
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cli import UserError, command, launch_time, notice
from corpus.mixing import Mix, Place, places_after
from corpus.rows import DATA_VERSION, Data
from runtime.checkpoints import healthy_checkpoint, read_progress, sound_checkpoints
from runtime.older_formats import older_places
from runtime.run_folder import refuse_if_live
from runtime.settings_file import Record, read_record, recipe_of
from training.config import RunConfig
from training.distributed import all_gather, on_main, rank, world_size
from training.hardware import target_hardware, tokens_per_second
from training.locate import RUNS, base_of, fetch_again, find_model, list_runs, run_folder_of, step_of
from training.model_config import read_config, read_tokenizer
from training.recipe import continued_recipe, layer_parameters
from training.settings import MAX_STEPS, TrainSettings, as_json
from training.validation import validated_indices
from training.weights import holds_adapters, is_damaged, is_same_model, verify_checksums, weights_fingerprint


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

    config.record, config.recipe, parent = record, recipe_of(record), config.parent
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
    recipe = config.recipe = recipe_of(parent)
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
        f"it, or choose another --out_dir (with --init_from {folder} to build on its weights)."
    )


def _newest_unfinished(kind: str) -> Path:
    if unfinished := list_runs(kind, finished=False):
        return unfinished[-1]
    if (finished := list_runs(kind, finished=True)) and is_damaged(finished[-1] / "final"):
        return finished[-1]
    for path in (*RUNS.glob("*/settings.json"), *RUNS.glob("*/*/settings.json")):
        read_record(path.parent)  # a damaged one is not listed, and may be the one meant
    raise UserError(f"--resume: no unfinished run under {RUNS}/. Name its folder with --out_dir.")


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
    except TypeError as error:
        raise UserError(f"{folder}/settings.json has a value of the wrong type ({error}). Mend it.") from None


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


def decide(config: RunConfig, data: Data) -> None:
    """Once the script has given `config` its shape, recipe and tokenizer. The result is settings.json."""
    length, record, mix, lines = config.recipe.max_seq_len, config.record, data.train, data.summary
    context = max(length, config.shape.max_position_embeddings)
    config.shape = replace(config.shape, max_position_embeddings=context)
    config.sequences_per_row = max(1, data.train[0].inputs.size // length)
    if config.source and not config.parent:
        lines.append(f"starting from {config.source}")
    if record["launches"]:
        _check_same_run(config, data)
        if isinstance(mix, Mix):
            mix.go_on_from([Place(*place) for place in record["identity"].get("sources", ())])
    elif config.checkpoint:
        position = _take_up_data(config, data, read_progress(config.checkpoint).position)
        record["first_position"], config.recipe = position, continued_recipe(config, data, position)
        place = "its place in the data" if position else "its place in any of this data that it has read"
        lines.append(f"continuing from {config.checkpoint}, with its optimizer state and {place}")

    identity = record["identity"]
    identity |= {"model": as_json(config.shape), "data": data.fingerprint, "files": data.files_fingerprint}
    if isinstance(mix, Mix):
        identity["sources"] = mix.places
    config.settings = replace(config.settings, **_intervals(config, data))
    config.finished = _is_finished(config)
    lines += _advice(config, data)


def _check_same_run(config: RunConfig, data: Data) -> None:
    before, shape = config.record["identity"], as_json(config.shape)
    if shape != shape | before["model"]:  # a field added since is no difference
        raise another_run(config.settings.out_dir, "the model's shape has changed")
    if data.fingerprint != before["data"]:
        if not data.files_fingerprint or before["files"] not in (None, data.files_fingerprint):
            raise another_run(config.settings.out_dir, "the data that it trains on has changed")
        data.summary.append("warning: the data now reads differently from when this run began; it goes on")


def _take_up_data(config: RunConfig, data: Data, position: int) -> int:
    """Set each source to the place that the parent had reached, and return the position to begin at."""
    parent, mix = config.record["identity"], data.train
    unchanged = parent["data"] == data.fingerprint
    if isinstance(mix, Mix):
        places = [Place(*place) for place in parent.get("sources", ())]
        places = places or older_places(parent, config.settings.seed, mix, unchanged)
        unchanged &= [place.weight for place in places] == [place.weight for place in mix.places]
        mix.go_on_from(places if unchanged else places_after(places, position))
    return position if unchanged else 0


def _intervals(config: RunConfig, data: Data) -> dict[str, int]:
    """Chosen by arithmetic and recorded, so that where a rollback lands does not depend on the clock."""
    settings, recipe = config.settings, config.recipe
    usual = 250
    if target_hardware(settings).device.type == "cuda":  # five minutes, so that stops take little of the time
        speed = tokens_per_second(settings, config.shape, recipe.max_seq_len)
        usual = max(usual, 50 * round(300 * speed / config.update_tokens / 50))
    # A short run is validated ten times, or as few as two if that would take a tenth of its time.
    held_out = sum(len(validated_indices(rows, recipe.max_seq_len)) for rows in data.validation.values())
    count = min(10, max(2, 0.3 * recipe.max_steps * recipe.total_batch_size // max(1, held_out)))
    return {
        "eval_interval": settings.eval_interval or min(usual, max(10, math.ceil(recipe.max_steps / count))),
        "save_interval": settings.save_interval or usual,
    }


def _is_finished(config: RunConfig) -> bool:
    """If so, says how to go on from it. A dry run still gets its plan, and a damaged final/ is rebuilt."""
    folder = config.settings.out_dir
    if config.settings.dry_run or not (config.record["launches"] and (folder / "final").exists()):
        return False
    if on_main(lambda: is_damaged(folder / "final")):
        return False
    if rank() == 0:
        print(
            f"{folder} is finished, and was left as it is. To train further, pass --continue_from {folder} "
            f"with a new length, or --init_from {folder} to fine-tune it, and another --out_dir."
        )
    return True


def _advice(config: RunConfig, data: Data) -> Iterator[str]:
    recipe, total = config.recipe, config.recipe.total_batch_size
    if total >= 4096 and config.settings.was_typed("total_batch_size") and rank() == 0:
        notice(
            f"warning: --total_batch_size counts sequences, so each update takes {config.update_tokens:,} "
            f"tokens. If you meant {total:,} tokens, "
            f"pass --total_batch_size {max(1, total // recipe.max_seq_len)}."
        )
    if data.is_assumed:
        yield f"no data was read; this plan assumes {recipe.max_steps * config.update_tokens:,} tokens"
        return
    if recipe.most_steps and recipe.max_steps >= recipe.most_steps:
        yield "--hours: the text may run out sooner. More text, or more --epochs, would use the time"
    if isinstance(data.train, Mix):
        end = config.record.get("first_position", 0) + (recipe.max_steps - config.first_step) * total
        for name, times in data.train.repeats(end).items():
            yield f"{name} will be read {times:.2f} times"
    parameters, tokens = layer_parameters(config.shape), len(data.train) * recipe.max_seq_len
    if config.source is None and not data.is_sample and tokens < parameters:
        yield (
            f"warning: too little text for this model: {tokens:,} tokens for about {parameters:,} weights in "
            "its layers, where 20 for each would use them well. Bring more text, or use a smaller model"
        )
    if config.source and not config.checkpoint:
        with suppress(UserError, OSError):
            earlier = read_record(folder := run_folder_of(config.source))
            if earlier and earlier["identity"]["data"] == data.fingerprint:
                yield (
                    f"warning: {folder} was trained on this very data, which --init_from reads from the "
                    f"start, at the learning rate for fine-tuning. To go on, use --continue_from {folder}"
                )
