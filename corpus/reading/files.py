"""Which files a user means, and which of them are a data set's other splits."""

import glob
import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from cli import UserError, notice
from corpus.reading.containers import CONTAINERS, container
from corpus.revisions import rules_of
from corpus.rows import DATA_VERSION

# The words that Hugging Face's `datasets` knows, as in wiki.test.txt and dev-00000.parquet.
_WORDS = "(?P<train>train(ing)?)|(?P<validation>val(id|idation)?|dev)|(?P<test>test(ing)?|eval(uation)?)"
_SPLIT = re.compile(rf"(?i)(?<![^-._\d])(?:{_WORDS})(?![^-._\d])")
_CARD = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?)[-._]")


def _is_bookkeeping(path: Path) -> bool:
    """What Excel, and Hugging Face's `save_to_disk` and `map`, leave beside the data."""
    if path.name in ("state.json", "dataset_info.json") or path.match("cache-*.arrow"):
        return any(not other.match("cache-*") for other in path.parent.glob("*.arrow"))
    return path.name == "dataset_dict.json" or path.match("~$*.xlsx")


def find_files(sources: Sequence[str | Path], plain_text: bool = True) -> list[Path]:
    """Expand files, folders and globs: in the order given, sorted within each, and no file twice."""
    kinds = set(CONTAINERS.values()) if plain_text else set(CONTAINERS.values()) - {"text"}
    found: list[Path] = []
    for source in map(os.path.expanduser, sources):
        # Tried as a name first, since real names hold brackets too.
        matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
        if not matches:
            raise UserError(f"{source}: no such file or folder, and no file matches it as a pattern.")
        walked = [item for match in sorted(matches) for item in _walk(Path(match))]
        files = [path for path, kind in walked if kind in kinds]
        passed_over = [path for path, kind in walked if kind not in kinds]
        if not files:
            extensions = ", ".join(ending for ending, kind in CONTAINERS.items() if kind in kinds)
            formats = f"{extensions}, and the text formats also as .gz or .zst"
            raise UserError(f"{source}: no file in a format that is read here. Those are {formats}.")
        if passed_over:
            notice(f"passed over {len(passed_over)} (hidden, or not data read here): {_listed(passed_over)}")
        found += files
    return distinct(found)


def distinct(files: Iterable[Path], but: Container[Path] = ()) -> list[Path]:
    """Each file once, under its first spelling; and none whose resolved path is in `but`."""
    found: dict[Path, Path] = {}
    for file in files:
        found.setdefault(file.resolve(), file)
    return [file for resolved, file in found.items() if resolved not in but]


def resolved(files: Iterable[Path]) -> set[Path]:
    return {file.resolve() for file in files}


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


class _SplitName(NamedTuple):
    """A file or folder that is named as a split."""

    folder: Path  # which it lies in
    prefix: str  # what comes before the split's word, such as "wiki."
    split: str  # train, validation or test


def _split_names(path: Path) -> Iterator[_SplitName]:
    """Of the file itself, and then of each folder above it."""
    for part in (path, *path.parents):
        if found := _SPLIT.search(part.name):
            prefix = part.name[: found.start()].lower()
            yield _SplitName(part.parent, prefix, str(found.lastgroup))


def tell_splits(name: str, files: list[Path]) -> Splits:
    """Beside a training split, a data set's other splits and its card are not to be trained on."""
    names = {path: list(_split_names(path)) for path in files}
    train_prefixes: dict[Path, set[str]] = defaultdict(set)  # by folder
    for path in files:
        for folder, prefix, split in names[path]:
            if split == "train":
                train_prefixes[folder].add(prefix)
    card_folders = {above for folder in train_prefixes for above in (folder, *folder.parents)}

    def split_of(path: Path) -> str:
        if _CARD.match(path.name) and path.parent in card_folders:
            return "test"
        for folder, prefix, split in names[path]:
            beside = train_prefixes.get(folder, set())
            # blood_test.csv does not belong to how_to_train.csv.
            same_set = not prefix or prefix in beside or "" in beside
            if split != "train" and beside and same_set:
                return split
        return "train"

    found: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        found[split_of(path)].append(path)
    return Splits(name, found["train"], found["validation"], unread=found["test"])


def find_splits(
    sources: Sequence[Any], val_sources: Sequence[Any], plain_text: bool, version: int = DATA_VERSION
) -> list[Splits]:
    """Those of each source, and last the files of `val_sources`, which may lie in a folder of the first."""
    if rules_of(version).separates_entries:
        found = [tell_splits(str(source), find_files([source], plain_text)) for source in sources]
    else:
        found = [Splits(_one_name(sources), find_files(sources, plain_text))]
    if not val_sources:
        return found

    val_files = find_files(val_sources, plain_text)
    held = resolved(val_files)
    remaining = []
    for name, train, validation, unread in found:
        unread = distinct([*validation, *unread], but=held)  # `val_sources` take a validation split's place
        remaining.append(Splits(name, distinct(train, but=held), [], unread))
    if not any(splits.train for splits in remaining):
        raise UserError("--val_data names every file, so none is left to train on. Hold out other files.")
    return [*remaining, Splits(_one_name(val_sources), [], val_files)]


def _one_name(sources: Sequence[Any]) -> str:
    return " ".join(map(str, sources))


def files_to_score(source: str) -> list[Path]:
    """Beside a data set's other splits, its training split and its card say nothing of a model."""
    files = find_files([source])
    splits = tell_splits(source, files)
    data_sets = set()  # the folders that hold other splits
    for path in (*splits.validation, *splits.unread):
        data_sets |= {name.folder for name in _split_names(path) if name.split != "train"}
    unfit = [path for path in splits.unread if _CARD.match(path.name)]
    for path in splits.train:
        if any(name.split == "train" and name.folder in data_sets for name in _split_names(path)):
            unfit.append(path)
    if unfit:
        notice(f"passed over the training split or the card of {source}: {_listed(unfit)}")
    return distinct(files, but=resolved(unfit))


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise UserError(f"{path}: is only a Git LFS pointer. To fetch the data, run: git lfs pull")


def _listed(paths: Sequence[Path]) -> str:
    shown = ", ".join(map(str, paths[:10]))
    return f"{shown}, ..." if len(paths) > 10 else shown


def _walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str | None]]:
    """What lies under `path`, each with its container, or with None if it is hidden or is not data."""
    if ancestors and path.name.startswith("."):
        yield path, None
    elif path.is_dir() and path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            yield from _walk(child, (*ancestors, path.resolve()))
    elif path.is_file() and not _is_bookkeeping(path):
        yield path, container(path)
    else:
        yield path, None


class _Lines(tqdm):
    """For a log file, where a bar that redraws itself would be noise."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: notice(line) if line else None


def progress(label: str, files: Sequence[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    options = {"desc": label, "total": total, "leave": False, "smoothing": 0}
    options |= {"unit": "B", "unit_scale": True}
    if sys.stderr.isatty():
        return tqdm(**options)
    return _Lines(**options, ncols=0, mininterval=10, maxinterval=60, delay=10)
