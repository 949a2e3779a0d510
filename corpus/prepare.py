"""Raw files to a data folder: choose a tokenizer, clean, hold out, tokenize, write shards."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cli import Flags, UserError, flag, flags_for, notice
from corpus.duplicates import Index, band_keys, content_key
from corpus.reading.cleaning import RoundTrip
from corpus.reading.file_formats import Continuation, pieces
from corpus.reading.files import digest, progress
from corpus.reading.reader import Reader
from corpus.shards import ShardWriter, build_once, token_dtype
from storage import read_json
from tokenizer.base import Tokenizer
from tokenizer.load import load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer

_HELD_OUT = 2**64 // 100  # documents whose hash is below this, so that every folder holds out the same ones
_FEW = 10_000  # with fewer documents, that 1% may be none of them, or much of the text
_SAMPLE_BYTES = 20_000_000  # of text, to train the tokenizer on
# (Up to these bytes, pieces). The output layer stays smaller than the other layers of a model for that text.
VOCAB_SIZES = [(200_000, 2048), (50_000_000, 4096), (170_000_000, 8192), (400_000_000, 16_384)]
_BATCH_CHARACTERS = 2_000_000
_TALLIES = ("documents", "tokens", "characters")
_Batch = list[tuple[int, str]]  # each text with the number of its document, which a long one's pieces share


@dataclass(frozen=True, kw_only=True)
class ShardSettings(Flags):
    vocab_size: int | None = flag(most=10**6)
    """Pieces in the tokenizer to train. Default: from 2,048 to 32,000, by the size of the corpus."""
    tokenizer: Path | None = None
    """Use this tokenizer and train none: a .model file, a data folder, or what --init_from takes."""
    text_field: str | None = None
    """The field or column that holds the text, where it is not recognised."""
    encoding: str = "utf-8"
    """The files' encoding, such as gb18030 or utf-16."""
    min_chars: int = flag(default=1, least=0, most=10**6)
    """Drop documents with fewer characters."""
    dedup: Literal["none", "exact", "near"] = "exact"
    """Drop documents that repeat an earlier one: exactly, or also nearly (by MinHash)."""
    workers: int | None = flag(most=1024)
    """Threads that tokenize. They do not change the result. Default: one for each core."""
    skip_bad_records: bool = False
    """Count records that cannot be read and go on, instead of stopping at the first."""


def prepare(files: Sequence[Path], folder: Path, flags: ShardSettings, held: Sequence[Path] = ()) -> dict:
    """Make the data folder and return its meta. One made from the same files and flags is kept.

    If files are `held` out, nothing else is.
    """
    brought = load_tokenizer(flags.tokenizer) if flags.tokenizer else None
    origin = flags_for(ShardSettings, flags) | {"tokenizer": brought and brought.fingerprint}
    origin |= {"files": _stamp(files), "val_data": _stamp(held) if held else None}
    del origin["typed"], origin["workers"]

    def build(partial: Path) -> dict[str, Any]:
        tokenizer = brought or _train_tokenizer(files, flags)
        meta, sizes = _write_shards(files, held, partial, flags, tokenizer, None)
        for split in filter(None, (held, files)):
            if not any(meta["sources"][str(path)]["documents"] for path in split):
                raise _nothing_found(split, meta["skipped"])
        if not held and (keys := _hold_out_of_few(sizes)) is not None:
            for shard in meta["shards"]:
                (partial / shard).unlink()
            meta, _ = _write_shards(files, (), partial, flags, tokenizer, keys)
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
    return digest([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files])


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


def _batches(reader: Reader, path: Path, min_chars: int) -> Iterator[_Batch]:
    batch, size, number = [], 0, 0
    for _, text in reader.documents(path):
        number += not isinstance(text, Continuation)
        if len(text) < min_chars:
            reader.counts["too short"] += 1
            continue
        batch.append((number, text))
        size += len(text) + 100  # a document has a cost of its own, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _train_tokenizer(files: Sequence[Path], flags: ShardSettings) -> Tokenizer:
    """Train on the pieces of text with the highest keys: an even sample of all files, without repeats."""
    sample: dict[int, bytes] = {}
    heap: list[int] = []
    total = size = 0  # bytes read, and bytes in the sample
    floor = -1  # the highest key that has left the sample
    reader = Reader(**flags_for(Reader, flags))
    with progress("sampling", files) as bar:
        reader.on_progress = bar.update
        batches = (batch for path in files for batch in _batches(reader, path, flags.min_chars))
        for piece in (piece.encode() for batch in batches for _, text in batch for piece in pieces(text)):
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
    count = flags.vocab_size or next((count for most, count in VOCAB_SIZES if total <= most), 32_000)
    notice(f"training a tokenizer of {count:,} pieces on {size / 1e6:.2f} of {total / 1e6:.2f} MB of text")
    return train_tokenizer([sample[key].decode() for key in sorted(sample)], count)


def _cleaned(
    files: Sequence[Path], val_files: Sequence[Path], flags: ShardSettings, reader: Reader, sources: dict
) -> Iterator[tuple[Path, _Batch, np.ndarray]]:
    """Batches of the documents that are kept, with their keys. What is dropped is counted in `sources`."""
    exact, near, held = Index(), Index(), Index()

    def drop(reason: str, found: np.ndarray) -> None:
        """`found` has an entry for each document that is still kept."""
        kept[kept.nonzero()] = ~found
        reader.counts[reason] += int(found.sum())

    with progress("tokenizing", [*val_files, *files]) as bar:
        reader.on_progress = bar.update
        for path in (*val_files, *files):  # so that of two copies, the one in training is dropped
            reader.counts.clear()
            for batch in _batches(reader, path, flags.min_chars):
                keys = np.array([content_key(text.strip().encode()) for _, text in batch], np.uint64)
                kept = np.ones(len(batch), bool)
                if path in val_files:
                    held.add(keys[:, None])
                else:
                    drop("also in --val_data", held.holds(keys))
                if flags.dedup != "none":
                    drop("duplicate", exact.add(keys[:, None])[kept])
                if flags.dedup == "near":
                    drop("near duplicate", near.add(band_keys([text for _, text in compress(batch, kept)])))
                if kept.any():
                    yield path, list(compress(batch, kept)), keys[kept]
            sources[str(path)]["skipped"] = +reader.counts  # a copy, without the zeros


def _encode(tokenizer: Tokenizer, batch: _Batch, workers: int | None) -> list[list[int]]:
    """Some tokenizers put a space before a text. A continuation gets none: it is encoded after a line end."""
    line_end = tokenizer.encode("\n")
    texts = ["\n" + text if isinstance(text, Continuation) else text for _, text in batch]
    encoded = tokenizer.encode_batch(texts, workers or os.cpu_count() or 1)
    for at, ((_, text), ids) in enumerate(zip(batch, encoded, strict=True)):
        if isinstance(text, Continuation):
            encoded[at] = ids[len(line_end) :] if ids[: len(line_end)] == line_end else tokenizer.encode(text)
    return encoded


def _write_shards(
    files: Sequence[Path],
    val_files: Sequence[Path],
    folder: Path,
    flags: ShardSettings,
    tokenizer: Tokenizer,
    held_keys: set[int] | None,
) -> tuple[dict[str, Any], Counter[int]]:
    """Hold out `val_files`, else `held_keys`, else 1%. Returns the meta, and the first documents' lengths."""
    train, validation = (ShardWriter(folder, split, tokenizer) for split in ("train", "val"))
    sources: dict[str, Any] = {str(path): dict.fromkeys(_TALLIES, 0) for path in (*files, *val_files)}
    sizes: Counter[int] = Counter()
    reader = Reader(**flags_for(Reader, flags))
    reader.round_trip = RoundTrip(tokenizer) if flags.tokenizer else None  # one that we train loses nothing
    # The tokenizer lets go of the GIL, so with two batches under way it works while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        batches = _cleaned(files, val_files, flags, reader, sources)
        jobs = ((*batch, pool.submit(_encode, tokenizer, batch[1], flags.workers)) for batch in batches)
        ahead: Iterator[Any] = chain(jobs, [None])  # taken in pairs, so the next job has always started
        for (path, batch, keys, job), _ in pairwise(ahead):
            name, is_val_file = str(path), path in val_files
            for (number, text), key, ids in zip(batch, keys.tolist(), job.result(), strict=True):
                drawn = key < _HELD_OUT if held_keys is None else key in held_keys
                writer = validation if (is_val_file if val_files else drawn) else train
                tokens = writer.add((name, number), ids)
                sources[name]["documents"] += 1
                sources[name]["tokens"] += tokens
                sources[name]["characters"] += len(text)
                if len(sizes) < _FEW:
                    sizes[key] += tokens
    meta = {
        **{name: sum(source[name] for source in sources.values()) for name in _TALLIES},
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "dtype": token_dtype(tokenizer.vocab_size).name,
        "shards": train.finish() | validation.finish(),
        "skipped": sum((source["skipped"] for source in sources.values()), Counter()),
        "sources": sources,
        "notes": reader.notes(),
    }
    return meta, sizes
