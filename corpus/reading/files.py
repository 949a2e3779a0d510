"""Which files a user means, and which of them are a data set's other splits."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError, notice
from corpus.reading.containers import CONTAINERS, RENAME_JSON, SNIFFED, container, extension, looks_like_json
from corpus.revisions import LATEST, Rules, rules_of
from corpus.rows import DATA_VERSION

# The words that Hugging Face's `datasets` knows, as in wiki.test.csv and dev-00000.parquet.
_WORDS = "(?P<train>train(ing)?)|(?P<validation>val(id|idation)?|dev)|(?P<test>test(ing)?|eval(uation)?)"
_SPLIT = re.compile(rf"(?i)(?<![^-._\d])(?:{_WORDS})(?![^-._\d])")
_TOPICS = ("training", "testing", "evaluation")  # among text files, these name a subject and not a split
_NUMBERING = re.compile(r"(?:[-._]of)?[-._]?\d+")  # of a shard
_CARD = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?)[-._]")


def _is_bookkeeping(path: Path) -> bool:
    """What Excel, and Hugging Face's `save_to_disk` and `map`, leave beside the data."""
    if path.name in ("state.json", "dataset_info.json") or path.match("cache-*.arrow"):
        return any(not other.match("cache-*") for other in path.parent.glob("*.arrow"))
    return path.name == "dataset_dict.json" or path.match("~$*.xlsx")


def find_files(sources: Sequence[str | Path], plain_text: bool = True, rules: Rules = LATEST) -> list[Path]:
    """Expand files, folders and globs: in the order given, sorted within each, and no file twice."""
    kinds = set(CONTAINERS.values())
    if not plain_text:
        kinds.remove("text")
    found: list[Path] = []
    for source in sources:
        walked = expand(source)
        files = [path for path, kind in walked if kind in kinds]
        passed_over = [path for path, kind in walked if kind not in kinds]
        if rules.refuses_misreads:
            # Beside files that are read, a notebook or a lock file is not meant as data.
            suspects = [path for path in passed_over if not files or extension(path) in ("", ".txt")]
            _refuse_misnamed_json(suspects)
        if not files:
            extensions = ", ".join(ending for ending, kind in CONTAINERS.items() if kind in kinds)
            formats = f"{extensions}, and the text formats also as .gz or .zst. JSON Lines must end in .jsonl"
            raise UserError(f"{source}: no file in a format that is read here. Those are {formats}.")
        if passed_over:
            notice(f"passed over {len(passed_over)} (hidden, or not data read here): {_listed(passed_over)}")
        found += files
    return distinct(found)


def expand(source: str | Path) -> list[tuple[Path, str | None]]:
    """All that a file, folder or glob names, each with its container, or with None if it is not data."""
    pattern = os.path.expanduser(source)
    if os.path.exists(pattern):  # tried as a name first, since real names hold brackets too
        return list(_walk(Path(pattern)))
    matches = sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise UserError(f"{pattern}: no such file or folder, and no file matches it as a pattern.")
    return [item for match in matches for item in _walk(Path(match))]


def _refuse_misnamed_json(paths: list[Path]) -> None:
    for path in paths:
        if path.name.startswith(".") or not path.is_file():
            continue
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            if extension(path) not in (".json", ".ipynb") and looks_like_json(file.read(SNIFFED)):
                raise UserError(f"{path}: {RENAME_JSON}.")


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
    is_prose: bool  # whether it holds text files, and not records
    label: str  # what else its name says, such as "wiki."
    split: str  # train, validation or test


def _split_names(path: Path, rules: Rules) -> Iterator[_SplitName]:
    """Of the file itself, and then of each folder above it."""
    is_prose = rules.spares_notes and container(path) == "text"
    for part in (path, *path.parents):
        found = _SPLIT.search(part.name)
        if not found:
            continue
        label = part.name[: found.start()].lower()
        if is_prose:  # a folder of notes may use any of those words, so the whole name counts
            is_page = part == path and extension(path) != ".txt"
            if is_page or found[0].lower() in _TOPICS:
                continue
            after = part.name[found.end() :].lower().partition(".txt")[0]
            label += _NUMBERING.sub("", after)
        yield _SplitName(part.parent, is_prose, label, str(found.lastgroup))


def _belongs(name: _SplitName, train_labels: set[str]) -> bool:
    """Whether `name` is another split of a training split beside it. blood_test is not of how_to_train."""
    if name.split == "train" or not train_labels:
        return False
    if name.is_prose:
        return name.label in train_labels
    return not name.label or name.label in train_labels or "" in train_labels


def tell_splits(name: str, files: list[Path], rules: Rules = LATEST) -> Splits:
    """Beside a training split, a data set's other splits and its card are not to be trained on."""
    names = {path: list(_split_names(path, rules)) for path in files}
    trains = {found for each in names.values() for found in each if found.split == "train"}
    train_labels: dict[tuple[Path, bool], set[str]] = defaultdict(set)
    for train in trains:
        train_labels[train.folder, train.is_prose].add(train.label)

    # The folders of data sets. A lone train-times.txt does not make one.
    data_sets = {train.folder for train in trains if not (train.is_prose and train.label)}
    split_of = dict.fromkeys(files, "train")
    for path in files:
        for found in names[path]:
            if _belongs(found, train_labels[found.folder, found.is_prose]):
                split_of[path] = found.split
                data_sets.add(found.folder)
                break

    card_folders = {above for folder in data_sets for above in (folder, *folder.parents)}
    by_split: dict[str, list[Path]] = defaultdict(list)
    for path, split in split_of.items():
        is_card = _CARD.match(path.name) and path.parent in card_folders
        by_split["test" if is_card else split].append(path)
    return Splits(name, by_split["train"], by_split["validation"], unread=by_split["test"])


def _refuse_lopsided(splits: Splits) -> None:
    """No data set validates on more than it trains on, so those names mean something else."""
    if splits.validation and _bytes(splits.validation) > _bytes(splits.train):
        raise UserError(
            f"{splits.name}: by their names, these files would be held out for validation, but they are "
            f"larger than all that is left to train on: {_listed(splits.validation)}. To train on them, "
            "rename them or their folder. To hold them out, name them with --val_data."
        )


def _bytes(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def find_splits(
    sources: Sequence[Any], val_sources: Sequence[Any], plain_text: bool, version: int = DATA_VERSION
) -> list[Splits]:
    """Those of each source, and last the files of `val_sources`, which may lie in a folder of the first."""
    rules = rules_of(version)
    if rules.separates_entries:
        found = [tell_splits(str(one), find_files([one], plain_text, rules), rules) for one in sources]
    else:
        found = [Splits(_one_name(sources), find_files(sources, plain_text, rules))]
    if not val_sources:
        if rules.refuses_misreads:
            for splits in found:
                _refuse_lopsided(splits)
        return found

    val_files = find_files(val_sources, plain_text, rules)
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
        data_sets |= {name.folder for name in _split_names(path, LATEST) if name.split != "train"}
    unfit = [path for path in splits.unread if _CARD.match(path.name)]
    for path in splits.train:
        names = _split_names(path, LATEST)
        if any(name.split == "train" and name.folder in data_sets for name in names):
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
    if ancestors and path.name.startswith("."):
        yield path, None
    elif path.is_dir() and path.resolve() not in ancestors:  # a link may lead back up
        for child in sorted(path.iterdir()):
            yield from _walk(child, (*ancestors, path.resolve()))
    elif path.is_file() and not _is_bookkeeping(path):
        yield path, container(path)
    else:
        yield path, None
