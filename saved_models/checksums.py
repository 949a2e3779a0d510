"""checksums.json, which tells whether a folder's files are as they were saved."""

import zlib
from pathlib import Path

from cli import UserError, shell_line
from saved_models.locate import list_checkpoints
from saved_models.probe import PROBE
from saved_models.weights import checked_base, holds_adapters, read_weights
from storage import read_blocks, read_json, write_json

_CHECKSUMS = "checksums.json"
_ONLY_FOR_RESUMING = ("optimizer", "training", "run")


def _checksum(path: Path) -> int | None:
    if not path.is_file():
        return None
    total = 0
    for block in read_blocks(path):
        total = zlib.crc32(block, total)
    return total


def write_checksums(folder: Path) -> None:
    files = [path for path in sorted(folder.iterdir()) if path.name != _CHECKSUMS]
    write_json(folder / _CHECKSUMS, {path.name: _checksum(path) for path in files})


def changed_files(folder: Path, skip: tuple[str, ...] = ()) -> list[str]:
    """`skip` gives the starts of names that do not matter."""
    sums = read_json(folder / _CHECKSUMS)
    if not (folder / PROBE).exists():  # deleting it is how to train a model on with other code
        skip += (PROBE,)
    checked = [name for name in sums if not name.startswith(skip)]
    return [name for name in checked if _checksum(folder / name) != sums[name]]


def is_damaged(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUMS).exists() and bool(changed_files(folder))
    except UserError:  # the list of checksums itself
        return True


def verify_checksums(folder: Path) -> None:
    """Refuse a model of ours whose files are not as they were saved. Other folders have no checksums."""
    if (folder / _CHECKSUMS).exists() and (changed := changed_files(folder, skip=_ONLY_FOR_RESUMING)):
        cause = f"{folder / changed[0]} is damaged, missing or edited: it does not match its checksum."
        try:
            for _ in read_weights(folder):
                pass
        except UserError as error:  # which can say more
            cause = str(error)
        if folder.name == "final" and (checkpoints := list_checkpoints(folder.parent)):
            flags = shell_line("--resume", "--out_dir", folder.parent)
            cause += f" To rebuild final/ from {checkpoints[-1]}, run its script with: {flags}."
        raise UserError(f"{cause} If {changed[0]} was edited on purpose, delete {folder / _CHECKSUMS}.")
    if holds_adapters(folder):
        verify_checksums(checked_base(folder))
