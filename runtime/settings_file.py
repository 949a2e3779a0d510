"""Reading settings.json, the record of what a run is. docs/formats.md lists its fields."""

import glob
from pathlib import Path
from typing import Any

from cli import UserError
from runtime.older_formats import upgraded_record
from saved_models.locate import RUNS, list_checkpoints
from storage import NewerFormatError, from_json, read_json
from training.recipe import Recipe, warmup_stable_decay

Record = dict[str, Any]
_PATHS = {"data_dir", "data", "val_data", "tokenizer", "init_from", "continue_from"}  # among the settings


def read_record(folder: Path) -> Record | None:
    """In today's format, with its paths as seen from here. None if the folder holds no run."""
    path = folder / "settings.json"
    if not path.exists():
        return None
    try:
        record = upgraded_record(folder, read_json(path, "kind", "settings", "given", "identity", "launches"))
        warmup_stable_decay(0, from_json(Recipe, record["settings"]))  # raises unless its values are numbers
        record["settings"] |= _paths_from_here(folder, record)
        return record
    except NewerFormatError:
        raise
    except (UserError, TypeError, ValueError, KeyError, AttributeError):
        copies = [copy for step in list_checkpoints(folder) for copy in step.glob("run.json")]
        way_out = f"Copy {copies[-1]} over it, and resume" if copies else "Choose another --out_dir"
        raise UserError(f"{path} is damaged or not ours. {way_out}.") from None


def another_run(folder: Path, difference: str) -> UserError:
    return UserError(
        f"{folder} holds a different run: {difference}. Undo that change to continue "
        f"it, or choose another --out_dir (with --continue_from {folder} to go on from it)."
    )


def _paths_from_here(folder: Path, record: Record) -> dict[str, Any]:
    """Recorded paths start from the last launch's working directory, and this one's may be another."""
    directories = _launch_directories(folder.resolve(), record)

    def from_here(value: Any) -> Any:
        if not value:
            return value
        if isinstance(value, list):
            return [from_here(item) for item in value]
        for directory in directories:
            if (directory / value).exists() or glob.glob(value, root_dir=directory, recursive=True):
                return value if directory == Path.cwd() else str(directory / value)
        return value

    settings = record["settings"]
    return {name: from_here(settings[name]) for name in _PATHS & settings.keys()}


def _launch_directories(folder: Path, record: Record) -> list[Path]:
    """Where the last launch's working directory may be now: moved along with the run, or where it was."""
    out_dir = Path(record["settings"].get("out_dir") or RUNS / record["kind"] / folder.name)
    directories = []
    if not out_dir.is_absolute():
        directories += [parent for parent in folder.parents if parent / out_dir == folder]
    directories += [Path(launch["directory"]) for launch in record["launches"][-1:] if "directory" in launch]
    # This launch's own comes first, in case the other has a file of the same name.
    return sorted(directories, key=lambda directory: directory != Path.cwd())
