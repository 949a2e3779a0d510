"""A run's folder, which one launch at a time may own."""

import itertools
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cli import UserError
from saved_models.locate import RUNS
from storage import remove_folder
from training.distributed import hold_until_exit, on_main, rank

_NOT_TO_OVERWRITE = [
    "final",
    "checkpoints",
    "start",
    "reference",
    "train.log",
    "metrics.jsonl",
    "loss.png",
    "config.json",
]


class RunFolder:
    """Made and locked at once, and held until the script's `process_group` ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mark = path / f".owner-{uuid.uuid4().hex}"  # an empty file, which even a full disk may take
        on_main(lambda: hold_until_exit(self._owned()))

    def check(self) -> None:
        """That the folder is still ours: a lock is lost with its folder. Only rank 0 can tell."""
        if rank() == 0 and not self._mark.exists():
            raise UserError(
                f"{self.path} was moved, deleted or taken by another run, so this one stops, and writes no "
                "more. If it was moved, continue it there with --resume --out_dir."
            )

    @contextmanager
    def _owned(self) -> Iterator[None]:
        found = [name for name in _NOT_TO_OVERWRITE if (self.path / name).exists()]
        if found and not (self.path / "settings.json").exists():
            raise UserError(
                f"{self.path} holds {found[0]} but is not a run of ours. Choose another --out_dir."
            )
        with _made(self.path), _locked(self.path):
            for stale in self.path.glob(".owner-*"):  # of a killed launch, or copied along with the folder
                stale.unlink()
            self._mark.touch()
            try:
                yield
            finally:
                self._let_go()

    def _let_go(self) -> None:
        with suppress(OSError):  # the folder may be gone, and with it our mark
            self._mark.unlink()
            if not (self.path / "settings.json").exists():  # it never became a run
                (self.path / ".lock").unlink()


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """What this makes is removed again if it is still empty, as after a mistyped flag."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    made = folder.stat()
    try:
        yield
    finally:
        with suppress(OSError):
            if os.path.samestat(made, folder.stat()):  # and not another that has taken its name
                for path in missing:
                    path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"{folder} is in use by a live run. Stop it, or choose another --out_dir.") from None
    with held:
        yield


def new_folder(kind: str) -> Path:
    """Under out/, named for the time, and numbered if another launch has taken that second."""
    now = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = RUNS / kind / (now if number == 1 else f"{now}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def remove_run(folder: Path) -> None:
    """What a first launch has written. The record goes last: killed midway, the folder is still a run's."""
    for pattern in (*_NOT_TO_OVERWRITE, "code_*.diff", "earlier_metrics.jsonl", "settings.json"):
        for path in list(folder.glob(pattern)):
            if path.is_dir():
                remove_folder(path)
            else:
                path.unlink()
