"""settings.json: the record of what a run is, and of each launch of it with the code that it ran."""

import glob
import hashlib
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from cli import UserError, shell_line
from runtime.older_formats import upgraded_record
from saved_models.locate import RUNS, list_checkpoints
from storage import FORMAT_VERSION, NewerFormatError, read_json
from training.config import Plan, Recipe, RunConfig
from training.recipe import warmup_stable_decay
from training.settings import as_json, from_json

Record = dict[str, Any]
_PATHS = {"data_dir", "data", "val_data", "tokenizer", "init_from", "continue_from"}  # among the settings
_SOURCE_TREE = Path(__file__).resolve().parent.parent


def record_of(config: RunConfig) -> Record:
    settings = as_json(config.settings) | as_json(config.recipe)
    return {"format_version": FORMAT_VERSION, **config.record, "settings": settings}


def read_record(folder: Path) -> Record | None:
    """In today's format, with its paths as seen from here. None if the folder holds no run."""
    if not (path := folder / "settings.json").exists():
        return None
    try:
        record = upgraded_record(folder, read_json(path, "kind", "settings", "given", "identity", "launches"))
        recipe = from_json(Recipe, record["settings"])
        warmup_stable_decay(0, recipe)  # raises unless its values are numbers
        record["settings"] |= as_json(recipe) | {"beta1": recipe.momentum} | _paths_from_here(folder, record)
        return record
    except NewerFormatError:
        raise
    except (UserError, TypeError, ValueError, KeyError, AttributeError):
        copies = [copy for step in list_checkpoints(folder) for copy in step.glob("run.json")]
        way_out = f"Copy {copies[-1]} over it, and resume" if copies else "Choose another --out_dir"
        raise UserError(f"{path} is damaged or not ours. {way_out}.") from None


def _paths_from_here(folder: Path, record: Record) -> dict[str, Any]:
    """Recorded paths start from the last launch's directory, which may have moved along with the run."""
    folder, settings = folder.resolve(), record["settings"]
    out_dir = Path(settings.get("out_dir") or RUNS / record["kind"] / folder.name)
    origins = [] if out_dir.is_absolute() else [one for one in folder.parents if one / out_dir == folder]
    origins += [Path(launch["directory"]) for launch in record["launches"][-1:] if "directory" in launch]
    origins.sort(key=lambda origin: origin != Path.cwd())  # in case the other has a file of the same name

    def from_here(value: Any) -> Any:
        if isinstance(value, list):
            return [from_here(item) for item in value]
        for origin in origins if value else ():
            if (origin / value).exists() or glob.glob(value, root_dir=origin, recursive=True):
                return value if origin == Path.cwd() else str(origin / value)
        return value

    return {name: from_here(settings[name]) for name in _PATHS & settings.keys()}


def this_launch(config: RunConfig, plan: Plan) -> tuple[Record, bytes]:
    """Its entry in the record, and the diff that gives its code from the commit. `git apply` takes that."""
    files = _imported_files()
    script = Path(getattr(sys.modules.get(type(config.settings).__module__), "__file__", None) or "")
    code = hashlib.sha256(b"".join(path.read_bytes() for path in (*files, script) if path.is_file()))
    commit, diff = _git("rev-parse", "--verify", "-q", "HEAD").decode().strip(), b""
    if commit and (names := [path.relative_to(_SOURCE_TREE).as_posix() for path in files]):
        command = ["diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/"]
        diff = _git(*command, "HEAD", "--", *names)
        for new in _git("ls-files", "-z", "--others", "--exclude-standard", "--", *names).split(b"\0")[:-1]:
            diff += _git(*command, "--no-index", "--", "/dev/null", new.decode())
    packages = {name: metadata.version(name) for name in ("torch", "numpy", "sentencepiece", "safetensors")}
    launch = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": shell_line(*sys.argv),
        "directory": str(Path.cwd()),
        "gpu": torch.cuda.get_device_name(plan.device) if plan.device.type == "cuda" else None,
        "ranks": plan.ranks,
        "versions": {"python": platform.python_version()} | packages,
        "git_commit": commit or None,
        "git_modified": bool(diff) if commit else None,
        "code": code.hexdigest()[:8],
    }
    return launch, diff


def _imported_files() -> list[Path]:
    """Those of the source tree, and not of a virtual environment in it. Other files may hold secrets."""
    names = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    paths = {Path(name).resolve() for name in names if name and "site-packages" not in name}
    return sorted(path for path in paths if path.is_relative_to(_SOURCE_TREE) and path.suffix == ".py")


def _git(*arguments: str) -> bytes:
    """Of the source tree itself, never of a repository that an installed copy happens to lie in."""
    git = ["git", "--no-optional-locks", "-C", str(_SOURCE_TREE), "--git-dir", ".git", "--work-tree", "."]
    try:
        return subprocess.run([*git, *arguments], capture_output=True).stdout
    except OSError:
        return b""
