"""What all stored things share: a format version, and writing that survives a kill or a power cut."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from cli import UserError

FORMAT_VERSION = 1  # of data folders, tokenizers, checkpoints and run folders
_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4)  # seconds


class NewerFormatError(UserError):
    """Written by a later release, which is not the same as damaged."""


def _flush(path: Path) -> None:
    """Windows flushes only what is open for writing, and so no folder. Its text mode would cut off a 0x1A."""
    flags = os.O_RDONLY if path.is_dir() else os.O_RDWR | getattr(os, "O_BINARY", 0)
    with suppress(PermissionError):
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _rename_with_retries(rename: Callable[[Path], Path], target: Path) -> Path:
    """Windows refuses to rename while another program, such as a virus scanner, has a file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return rename(target)
        time.sleep(pause)
    return rename(target)


def publish(scratch: Path, target: Path) -> None:
    """Give a file or a folder its name, once all of it is on the disk."""
    for path in (*scratch.glob("*"), scratch):
        _flush(path)
    rename = scratch.rename if scratch.is_dir() else scratch.replace  # only a file may take another's place
    _rename_with_retries(rename, target)
    _flush(target.parent)


def _scratch(path: Path) -> Path:
    """A free, hidden name beside `path`."""
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    return scratch


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder to fill, which becomes `folder` only once all of it is on the disk."""
    scratch = _scratch(folder)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        with suppress(FileNotFoundError):
            folder.rmdir()  # only if it is empty; Windows would not rename onto it
        publish(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a folder under its old name."""
    hidden = _rename_with_retries(folder.rename, _scratch(folder))
    shutil.rmtree(hidden, ignore_errors=True)


def read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**22), b"")


def write_json(path: Path, content: dict[str, Any]) -> None:
    scratch = _scratch(path)
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    scratch.write_text(text, "utf-8", "backslashreplace")  # a path that is not UTF-8 is kept, as JSON escapes
    publish(scratch, path)


def read_json(path: Path, *needed: str) -> dict[str, Any]:
    """A JSON object that has the keys `needed`, and no newer format than ours."""
    try:
        content = json.loads(path.read_bytes())
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has a newer format_version ({content['format_version']}) than this release reads "
                f"({FORMAT_VERSION}). Upgrade crialm."
            )
        for key in needed:
            if key not in content:
                raise KeyError(key)
        return content
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged or not ours ({error!r}). Copy it, or make it, again.") from None


def as_json(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, as they come back from JSON. Which flags were typed is not stored."""
    named = {spec.name: getattr(instance, spec.name) for spec in fields(instance) if spec.name != "typed"}
    return json.loads(json.dumps(named, default=str))


def from_json(kind: Any, values: dict[str, Any]) -> Any:
    """A dataclass, from those of `values` that it has a field for."""
    return kind(**{spec.name: values[spec.name] for spec in fields(kind) if spec.name in values})
