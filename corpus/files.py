"""Which files a user means, the format that each name promises, and progress through them."""

import glob
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cli import UserError, notice

_CONTAINERS = {
    ".txt": "text",
    ".md": "text",
    ".markdown": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
}
_BINARY = ("parquet", "arrow", "xlsx")  # these compress themselves
_COMPRESSED = (".gz", ".zst")


def container(path: Path) -> str | None:
    """One of the values in the table above, or None for a file that we do not read."""
    compressed = path.suffix.lower() in _COMPRESSED
    kind = _CONTAINERS.get(Path(path.stem if compressed else path.name).suffix.lower())
    return None if compressed and kind in _BINARY else kind


def _is_bookkeeping(path: Path) -> bool:
    """What Excel, and Hugging Face's `save_to_disk` and `map`, leave beside the data."""
    if path.name in ("state.json", "dataset_info.json") or path.match("cache-*.arrow"):
        return any(not other.match("cache-*") for other in path.parent.glob("*.arrow"))
    return path.name == "dataset_dict.json" or path.match("~$*.xlsx")


def find_files(sources: Sequence[str | Path], plain_text: bool = True) -> list[Path]:
    """Expand files, folders and globs: in the order given, sorted within each, and no file twice."""
    endings = [ending for ending, kind in _CONTAINERS.items() if plain_text or kind != "text"]
    found: dict[Path, Path] = {}
    for source in map(os.path.expanduser, sources):
        # Tried as a name first, since real names hold brackets too.
        matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
        if not matches:
            raise UserError(f"{source}: no such file or folder, and no file matches it as a pattern.")
        passed_over: list[Path] = []
        files = [file for match in sorted(matches) for file in _walk(Path(match), passed_over, ())]
        if not plain_text:  # such as the README beside a set of conversations
            passed_over += [file for file in files if container(file) == "text"]
            files = [file for file in files if container(file) != "text"]
        if not files:
            raise UserError(
                f"{source}: no file in a format that is read here. Those are {', '.join(endings)}, "
                "and the text formats also as .gz or .zst."
            )
        if passed_over:
            names = ", ".join(map(str, passed_over[:10])) + (", ..." if len(passed_over) > 10 else "")
            notice(f"passed over {len(passed_over)} (hidden, or not data in a format read here): {names}")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def find_splits(
    sources: Sequence[str | Path], val_sources: Sequence[str | Path], plain_text: bool = True
) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those to hold out, which may lie in a folder of the first."""
    files = find_files(sources, plain_text)
    val_files = find_files(val_sources, plain_text)
    held = {path.resolve() for path in val_files}
    files = [path for path in files if path.resolve() not in held]
    if val_files and not files:
        raise UserError("--val_data names every file, so none is left to train on. Hold out other files.")
    return files, val_files


def _walk(path: Path, passed_over: list[Path], ancestors: tuple[Path, ...]) -> list[Path]:
    if path.is_file() and container(path) and not _is_bookkeeping(path):
        return [path]
    if not path.is_dir() or path.resolve() in ancestors:  # a link may lead back up
        passed_over.append(path)
        return []
    files = []
    for child in sorted(path.iterdir()):
        if child.name.startswith("."):
            passed_over.append(child)
        else:
            files += _walk(child, passed_over, (*ancestors, path.resolve()))
    return files


class _Lines(tqdm):
    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: notice(line) if line else None


def progress(label: str, files: Sequence[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    options = {"desc": label, "total": total, "unit": "B", "unit_scale": True, "leave": False, "smoothing": 0}
    if sys.stderr.isatty():
        return tqdm(**options)
    return _Lines(**options, ncols=0, mininterval=10, maxinterval=60, delay=10)
