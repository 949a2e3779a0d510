"""A run's folder, which one process at a time may write in."""

import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cli import UserError
from saved_models.locate import RUNS
from storage import remove_folder
from training.distributed import on_main, rank

_NOT_TO_OVERWRITE = "final checkpoints start reference train.log metrics.jsonl loss.png config.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._mark = uuid.uuid4().bytes
        on_main(lambda: (path / ".owner").write_bytes(self._mark))

    def check(self) -> None:
        """That the folder is still ours: a lock is lost with its folder. Only rank 0 can tell."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if rank() > 0 or (self.path / ".owner").read_bytes() == self._mark:
                return
        raise UserError(
            f"{self.path} was moved, deleted or taken by another run, so this one stops, and writes no more. "
            "If it was moved, continue it there with --resume --out_dir."
        )


@contextmanager
def hold_folder(out_dir: Path | None, kind: str) -> Iterator[RunFolder]:
    """Make the folder, a new one under out/ if none is named, and lock it."""
    path = on_main(lambda: _adopt(out_dir) if out_dir else _new_folder(RUNS / kind))
    with ExitStack() as stack:
        on_main(lambda: stack.enter_context(_locked(path)))
        yield RunFolder(path)


def refuse_if_live(folder: Path) -> None:
    """Before the slow part of starting up."""
    if not (folder / "final").exists():
        with _locked(folder):
            pass


def _new_folder(parent: Path) -> Path:
    """Named for the time, and numbered if another launch has taken that second."""
    now = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = parent / (now if number == 1 else f"{now}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def _adopt(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    found = [name for name in _NOT_TO_OVERWRITE.split() if (folder / name).exists()]
    if found and not (folder / "settings.json").exists():
        raise UserError(f"{folder} holds {found[0]} but is not a run of ours. Choose another --out_dir.")
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"{folder} is in use by a live run. Stop it, or choose another --out_dir.") from None
    with held:
        yield


def remove_run(folder: Path) -> None:
    """What a first launch has written. The record goes last: killed midway, the folder is still a run's."""
    for pattern in (*_NOT_TO_OVERWRITE.split(), "code_*.diff", "earlier_metrics.jsonl", "settings.json"):
        for path in folder.glob(pattern):
            if path.is_dir():
                remove_folder(path)
            else:
                path.unlink()
