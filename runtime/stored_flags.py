"""A later launch's flags, set against the recorded ones. training/settings.py explains the scopes."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cli import UserError
from runtime.settings_file import Record, another_run
from storage import as_json
from training.distributed import world_size
from training.settings import TrainSettings

_CHOSEN_BY_THE_RUN = ("total_batch_size", "init_from")  # left out, these have no default but the run's


def scopes(flags: TrainSettings) -> dict[str, str]:
    return {spec.name: spec.metadata.get("scope", "run") for spec in fields(flags) if spec.name != "typed"}


def resumed_settings(flags: TrainSettings, folder: Path, record: Record) -> Any:
    """The run's own settings, but for what may change. Refuses flags that ask for another run."""
    as_typed = _recorded_flags(flags, record["given"], folder)  # at the first launch
    stored = _recorded_flags(flags, record["settings"], folder)  # with what the run chose for those left out
    now = as_json(flags)

    recalled: dict[str, Any] = {"out_dir": folder}
    differences = []
    for name, scope in scopes(flags).items():
        # Without --resume, the command must be the run's own: leaving a flag out asks for its default.
        left_to_the_run = not flags.was_typed(name) and (flags.resume or name in _CHOSEN_BY_THE_RUN)
        is_unchanged = left_to_the_run or now[name] in (as_typed[name], stored[name])
        if scope == "launch":
            pass
        elif scope == "free":
            if left_to_the_run or now[name] is None:
                recalled[name] = stored[name]
        elif is_unchanged:
            recalled[name] = stored[name]
        elif scope == "path":
            pass  # it may have moved, and its content is compared later
        else:
            value = "left out" if now[name] is None else now[name]
            differences.append(f"--{name} was {stored[name]}, now {value}")
    if differences:
        raise another_run(folder, "; ".join(differences))
    return replace(flags, **recalled)


def continued_settings(flags: TrainSettings, folder: Path, parent: Record, checkpoint: Path) -> Any:
    """The flags of a run that goes on from `checkpoint`, with what it inherits from the run in `folder`."""
    as_typed = _recorded_flags(flags, parent["given"], folder)
    stored = _recorded_flags(flags, parent["settings"], folder)
    typed_before = typed_hyperparameters(flags, parent)
    inherited: dict[str, Any] = {"continue_from": str(checkpoint)}
    for name, scope in scopes(flags).items():
        # What the parent chose for a free flag, such as an interval, suited its own length.
        earlier = as_typed[name] if scope == "free" else stored[name]
        if flags.was_typed(name):
            if scope in ("fixed", "shape") and getattr(flags, name) != earlier:
                raise UserError(f"--continue_from cannot change --{name}, which was {earlier}. Leave it out.")
        elif scope == "recipe":
            inherited[name] = typed_before.get(name)
        elif scope not in ("launch", "length"):
            inherited[name] = earlier

    # The batch is chosen again for a new amount of data to read. --max_steps counts updates of the old size.
    reads_another_amount = flags.hours or flags.epochs or named_data(flags)
    if flags.max_steps or not reads_another_amount:
        old_batch = stored["total_batch_size"]
    else:
        old_batch = typed_before.get("total_batch_size")  # None leaves it to the recipe
    inherited["total_batch_size"] = total_batch_size(flags) or old_batch

    if named_data(flags):
        inherited.pop("tokenizer", None)  # that was for the parent's files
        if "data_weights" in inherited:
            inherited["data_weights"] = _weights_by_name(named_data(flags), stored)
    has_other_chats = as_json(flags).get("data") not in (None, [], stored.get("data"))
    if has_other_chats and "max_seq_len" not in typed_before:
        inherited.pop("max_seq_len", None)  # that was chosen to hold the parent's conversations
    return replace(flags, **inherited)


def typed_hyperparameters(flags: TrainSettings, record: Record) -> dict[str, Any]:
    """The values of those that were typed, for this stored run or for any that it continues."""
    given = record["given"]
    typed = {name for name, value in (*record["inherited"].items(), *given.items()) if value is not None}
    if given.get("gradient_accumulation_steps"):
        typed.add("total_batch_size")
    chosen_again = [
        name for name, scope in scopes(flags).items() if scope == "recipe" or name == "max_seq_len"
    ]
    return {name: record["settings"][name] for name in chosen_again if name in typed}


def _weights_by_name(sources: tuple[str, ...], stored: dict[str, Any]) -> tuple[float, ...]:
    """Those that the parent's `stored` flags gave to these sources."""
    if not stored["data_weights"] or len(sources) == 1:
        return ()
    earlier = [Path(name).resolve() for name in stored.get("data_dir") or stored.get("data") or ()]
    weights = dict(zip(earlier, stored["data_weights"], strict=False))
    for name in sources:
        if Path(name).resolve() not in weights:
            were = " ".join(f"{weight:g}" for weight in stored["data_weights"])
            raise UserError(
                f"the run that this continues had --data_weights {were}, and no weight for {name}. "
                f"Give --data_weights, with {len(sources)} numbers."
            )
    return tuple(weights[Path(name).resolve()] for name in sources)


def named_data(flags: TrainSettings) -> tuple[str, ...]:
    """The entries of the script's flag for data."""
    return getattr(flags, "data_dir", None) or getattr(flags, "data", ())


def total_batch_size(flags: TrainSettings) -> int | None:
    """--total_batch_size, or what --gradient_accumulation_steps makes of it."""
    if not (flags.gradient_accumulation_steps and flags.batch_size):
        return flags.total_batch_size
    ranks = flags.world_size or world_size()
    implied = flags.batch_size * flags.gradient_accumulation_steps * ranks
    if flags.total_batch_size not in (None, implied):
        raise UserError(
            f"--total_batch_size is {flags.total_batch_size}, but --batch_size x "
            f"--gradient_accumulation_steps x ranks is {implied}. Leave one of them out."
        )
    return implied


def _recorded_flags(flags: TrainSettings, recorded: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Checked as typed flags are. One that is newer than the run has its default."""
    recalled = {
        name: recorded[name]
        for name, scope in scopes(flags).items()
        if name in recorded and scope != "launch"
    }
    try:
        return as_json(type(flags)(**recalled))
    except UserError as error:
        raise UserError(f"{folder}/settings.json holds a wrong value: {error} Mend the file.") from None
