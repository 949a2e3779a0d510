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
from corpus.duplicates import Index, band_keys, content_key
from corpus.folders import build_once
from corpus.progress import progress
from corpus.reader import Reader, pieces
from corpus.shards import ShardWriter, token_dtype
from storage import read_json
from tokenizer.codec import Tokenizer, load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer

_HELD_OUT = 2**64 // 100  # keys below this. The same in every folder, so slices of a corpus agree
_SAMPLE_BYTES = 20_000_000  # of text, to train the tokenizer on
_VOCAB_SIZES = [(200_000, 2048), (2_000_000, 4096), (20_000_000, 8192), (100_000_000, 16_384)]  # up to bytes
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


def prepare(files: Sequence[Path], folder: Path, recipe: Recipe, workers: int) -> dict[str, Any]:
    """Make the data folder and return its meta. One made from the same files and recipe is kept."""
    brought = load_tokenizer(recipe.tokenizer) if recipe.tokenizer else None
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    origin = asdict(recipe) | {
        "tokenizer": brought.fingerprint if brought else None,
        "files": hashlib.sha256(ascii(stamps).encode()).hexdigest(),
    }

    def build(partial: Path) -> dict[str, Any]:
        tokenizer = brought or _train_tokenizer(files, recipe)
        meta, lowest, highest = _write_shards(files, partial, recipe, tokenizer, workers, _HELD_OUT)
        if not meta["documents"]:
            raise _nothing_found(files, meta["skipped"])
        if not lowest < _HELD_OUT <= highest:
            # So few documents that all fell on one side: hold out just one, if there is a second to train on.
            for shard in meta["shards"]:
                (partial / shard).unlink()
            meta, _, _ = _write_shards(files, partial, recipe, tokenizer, workers, min(lowest + 1, highest))
        if isinstance(tokenizer, PieceTokenizer) and not (recipe.tokenizer and recipe.tokenizer.is_dir()):
            (partial / "tokenizer.model").write_bytes(tokenizer.model_bytes)
        else:  # from a model's folder, which also holds its chat format and settings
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


def _nothing_found(files: Sequence[Path], skipped: dict[str, int]) -> UserError:
    place = f"{files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    dropped = "".join(f"; {reason}: {count:,}" for reason, count in skipped.items())
    return UserError(
        f"{place}: found 0 tokens{dropped}. At least 2 are needed here, and pretraining needs "
        "--max_seq_len + 1. Bring files that hold text, in UTF-8 or with --encoding."
    )


def _documents(reader: Reader, path: Path, min_chars: int) -> Iterator[str]:
    for _, text in reader.documents(path):
        if len(text) >= min_chars:
            yield text
        else:
            reader.counts["too short"] += 1


def _train_tokenizer(files: Sequence[Path], recipe: Recipe) -> Tokenizer:
    """Train on the pieces of text with the highest keys: an even sample of all files, without repeats."""
    sample: dict[int, bytes] = {}
    heap: list[int] = []
    total, size, floor = 0, 0, -1
    with progress("sampling", files) as bar:
        reader = Reader(recipe.encoding, recipe.skip_bad_records, recipe.text_field, bar.update)
        texts = (text for path in files for text in _documents(reader, path, recipe.min_chars))
        for piece in map(str.encode, chain.from_iterable(map(pieces, texts))):
            total += len(piece)
            if (key := content_key(piece)) > floor and key not in sample:
                sample[key], size = piece, size + len(piece)
                heapq.heappush(heap, key)
                while size > _SAMPLE_BYTES:
                    floor = heapq.heappop(heap)
                    size -= len(sample.pop(floor))
    if not sample:
        raise _nothing_found(files, reader.counts)
    vocab_size = recipe.vocab_size or next((count for most, count in _VOCAB_SIZES if total <= most), 32_000)
    notice(
        f"training a tokenizer of {vocab_size:,} pieces on {size / 1e6:.2f} of {total / 1e6:.2f} MB of text"
    )
    return train_tokenizer([sample[key].decode() for key in sorted(sample)], vocab_size)


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 100  # a document has a cost of its own, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cleaned(
    files: Sequence[Path], recipe: Recipe, sources: dict[str, dict[str, Any]]
) -> Iterator[tuple[Path, list[str], np.ndarray]]:
    """Batches of the documents that are kept, with their keys. What is dropped is counted in `sources`."""
    exact, near = Index(), Index()
    with progress("tokenizing", files) as bar:
        for path in files:
            reader = Reader(recipe.encoding, recipe.skip_bad_records, recipe.text_field, bar.update)
            for texts in _batches(_documents(reader, path, recipe.min_chars)):
                keys = np.array([content_key(text.strip().encode()) for text in texts], np.uint64)
                kept = np.ones(len(texts), bool)
                if recipe.dedup != "none":
                    kept = ~exact.add(keys[:, None])
                    reader.counts["duplicate"] += int((~kept).sum())
                if recipe.dedup == "near":
                    similar = near.add(band_keys(list(compress(texts, kept))))
                    kept[kept.nonzero()] = ~similar
                    reader.counts["near duplicate"] += int(similar.sum())
                if kept.any():
                    yield path, list(compress(texts, kept)), keys[kept]
            sources[str(path)]["skipped"] = dict(+reader.counts)


def _encode(tokenizer: Tokenizer, texts: list[str], workers: int) -> tuple[np.ndarray, list[int]]:
    """The documents' ids end to end, and the length of each."""
    before, after = [tokenizer.start_id] if tokenizer.add_bos else [], [tokenizer.eos_id]
    encoded = tokenizer.encode_batch(texts, workers)
    lengths = [len(before) + len(ids) + 1 for ids in encoded]
    parts = (part for ids in encoded for part in (before, ids, after))
    return np.fromiter(chain.from_iterable(parts), token_dtype(tokenizer.vocab_size), sum(lengths)), lengths


def _write_shards(
    files: Sequence[Path], folder: Path, recipe: Recipe, tokenizer: Tokenizer, workers: int, held_out: int
) -> tuple[dict[str, Any], int, int]:
    """Documents with a key below `held_out` go to validation. Returns the meta, and the range of the keys."""
    train, validation = ShardWriter(folder, "train"), ShardWriter(folder, "val")
    sources: dict[str, dict[str, Any]] = {str(path): dict.fromkeys(_TALLIES, 0) for path in files}
    lowest, highest = 2**64, 0
    # The tokenizer lets go of the GIL, so with two batches under way it works while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        batches = _cleaned(files, recipe, sources)
        jobs = ((*batch, pool.submit(_encode, tokenizer, batch[1], workers)) for batch in batches)
        ahead: Iterator[Any] = chain(jobs, [None])  # taken in pairs, so the next job has always started
        for (path, texts, keys, job), _ in pairwise(ahead):
            ids, lengths = job.result()
            held = np.repeat(keys < np.uint64(held_out), lengths)
            train.write(ids[~held])
            validation.write(ids[held])
            lowest, highest = min(lowest, int(keys.min())), max(highest, int(keys.max()))
            for name, count in zip(_TALLIES, (len(texts), len(ids), sum(map(len, texts))), strict=True):
                sources[str(path)][name] += count
    meta = {
        **{name: sum(source[name] for source in sources.values()) for name in _TALLIES},
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "dtype": token_dtype(tokenizer.vocab_size).name,
        "shards": train.sizes | validation.sizes,
        "skipped": dict(sum((Counter(source["skipped"]) for source in sources.values()), Counter[str]())),
        "sources": sources,
    }
    return meta, lowest, highest
