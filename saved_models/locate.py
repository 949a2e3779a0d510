"""From what a user typed, or left out, to a run folder or a model folder."""

import re
from contextlib import suppress
from pathlib import Path

from cli import UserError, command, import_extra, notice
from storage import read_json

RUNS = Path("out")
_HUB_FILES = ["*.json", "*.jinja", "tokenizer.model"]  # with safetensors: data only, never code or pickles
_HUB_COPIES = ["*/*", "consolidated*"]  # the weights again: a trainer's checkpoints, or Meta's layout


def list_runs(kind: str | None, finished: bool | None) -> list[Path]:
    """The runs of one script, or of any (None), under out/, the most recently active last.

    A run that was given up as diverged is neither finished nor worth resuming, and is listed only by None.
    """
    runs = []
    for record in (*RUNS.glob("*/settings.json"), *RUNS.glob("*/*/settings.json")):
        final = record.with_name("final")
        with suppress(UserError):  # one damaged run must not hide the others
            stored = read_json(record, "kind")
            is_finished = None if stored.get("diverged") else final.exists()
            if finished in (None, is_finished) and kind in (None, stored["kind"]):
                last_written = final if is_finished else record
                runs.append((last_written.stat().st_mtime_ns, record.parent))
    return [folder for _, folder in sorted(runs)]


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    paths = (run / "checkpoints").glob("step_*")
    checkpoints = [path for path in paths if re.fullmatch(r"step_\d+", path.name)]
    return sorted(checkpoints, key=step_of)


def run_folder_of(model: Path) -> Path:
    """Of a checkpoint, or of final/."""
    return model.parents[1] if model.parent.name == "checkpoints" else model.parent


def where_its_code_is(model: Path) -> str:
    """A sentence on how to get back the code that saved a model."""
    run = run_folder_of(model.resolve())
    with suppress(UserError, OSError, LookupError):  # it may have no run, or one that recorded no code
        launch = read_json(run / "settings.json")["launches"][-1]
        diff = run / f"code_{launch['code']}.diff"
        if commit := launch["git_commit"]:
            then = f" with this applied: {diff}" if diff.exists() else ""
            return f"Its code is commit {commit[:12]}{then}."
    return "Open it with the model.py that it was made for."


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def find_model(name: str | None, kind: str | None = None, download_weights: bool = True) -> Path:
    """The folder with the weights of a run, a checkpoint or a hub model; by default the newest run's."""
    if name is None:
        runs = list_runs(kind, finished=True)
        if not runs:
            raise UserError(
                f"no finished run under {RUNS}/. Run {command(kind or 'pretrain')} first, or name a model "
                "(--init_from in the trainers, --model elsewhere)."
            )
        notice(f"using the newest finished run, {runs[-1]}")
        return runs[-1] / "final"
    folder = Path(name).expanduser()
    if (folder / "config.json").exists():
        return folder
    if (folder / "final").exists():
        return folder / "final"
    if checkpoints := list_checkpoints(folder):
        notice(f"{folder} is unfinished; using {checkpoints[-1]}")
        return checkpoints[-1]
    if folder.exists():
        raise UserError(f"{folder} holds no model. Name a run folder, a checkpoint or a Hugging Face folder.")
    looks_like_a_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name))
    may_be_a_mistyped_path = folder.parent.exists() or folder.parent == RUNS  # not to be sent to the hub
    if may_be_a_mistyped_path or not looks_like_a_hub_name:
        raise UserError(f"{folder}: no such folder.")
    return _download(name, None, download_weights)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    download = import_extra("huggingface_hub", "hub").snapshot_download
    wanted = [*_HUB_FILES, "*.safetensors"] if weights else _HUB_FILES
    try:
        return Path(download(name, revision=revision, allow_patterns=wanted, ignore_patterns=_HUB_COPIES))
    except Exception as error:  # the hub's errors have no common base
        raise UserError(f"{name} is not a folder, and the hub did not give it: {error}") from error


def hub_origin(folder: Path) -> dict[str, str]:
    """The name and revision of a model in the hub's cache, which its path spells."""
    found = re.search(r"models--(.+?)--([^/]+)/snapshots/(\w+)$", folder.as_posix())
    return {"hub_name": f"{found[1]}/{found[2]}", "revision": found[3]} if found else {}


def fetch_again(folder: Path) -> Path:
    """`folder` or, for a hub model that is not there, the same revision from the cache or the hub."""
    with suppress(UserError):  # the caller says what is gone
        if not folder.exists() and (origin := hub_origin(folder)):
            return _download(origin["hub_name"], origin["revision"], weights=True)
    return folder


def base_of(checkpoint: Path) -> Path:
    """Where a LoRA checkpoint says that its base model is."""
    relative = read_json(checkpoint / "lora.json", "base")["base"]
    return fetch_again((checkpoint / relative).resolve())


def find_tokenizer(name: str) -> Path:
    """What `load_tokenizer` opens, for a tokenizer's file or folder, or for any name of a model."""
    path = Path(name).expanduser()
    holds_a_tokenizer = (path / "tokenizer.model").exists() or (path / "tokenizer.json").exists()
    if path.is_file() or holds_a_tokenizer:
        return path
    return find_model(name, download_weights=False)
