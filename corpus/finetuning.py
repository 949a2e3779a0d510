"""The entries of --data for fine-tuning: tokenized, held out and packed once under data/cache, then mixed."""

import hashlib
import inspect
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError
from corpus.duplicates import content_key
from corpus.examples import Examples
from corpus.files import Splits, container, find_splits, progress
from corpus.mixing import Mix, check_weights
from corpus.packing import ENTRY, TOKEN, PackedRows, pack
from corpus.reader import Reader
from corpus.rows import DATA_VERSION, Data, Rows
from corpus.shards import build_once
from storage import FORMAT_VERSION, read_json
from tokenizer.chat_format import encode_chat
from tokenizer.codec import Tokenizer

__all__ = ["load_finetuning", "show_conversations"]

_CACHE = Path("data/cache")
_FEWEST_TO_HOLD_OUT = 100  # distinct examples in an entry
_MOST_HELD_OUT = 1000
# Of an example: a hash of its tokens, and the hash that it is held out by. A pair's is that of its prompt,
# since data sets make several pairs of one prompt's answers.
_FACTS = np.dtype([("key", "u8"), ("group", "u8"), ("source", "i4"), ("in_val_file", "?"), ("targets", "i4")])
_Pack = Callable[[np.ndarray, int], list[list[int]]]  # of sizes, (examples, conversations in each)


def load_finetuning(
    files: Sequence[str],
    tokenizer: Tokenizer,
    length: int,
    seed: int,
    encoding: str,
    skip_bad_records: bool,
    *,
    prompt_field: str | None = None,
    answer_field: str | None = None,
    val_files: Sequence[str] = (),
    weights: Sequence[float] | None = None,
    lengthen: bool = False,
    version: int = DATA_VERSION,
) -> Data:
    """`weights` are the entries' shares of the sequences. With `val_files`, nothing else is held out.

    `lengthen` says that the user typed no length, so that a longer one may be chosen: see `Data.length`.
    """
    reader = Reader(
        encoding, skip_bad_records, prompt_field=prompt_field, answer_field=answer_field, version=version
    )
    examples = Examples(reader, tokenizer, length, lengthen)
    return load_packed(files, val_files, weights, examples, seed, pack, PackedRows, Mix)[0]


def show_conversations(
    files: Sequence[str],
    tokenizer: Tokenizer,
    length: int,
    count: int,
    encoding: str,
    skip_bad_records: bool,
    *,
    prompt_field: str | None = None,
    answer_field: str | None = None,
    lengthen: bool = False,
) -> str:
    """The first conversations as the model sees them, with each stretch marked as masked or trained."""
    reader = Reader(encoding, skip_bad_records, prompt_field=prompt_field, answer_field=answer_field)
    return Examples(reader, tokenizer, length, lengthen).show(files, count)


def load_packed(
    files: Sequence[str],
    val_files: Sequence[str],
    weights: Sequence[float] | None,
    examples: Examples,
    seed: int,
    pack: _Pack,
    rows_class: type[PackedRows],
    mix_class: type[Mix],
) -> tuple[Data, float]:
    """The data, from a cache that is made if it is absent, and the mean number of tokens in an answer."""
    check_weights(weights, len(files), "--data")
    sources = find_splits(files, val_files, False, examples.reader.version)
    paths = [path for source in sources for path in source.files]
    if twice := [path for path, times in Counter(map(Path.resolve, paths)).items() if times > 1]:
        raise UserError(f"--data names {twice[0]} twice. To see more of a file, use --data_weights.")
    digests = [
        f"{path in source.validation} {_file_digest(path)}" for source in sources for path in source.files
    ]
    folder = _CACHE / _cache_name(sources, digests, examples)
    build_once(folder, lambda partial: _write_cache(partial, sources, examples, pack))
    meta = read_json(folder / "meta.json", "sizes", "length", "train", "val", "summary", "answer_tokens")
    for name, size in meta["sizes"].items():
        if not (folder / name).exists() or (folder / name).stat().st_size != size:
            raise UserError(f"{folder / name} is damaged. Remove {folder}, and it will be made again.")

    offsets = np.fromfile(folder / "rows.bin", "<i8")
    validation: dict[str, Rows] = {}
    for name, (start, stop, _) in meta["val"].items():
        rows = rows_class(
            folder, paths, meta["length"], offsets[start : stop + 1], range(stop - start), "validation"
        )
        validation[name if len(meta["train"]) > 1 else "held out"] = rows
    _, stops, fingerprints = zip(*meta["train"].values(), strict=True)
    whole = rows_class(folder, paths, meta["length"], offsets[: stops[-1] + 1], range(stops[-1]), str(seed))
    train = {name: replace(whole, rows=range(*part[:2])) for name, part in meta["train"].items()}
    shares = [weights[files.index(name)] if weights else len(rows) for name, rows in train.items()]
    summary = meta["summary"] + [note for source in sources for note in source.notes()]
    data = Data(
        mix_class(train, shares, fingerprints),
        validation,
        meta["fingerprint"],
        summary,
        _digest(sorted(digests)),
    )
    return replace(data, length=meta["length"]), meta["answer_tokens"]


def _cache_name(sources: list[Splits], digests: list[str], examples: Examples) -> str:
    """A hash of all that decides the cache's content. That includes this code, which a fork may edit."""
    reader, tokenizer = examples.reader, examples.tokenizer
    entries = [(source.name, *map(container, source.files)) for source in sources]
    encoding = tokenizer.fingerprint, tokenizer.chat, examples.length, examples.longest, examples.name
    reading = (
        reader.encoding,
        reader.skip_bad_records,
        reader.prompt_field,
        reader.answer_field,
        reader.version,
    )
    code = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(encode_chat))]
    return _digest((FORMAT_VERSION, entries, digests, encoding, reading, *map(_file_digest, code)))[:24]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _write_cache(folder: Path, sources: list[Splits], examples: Examples, pack: _Pack) -> dict[str, Any]:
    """In the meta, "train" and "val" give each source's first row, the end of its rows, and a fingerprint."""
    entries, facts = _write_tokens(folder, sources, examples)
    meta: dict[str, Any] = {"train": {}, "val": {}, "summary": [], "length": examples.length}
    several = sum(bool(source.train) for source in sources) > 1
    sides = entries.shape[1]
    offsets = [0]
    packed = {"train": b"", "val": b""}  # the examples' keys, in packed order
    with (folder / "conversations.bin").open("wb") as file:
        for split, taken in zip(packed, _hold_out(sources, facts, examples), strict=True):
            for number, source in enumerate(sources):
                part = np.flatnonzero(taken & (facts["source"] == number))
                part = part[np.argsort(facts["key"][part], kind="stable")]  # file order plays no part
                sizes = entries["size"][part] - 1  # the last token is a target only
                label = (f"{source.name}, " if several else "") + {"train": "training", "val": "validation"}[
                    split
                ]
                if rows := pack(sizes, examples.length):
                    order = part[[item for row in rows for item in row]]
                    file.write(entries[order].tobytes())
                    keys = facts["key"][order].tobytes()
                    packed[split] += keys
                    start = len(offsets) - 1
                    meta[split][source.name] = start, start + len(rows), hashlib.sha256(keys).hexdigest()
                    offsets += (offsets[-1] + sides * np.cumsum([len(row) for row in rows])).tolist()
                    count = f"{len(rows):,}" if sides == 1 else f"{sides} x {len(rows):,}"
                    full = sizes.sum() / (sides * len(rows) * examples.length)
                    meta["summary"].append(
                        f"{label}: {len(part):,} {examples.name}s in {count} sequences, {full:.1%} full"
                    )
                elif source.train and split == "train":
                    raise UserError(
                        f"{source.name}: every {examples.name} is also in --val_data. Hold out only a part."
                    )
                elif sources[-1].train:  # there is no --val_data
                    meta["summary"].append(
                        f"{label}: nothing is held out of so few distinct {examples.name}s"
                    )
    (folder / "rows.bin").write_bytes(np.array(offsets, "<i8").tobytes())  # tofile would hide a full disk

    # Runs store the fingerprint, so a change here keeps them from resuming.
    if examples.pairs or several:  # by the packed order, in which DPO stores its reference log-probabilities
        content = f"{examples.length} {len(packed['train']) // 8}".encode() + packed["train"] + packed["val"]
    else:
        keys_given = np.sort(facts["key"][facts["in_val_file"]])
        content = f"{examples.length} ".encode() + np.sort(facts["key"]).tobytes() + keys_given.tobytes()
    return meta | {
        "fingerprint": hashlib.sha256(content).hexdigest(),
        "summary": meta["summary"] + examples.summary(),
        "answer_tokens": facts["targets"].sum() / entries.size,
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    }


def _write_tokens(folder: Path, sources: list[Splits], examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's entries, (N, conversations in each), and its facts. Only the entries are cut."""
    files = [
        (number, path, path in source.validation)
        for number, source in enumerate(sources)
        for path in source.files
    ]
    fields = array("q")  # an array, since a list of Python's integers takes several times the memory
    with (
        (folder / "tokens.bin").open("w+b") as file,
        progress("tokenizing", [path for _, path, _ in files]) as bar,
    ):
        examples.reader.on_progress = bar.update
        for number, (_, path, _) in enumerate(files):
            for place, sides in examples.encode(path):
                for side in sides:
                    fields.extend(
                        (file.tell() // TOKEN.itemsize, len(side), number, place.line, place.record)
                    )
                    file.write(side.tobytes())
        examples.choose_length()
        entries = np.frombuffer(fields, ENTRY).reshape(-1, 2 if examples.pairs else 1)
        facts = np.zeros(len(entries), _FACTS)
        file.seek(0)
        for at, (sizes, number) in enumerate(zip(entries["size"], entries["file"][:, 0], strict=True)):
            if sides := examples.cut(
                [np.frombuffer(file.read(TOKEN.itemsize * size), TOKEN) for size in sizes]
            ):
                sizes[:] = [len(side) for side in sides]
                tokens = np.concatenate(sides)
                key = content_key(tokens.tobytes())
                source, _, in_val_file = files[number]
                facts[at] = (
                    key,
                    _prompt_key(sides[1]) if examples.pairs else key,
                    source,
                    in_val_file,
                    (tokens & 1).sum(),
                )
    kept = facts["targets"] > 0
    for number, source in enumerate(sources):
        if (
            source.files
            and number not in facts["source"][kept & (facts["in_val_file"] != bool(source.train))]
        ):
            raise examples.nothing_left(source.name if source.train else str(source.files[0]))
    return entries[kept], facts[kept]


def _prompt_key(tokens: np.ndarray) -> int:
    return content_key(ascii((tokens[: np.argmax(tokens & 1)] >> 1).tolist()).encode())


def _hold_out(sources: list[Splits], facts: np.ndarray, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Which examples to train on, and which to validate on: files given for that, or the lowest hashes."""
    keys, groups, given = facts["key"], facts["group"], facts["in_val_file"]
    one_in = 20 if examples.pairs else 50  # an accuracy needs more examples than a loss does
    version = examples.reader.version
    drawn = np.zeros(len(keys), bool)
    for number, source in enumerate(sources if sources[-1].train else []):
        own = facts["source"] == number
        if not source.validation and (
            len(np.unique(keys[own])) >= _FEWEST_TO_HOLD_OUT or (version == 1 and examples.pairs)
        ):
            distinct = np.unique(groups[own])
            drawn |= own & (groups < distinct[min(len(distinct) // one_in, _MOST_HELD_OUT)])
    held = given | (drawn & ~np.isin(groups, groups[~drawn & ~given]))  # not what another entry trains on
    training = ~np.isin(keys, keys[held])
    if leaked := int((~training & ~held).sum()):
        examples.reader.counts["dropped: also in --val_data"] = leaked
    if version > 1:  # each counts once
        numbers = np.flatnonzero(held)
        _, firsts = np.unique(facts[["source", "key"]][held], return_index=True)
        held[np.delete(numbers, firsts)] = False
    return training, held
