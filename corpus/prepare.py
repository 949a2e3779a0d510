"""Raw files to a data folder: choose a tokenizer, clean, hold out, tokenize, write shards."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cli import UserError, notice
from corpus.cleaning import RoundTrip
from corpus.duplicates import Index, band_keys, content_key
from corpus.file_formats import pieces
from corpus.files import progress
from corpus.reader import Reader
from corpus.records import Continuation
from corpus.shards import ShardWriter, build_once, token_dtype
from storage import read_json
from tokenizer.codec import Tokenizer, load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer

_HELD_OUT = 2**64 // 100  # documents whose hash is below this, so that every folder holds out the same ones
_FEW = 10_000  # with fewer documents, that 1% may be none of them, or much of the text
_SAMPLE_BYTES = 20_000_000  # of text, to train the tokenizer on
# (Up to these bytes, pieces). The output layer stays smaller than the other layers of a model for that text.
VOCAB_SIZES = [(200_000, 2048), (50_000_000, 4096), (170_000_000, 8192), (400_000_000, 16_384)]
_BATCH_CHARACTERS = 2_000_000
_TALLIES = ("documents", "tokens", "characters")


@dataclass(frozen=True)
class Recipe:
    """Every choice that changes the shards. `data_process.py` describes each."""

    vocab_size: int | None = None
    tokenizer: Path | None = None
    text_field: str | None = None
    encoding: str = "utf-8"
    min_chars: int = 1
    dedup: Literal["none", "exact", "near"] = "exact"
    skip_bad_records: bool = False


def prepare(
    files: Sequence[Path], folder: Path, recipe: Recipe, workers: int, *, val_files: Sequence[Path] = ()
) -> dict[str, Any]:
    """Make the data folder and return its meta. One made from the same files and recipe is kept.

    With `val_files`, they are the held-out split, and nothing else is held out.
    """
    brought = load_tokenizer(recipe.tokenizer) if recipe.tokenizer else None
    origin = asdict(recipe) | {
        "tokenizer": brought.fingerprint if brought else None,
        "files": _stamp(files),
        "val_data": _stamp(val_files) if val_files else None,
    }

    def build(partial: Path) -> dict[str, Any]:
        tokenizer = brought or _train_tokenizer(files, recipe)
        meta, sizes = _write_shards(files, val_files, partial, recipe, tokenizer, workers)
        for split in filter(None, (val_files, files)):
            if not any(meta["sources"][str(path)]["documents"] for path in split):
                raise _nothing_found(split, meta["skipped"])
        if not val_files and (held := _hold_out_of_few(sizes)) is not None:
            for shard in meta["shards"]:
                (partial / shard).unlink()
            meta, _ = _write_shards(files, (), partial, recipe, tokenizer, workers, held)
        if isinstance(tokenizer, PieceTokenizer) and not brought:
            (partial / "tokenizer.model").write_bytes(tokenizer.model_bytes)
        else:  # with its chat format and settings
            tokenizer.save(partial)
        return meta | {"recipe": origin}

    built = build_once(folder, build)
    meta = read_json(folder / "meta.json", "recipe")
    if differing := [name for name in origin if meta["recipe"].get(name) != origin[name]]:
        raise UserError(
            f"{folder} holds other data (it differs in: {', '.join(differing)}), and is left as it is. "
            "Choose another --out_dir, or remove that folder."
        )
    if not built:
        notice(f"{folder} was already made from these files and settings")
    return meta


def _stamp(files: Sequence[Path]) -> str:
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()


def _hold_out_of_few(sizes: Counter[int]) -> set[int] | None:
    """The keys to hold out, where 1% of the documents is none of them or much of the text. Else None."""
    if len(sizes) >= _FEW:
        return None
    limit = max(sizes.total() / 4, min(sizes.values()))
    short = sorted(key for key, size in sizes.items() if size <= limit)
    held = [key for key in short if key < _HELD_OUT] or short[:1]
    held = held[: len(sizes) - 1]  # one document at least is trained on
    return None if held == sorted(key for key in sizes if key < _HELD_OUT) else set(held)


def _nothing_found(files: Sequence[Path], skipped: dict[str, int]) -> UserError:
    place = f"{files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    dropped = "".join(f"; {reason}: {count:,}" for reason, count in skipped.items())
    return UserError(
        f"{place}: found 0 tokens{dropped}. At least 2 are needed here, and pretraining needs "
        "--max_seq_len + 1. Bring files that hold text, in UTF-8 or with --encoding."
    )


def _documents(reader: Reader, path: Path, min_chars: int) -> Iterator[tuple[int, str]]:
    """Each text with the number of its document, which the pieces of a long one share."""
    number = 0
    for _, text in reader.documents(path):
        number += not isinstance(text, Continuation)
        if len(text) >= min_chars:
            yield number, text
        else:
            reader.counts["too short"] += 1


def _train_tokenizer(files: Sequence[Path], recipe: Recipe) -> Tokenizer:
    """Train on the pieces of text with the highest keys: an even sample of all files, without repeats."""
    sample: dict[int, bytes] = {}
    heap: list[int] = []
    total = size = 0  # bytes read, and bytes in the sample
    floor = -1  # the highest key that has left the sample
    with progress("sampling", files) as bar:
        reader = Reader(recipe.encoding, recipe.skip_bad_records, recipe.text_field, bar.update)
        texts = (text for path in files for _, text in _documents(reader, path, recipe.min_chars))
        for piece in map(str.encode, chain.from_iterable(map(pieces, texts))):
            total += len(piece)
            if (key := content_key(piece)) > floor and key not in sample:
                sample[key] = piece
                size += len(piece)
                heapq.heappush(heap, key)
                while size > _SAMPLE_BYTES:
                    floor = heapq.heappop(heap)
                    size -= len(sample.pop(floor))
    if not sample:
        raise _nothing_found(files, reader.counts)
    vocab_size = recipe.vocab_size or next((count for most, count in VOCAB_SIZES if total <= most), 32_000)
    notice(
        f"training a tokenizer of {vocab_size:,} pieces on {size / 1e6:.2f} of {total / 1e6:.2f} MB of text"
    )
    return train_tokenizer([sample[key].decode() for key in sorted(sample)], vocab_size)


def _batches(documents: Iterator[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document[1]) + 100  # a document has a cost of its own, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cleaned(
    files: Sequence[Path], val_files: Sequence[Path], recipe: Recipe, reader: Reader, sources: dict[str, Any]
) -> Iterator[tuple[Path, list[tuple[int, str]], np.ndarray]]:
    """Batches of the documents that are kept, with their keys. What is dropped is counted in `sources`."""
    exact, near = Index(), Index()
    held = Index()  # the documents of `val_files`
    with progress("tokenizing", [*val_files, *files]) as bar:
        reader.on_progress = bar.update
        for path in (*val_files, *files):  # so that of two copies, the one in training is dropped
            reader.counts.clear()
            for batch in _batches(_documents(reader, path, recipe.min_chars)):
                keys = np.array([content_key(text.strip().encode()) for _, text in batch], np.uint64)
                kept = np.ones(len(batch), bool)
                if path in val_files:
                    held.add(keys[:, None])
                else:
                    kept = ~held.holds(keys)
                    reader.counts["also in --val_data"] += int((~kept).sum())
                if recipe.dedup != "none":
                    repeated = exact.add(keys[:, None]) & kept
                    kept &= ~repeated
                    reader.counts["duplicate"] += int(repeated.sum())
                if recipe.dedup == "near":
                    similar = near.add(band_keys([text for _, text in compress(batch, kept)]))
                    kept[kept.nonzero()] = ~similar
                    reader.counts["near duplicate"] += int(similar.sum())
                if kept.any():
                    yield path, list(compress(batch, kept)), keys[kept]
            sources[str(path)]["skipped"] = +reader.counts  # a copy, without the zeros


def _encode(tokenizer: Tokenizer, batch: list[tuple[int, str]], workers: int) -> list[list[int]]:
    """Some tokenizers put a space before a text. A continuation gets none: it is encoded after a line end."""
    line_end = tokenizer.encode("\n")
    texts = ["\n" + text if isinstance(text, Continuation) else text for _, text in batch]
    encoded = tokenizer.encode_batch(texts, workers)
    for at, ((_, text), ids) in enumerate(zip(batch, encoded, strict=True)):
        if isinstance(text, Continuation):
            encoded[at] = ids[len(line_end) :] if ids[: len(line_end)] == line_end else tokenizer.encode(text)
    return encoded


def _write_shards(
    files: Sequence[Path],
    val_files: Sequence[Path],
    folder: Path,
    recipe: Recipe,
    tokenizer: Tokenizer,
    workers: int,
    held_keys: set[int] | None = None,
) -> tuple[dict[str, Any], Counter[int]]:
    """Hold out `val_files`, else `held_keys`, else 1%. Returns the meta, and the first documents' lengths."""
    train, validation = (ShardWriter(folder, split, tokenizer) for split in ("train", "val"))
    sources: dict[str, Any] = {str(path): dict.fromkeys(_TALLIES, 0) for path in (*files, *val_files)}
    sizes: Counter[int] = Counter()
    reader = Reader(recipe.encoding, recipe.skip_bad_records, recipe.text_field)
    reader.round_trip = RoundTrip(tokenizer) if recipe.tokenizer else None  # one that we train loses nothing
    # The tokenizer lets go of the GIL, so with two batches under way it works while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        batches = _cleaned(files, val_files, recipe, reader, sources)
        jobs = ((*batch, pool.submit(_encode, tokenizer, batch[1], workers)) for batch in batches)
        ahead: Iterator[Any] = chain(jobs, [None])  # taken in pairs, so the next job has always started
        for (path, batch, keys, job), _ in pairwise(ahead):
            name, is_val_file = str(path), path in val_files
            for (number, text), key, ids in zip(batch, keys.tolist(), job.result(), strict=True):
                drawn = key < _HELD_OUT if held_keys is None else key in held_keys
                tokens = (validation if (is_val_file if val_files else drawn) else train).add(
                    (name, number), ids
                )
                sources[name]["documents"] += 1
                sources[name]["tokens"] += tokens
                sources[name]["characters"] += len(text)
                if len(sizes) < _FEW:
                    sizes[key] += tokens
    skipped: Counter[str] = sum((source["skipped"] for source in sources.values()), Counter())
    meta = {
        **{name: sum(source[name] for source in sources.values()) for name in _TALLIES},
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "dtype": token_dtype(tokenizer.vocab_size).name,
        "shards": train.finish() | validation.finish(),
        "skipped": skipped,
        "sources": sources,
        "notes": reader.notes(),
    }
    return meta, sizes
