"""Which files a user means, the format that each name promises, and progress through them."""

import glob
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from cli import UserError, notice
from corpus.rows import DATA_VERSION

_CONTAINERS = {
    **dict.fromkeys((".txt", ".md", ".markdown"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
}
_BINARY = ("parquet", "arrow", "xlsx")  # these compress themselves
_COMPRESSED = (".gz", ".zst")
# The words that Hugging Face's `datasets` knows, as in wiki.test.txt and dev-00000.parquet.
_WORDS = "(?P<train>train(ing)?)|(?P<validation>val(id|idation)?|dev)|(?P<test>test(ing)?|eval(uation)?)"
_SPLIT = re.compile(rf"(?i)(?<![^-._\d])(?:{_WORDS})(?![^-._\d])")
_CARD = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?)[-._]")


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
    read = {ending: kind for ending, kind in _CONTAINERS.items() if plain_text or kind != "text"}
    formats = f"{', '.join(read)}, and the text formats also as .gz or .zst"
    found: list[Path] = []
    for source in map(os.path.expanduser, sources):
        # Tried as a name first, since real names hold brackets too.
        matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
        if not matches:
            raise UserError(f"{source}: no such file or folder, and no file matches it as a pattern.")
        walked = [item for match in sorted(matches) for item in _walk(Path(match))]
        files = [path for path, kind in walked if kind in read.values()]
        passed_over = [path for path, kind in walked if kind not in read.values()]
        if not files:
            raise UserError(f"{source}: no file in a format that is read here. Those are {formats}.")
        if passed_over:
            notice(f"passed over {len(passed_over)} (hidden, or not data read here): {_listed(passed_over)}")
        found += files
    return distinct(found)


def distinct(files: Iterable[Path], but: Iterable[Path] = ()) -> list[Path]:
    """Each file once, under its first spelling; and none that is in `but`."""
    found: dict[Path, Any] = dict.fromkeys(map(Path.resolve, but))
    for file in files:
        found.setdefault(file.resolve(), file)
    return list(filter(None, found.values()))


class Splits(NamedTuple):
    """The files of one file, folder or glob that the user named."""

    name: str
    train: list[Path]
    validation: Sequence[Path] = ()
    unread: Sequence[Path] = ()

    @property
    def files(self) -> list[Path]:
        return [*self.train, *self.validation]

    def notes(self) -> list[str]:
        kinds = {"held out for validation": self.validation, "passed over": self.unread}
        return [
            f"beside the training split of {self.name}, {fate}: {_listed(files)}"
            for fate, files in kinds.items()
            if files and self.train
        ]


def tell_splits(name: str, files: list[Path]) -> Splits:
    """Beside a training split, a data set's other splits and its card are not to be trained on."""
    trains: dict[Path, set[str]] = {}  # by folder: how the names of its training splits start
    for folder, start, kind in chain.from_iterable(map(_split_names, files)):
        if kind == "train":
            trains.setdefault(folder, set()).add(start)
    found: dict[str, list[Path]] = {"train": [], "validation": [], "test": []}
    for path in files:
        kinds = [
            kind
            for folder, start, kind in _split_names(path)
            if kind != "train" and folder in trains and (not start or {start, ""} & trains[folder])
        ]
        is_card = _CARD.match(path.name) and any(folder.is_relative_to(path.parent) for folder in trains)
        found["test" if is_card else next(iter(kinds), "train")].append(path)
    return Splits(name, *found.values())


def _split_names(path: Path) -> Iterator[tuple[Path, str, str]]:
    """For each part of `path` that is named as a split: its folder, the name's start, and the split."""
    for part in (path, *path.parents):
        if found := _SPLIT.search(part.name):
            yield part.parent, part.name[: found.start()].lower(), str(found.lastgroup)


def find_splits(
    sources: Sequence[Any], val_sources: Sequence[Any], plain_text: bool, version: int = DATA_VERSION
) -> list[Splits]:
    """Those of each source, and last the files of `val_sources`, which may lie in a folder of the first."""
    if version == 1:
        found = [Splits(" ".join(map(str, sources)), find_files(sources, plain_text))]
    else:
        found = [tell_splits(str(source), find_files([source], plain_text)) for source in sources]
    if not val_sources:
        return found
    val_files = find_files(val_sources, plain_text)
    found = [
        Splits(name, distinct(train, val_files), [], distinct([*validation, *unread], val_files))
        for name, train, validation, unread in found
    ]
    if not any(splits.train for splits in found):
        raise UserError("--val_data names every file, so none is left to train on. Hold out other files.")
    return [*found, Splits(" ".join(map(str, val_sources)), [], val_files)]


def files_to_score(source: str) -> list[Path]:
    """Beside a data set's other splits, its training split and its card say nothing of a model."""
    files = find_files([source])
    splits = tell_splits(source, files)
    names = chain.from_iterable(map(_split_names, [*splits.validation, *splits.unread]))
    sets = {folder for folder, _, kind in names if kind != "train"}  # the folders that hold other splits
    unfit = [path for path in splits.unread if _CARD.match(path.name)]
    for path in splits.train:
        if any(kind == "train" and folder in sets for folder, _, kind in _split_names(path)):
            unfit.append(path)
    if unfit:
        notice(f"passed over the training split or the card of {source}: {_listed(unfit)}")
    return distinct(files, but=unfit)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: is only a Git LFS pointer. To fetch the data, run: git lfs pull")


def _listed(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:10])) + (", ..." if len(paths) > 10 else "")


def _walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str | None]]:
    """What lies under `path`, each with its container, or with None if it is hidden or is not data."""
    if ancestors and path.name.startswith("."):
        yield path, None
    elif path.is_dir() and path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            yield from _walk(child, (*ancestors, path.resolve()))
    else:
        yield path, container(path) if path.is_file() and not _is_bookkeeping(path) else None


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
