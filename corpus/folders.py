"""Folders that are whole or absent, and the meta.json that describes one."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cli import UserError

FORMAT_VERSION = 1


def build_once(folder: Path, build: Callable[[Path], dict[str, Any]]) -> bool:
    """Unless `folder` is finished, have `build` fill it and return its meta. Say whether it was built.

    Of several processes one builds, and the others wait for it.
    """
    if (folder / "meta.json").exists():
        return False
    target = folder.resolve()
    if os.path.ismount(target):
        raise UserError(f"{folder} is a mount point, which cannot be replaced. Name a new folder inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial, lock = (target.with_name(f".{target.name}.{ending}") for ending in ("partial", "lock"))
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        built = not (target / "meta.json").exists()
        if built:
            if target.exists() and any(target.iterdir()):
                raise UserError(f"{folder} holds other files, and is left as it is. Choose another folder.")
            shutil.rmtree(partial, ignore_errors=True)  # left by a killed job
            partial.mkdir()
            try:
                meta = {"format_version": FORMAT_VERSION} | build(partial)
                (partial / "meta.json").write_text(json.dumps(meta, indent=1) + "\n", encoding="utf-8")
                for path in partial.iterdir():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        lock.unlink(missing_ok=True)  # safe only now: whoever locks a new file finds the folder finished
    return built


def read_meta(folder: Path, *needed: str) -> dict[str, Any]:
    path = folder / "meta.json"
    try:
        meta = json.loads(path.read_text(encoding="utf-8"))
        if meta["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {meta['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade crialm."
            )
        return meta | {name: meta[name] for name in needed}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not ours ({error!r}). Make the folder again.") from None
