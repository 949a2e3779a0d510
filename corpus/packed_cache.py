"""Fine-tuning examples, tokenized, split and packed once into a folder under data/cache."""

import hashlib
import inspect
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cli import UserError
from corpus.duplicates import content_key
from corpus.examples import Examples, Tokens
from corpus.files import container, find_splits, progress
from corpus.mixing import shuffled
from corpus.records import Place
from corpus.rows import IGNORE, Data, Row, Rows
from corpus.shards import build_once, read_array
from storage import FORMAT_VERSION, read_json
from tokenizer.chat_format import encode_chat

_CACHE = Path("data/cache")
_MOST_HELD_OUT = 1000
# tokens.bin holds the conversations end to end: id * 2, plus 1 where the token is trained on.
_TOKEN = np.dtype("<u4")
# conversations.bin has an entry for each, in packed order. *_rows.bin holds each sequence's first entry.
_ENTRY = np.dtype([(name, "<i8") for name in ("start", "size", "file", "line", "record")])
_OFFSET = np.dtype("<i8")


class PackedRows:
    """One split of a cache, as sequences of whole conversations."""

    def __init__(self, folder: Path, split: str, files: Sequence[Path], length: int, key: str) -> None:
        self.length = length
        self.offsets = np.fromfile(folder / f"{split}_rows.bin", _OFFSET)
        self._folder = folder
        self._files = files
        self._shuffle_key = key

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Row:
        return self.join(self.entries(index))

    def span(self, index: int) -> tuple[int, int]:
        """Where the entries of a sample index start and stop."""
        row = shuffled(index, len(self), self._shuffle_key)
        return int(self.offsets[row]), int(self.offsets[row + 1])

    def entries(self, index: int) -> np.ndarray:
        return read_array(self._folder / "conversations.bin", _ENTRY, *self.span(index))

    def join(self, entries: np.ndarray) -> Row:
        """Those conversations as one sequence."""
        inputs, positions = np.zeros((2, self.length), np.int64)
        targets = np.full(self.length, IGNORE, np.int64)
        used = 0
        for start, size, *_ in entries.tolist():
            tokens = read_array(self._folder / "tokens.bin", _TOKEN, start, start + size).astype(np.int64)
            ids, trained = np.divmod(tokens, 2)
            part = slice(used, used + size - 1)
            inputs[part] = ids[:-1]
            targets[part] = np.where(trained, ids, IGNORE)[1:]
            positions[part] = np.arange(size - 1)
            used = part.stop
        positions[used:] = np.arange(self.length - used)  # the unused tail is a conversation of its own
        return Row(inputs, targets, positions)

    def locate(self, index: int) -> str:
        entries = self.entries(index).tolist()
        places = (Place(self._files[file], line, record) for _, _, file, line, record in entries)
        return "; ".join(map(str, dict.fromkeys(places)))


class Keys(NamedTuple):
    """A hash of each example's tokens."""

    read: np.ndarray  # in the files' order, with those that were dropped for being in --val_data too
    train: np.ndarray  # in packed order, like the next
    val: np.ndarray
    from_val_data: bool


@dataclass(frozen=True)
class Layout:
    """How one kind of example is split and packed."""

    rows: type[PackedRows]
    pack: Callable[[np.ndarray, int], list[list[int]]]  # of sizes, (examples, conversations in each)
    fingerprint: Callable[[Keys, int], str]  # runs store it, so a change here keeps them from resuming
    hold_out_by_prompt: bool  # else by content. Examples that share it stay in one split
    hold_out_one_in: int
    fewest_to_hold_out: int


def load_packed(
    files: Sequence[str], val_files: Sequence[str], examples: Examples, layout: Layout, seed: int
) -> tuple[Data, float]:
    """The data, from a cache that is made if it is absent, and the mean number of tokens in an answer."""
    train_paths, val_paths = find_splits(files, val_files, plain_text=False)
    paths = train_paths + val_paths
    digests = [f"{path in val_paths} {_file_digest(path)}" for path in paths]
    folder = _CACHE / _cache_name(paths, digests, examples)

    def build(partial: Path) -> dict[str, Any]:
        with progress("tokenizing", paths) as bar:
            examples.reader.on_progress = bar.update
            meta = _write_cache(partial, train_paths, val_paths, examples, layout)
        return meta | {"sizes": {path.name: path.stat().st_size for path in sorted(partial.iterdir())}}

    build_once(folder, build)
    meta = read_json(folder / "meta.json", "sizes", "fingerprint", "summary", "answer_tokens")
    for name, size in meta["sizes"].items():
        if not (folder / name).exists() or (folder / name).stat().st_size != size:
            raise UserError(f"{folder / name} is damaged. Remove {folder}, and it will be made again.")
    train = layout.rows(folder, "train", paths, examples.length, str(seed))
    held = layout.rows(folder, "val", paths, examples.length, "validation")
    validation: dict[str, Rows] = {"held out": held} if len(held) else {}
    files_fingerprint = hashlib.sha256(ascii(sorted(digests)).encode()).hexdigest()
    data = Data(train, validation, meta["fingerprint"], meta["summary"], files_fingerprint)
    return data, meta["answer_tokens"]


def _cache_name(paths: list[Path], digests: list[str], examples: Examples) -> str:
    """A hash of all that decides the cache's content. That includes this code, which a fork may edit."""
    reader, tokenizer = examples.reader, examples.tokenizer
    encoding = (FORMAT_VERSION, tokenizer.fingerprint, tokenizer.chat, examples.length, examples.name)
    reading = (reader.encoding, reader.skip_bad_records, reader.prompt_field, reader.answer_field)
    code = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(encode_chat))]
    key = (encoding, reading, digests, *map(container, paths), *map(_file_digest, code))
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _write_cache(
    folder: Path, paths: list[Path], val_paths: list[Path], examples: Examples, layout: Layout
) -> dict[str, Any]:
    entries, keys, groups, answer_tokens = _write_tokens(folder, paths, val_paths, examples, layout)
    held = entries["file"][:, 0] >= len(paths) if val_paths else _hold_out(groups, layout)
    training = ~np.isin(keys, keys[held])
    if not training.any():
        raise UserError(f"{paths[0]}: every {examples.name} is also in --val_data. Hold out only a part.")
    if leaked := int((~training & ~held).sum()):
        examples.reader.counts["dropped: also in --val_data"] = leaked

    sides = entries.shape[1]
    summary, packed_keys = [], []
    written = 0
    with (folder / "conversations.bin").open("wb") as file:
        for split, label, taken in (("train", "training", training), ("val", "validation", held)):
            part = np.flatnonzero(taken)[np.argsort(keys[taken], kind="stable")]  # file order plays no part
            sizes = entries["size"][part] - 1  # the last token is a target only
            rows = layout.pack(sizes, examples.length)
            order = part[[item for row in rows for item in row]]
            file.write(entries[order].tobytes())
            packed_keys.append(keys[order])
            offsets = sides * np.cumsum([written, *map(len, rows)], dtype=_OFFSET)
            (folder / f"{split}_rows.bin").write_bytes(offsets.tobytes())  # tofile would hide a full disk
            written += len(part)
            if rows:
                count = f"{len(rows):,}" if sides == 1 else f"{sides} x {len(rows):,}"
                full = sizes.sum() / (sides * len(rows) * examples.length)
                summary.append(
                    f"{label}: {len(part):,} {examples.name}s in {count} sequences, {full:.1%} full"
                )
    if not held.any():
        unit = "prompt" if layout.hold_out_by_prompt else examples.name
        summary.append(f"nothing is held out: under {layout.fewest_to_hold_out} distinct {unit}s")
    train_keys, val_keys = packed_keys
    return {
        "fingerprint": layout.fingerprint(Keys(keys, train_keys, val_keys, bool(val_paths)), examples.length),
        "summary": summary + examples.reader.summary() + examples.warnings(),
        "answer_tokens": answer_tokens / entries.size,
    }


def _write_tokens(
    folder: Path, paths: list[Path], val_paths: list[Path], examples: Examples, layout: Layout
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Returns each example's entries, its key and the key it is held out by; and the number of targets."""
    numbers = {path: number for number, path in enumerate(paths + val_paths)}
    fields = array("q")  # arrays, since lists of Python's integers take several times the memory
    keys, groups = array("Q"), array("Q")
    start = targets = 0
    with (folder / "tokens.bin").open("wb") as file:
        for split_paths in filter(None, (paths, val_paths)):
            for path, place, sides in examples.encode(split_paths):
                content = b"".join(map(_to_bytes, sides))
                file.write(content)
                keys.append(content_key(content))
                groups.append(_prompt_key(sides[-1]) if layout.hold_out_by_prompt else keys[-1])
                for ids, trained in sides:
                    fields.extend((start, len(ids), numbers[path], place.line, place.record))
                    start += len(ids)
                    targets += sum(trained)
    entries = np.frombuffer(fields, _ENTRY).reshape(len(keys), -1)
    return entries, np.frombuffer(keys, np.uint64), np.frombuffer(groups, np.uint64), targets


def _to_bytes(tokens: Tokens) -> bytes:
    return (np.array(tokens.ids, _TOKEN) << 1 | np.frombuffer(bytes(tokens.trained), np.uint8)).tobytes()


def _prompt_key(tokens: Tokens) -> int:
    return content_key(ascii(tokens.ids[: tokens.trained.index(True)]).encode())


def _hold_out(groups: np.ndarray, layout: Layout) -> np.ndarray:
    """Which examples to hold out: those of the groups with the lowest hashes."""
    distinct = np.unique(groups)
    if len(distinct) < layout.fewest_to_hold_out:
        return np.zeros(len(groups), bool)
    return groups < distinct[min(len(distinct) // layout.hold_out_one_in, _MOST_HELD_OUT)]
