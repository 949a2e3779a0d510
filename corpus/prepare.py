"""Raw files to a data folder: choose a tokenizer, decide what is held out, and write the shards."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cli import Flags, UserError, flag, flags_for, notice
from corpus.filtering import Filter, read_pieces
from corpus.reading.encodings import Encodings
from corpus.reading.files import digest
from corpus.reading.progress import progress
from corpus.reading.reader import Reader
from corpus.reading.refusals import TEXT
from corpus.reading.round_trip import RoundTrip
from corpus.rows import DATA_VERSION
from corpus.shards import ShardWriter, build_once, token_dtype
from corpus.tokenizer_sample import TextSample, draw_sample
from corpus.tokenizing import tokenized
from storage import read_json
from tokenizer.base import Tokenizer
from tokenizer.load import load_tokenizer
from tokenizer.pieces import PieceTokenizer
from tokenizer.train import train_tokenizer

_HELD_OUT = 2**64 // 100  # documents whose hash is below this, so that every folder holds out the same ones
_FEW_PAGES = 100  # with fewer documents, no file is held out whole: its owner wants each page learnt
_FEW = 10_000  # with fewer documents, that 1% may be none of them, or much of the text
# (Up to these bytes, pieces). The output layer stays smaller than the other layers of a model for that text.
VOCAB_SIZES = [(200_000, 2048), (50_000_000, 4096), (170_000_000, 8192), (400_000_000, 16_384)]
_LARGEST_VOCABULARY = 32_000
_TALLIES = ("documents", "tokens", "characters")
Meta = dict[str, Any]  # what meta.json holds; see docs/formats.md


@dataclass(frozen=True, kw_only=True)
class ShardSettings(Flags):
    vocab_size: int | None = flag(most=10**6)
    """Pieces in the tokenizer to train. Default: from 2,048 to 32,000, by the size of the corpus."""
    tokenizer: Path | None = None
    """Use this tokenizer and train none: a .model file, a data folder, or what --init_from takes."""
    text_field: str | None = None
    """The field or column that holds the text, where it is not recognised."""
    encoding: tuple[str, ...] = ("utf-8",)
    """Such as gb18030, big5, cp1252 or utf-16: one for all the sources, or one for each."""
    split: Literal["lines"] | None = None
    """lines: each line of a .txt or .md file is a document."""
    min_chars: int = flag(default=1, least=0, most=10**6)
    """Drop documents with fewer characters."""
    dedup: Literal["none", "exact", "near"] = "exact"
    """Drop documents that repeat an earlier one: exactly, or also nearly (by MinHash)."""
    workers: int | None = flag(most=1024)
    """Threads that tokenize. They do not change the result. Default: one for each core."""
    skip_bad_records: bool = False
    """Count records that cannot be read and go on, instead of stopping at the first."""


class Inputs(NamedTuple):
    files: Sequence[Path]
    val_files: Sequence[Path] = ()  # if there are any, nothing else is held out
    encodings: Encodings = Encodings()

    def reader(self, flags: ShardSettings) -> Reader:
        return Reader(self.encodings, **flags_for(Reader, flags))


class _Pieces(NamedTuple):
    """A corpus's first documents, or pieces of long ones, by the keys of their content."""

    sizes: Counter[int]  # in tokens
    by_file: dict[Path, set[int]]


def revision_of(folder: Path) -> int:
    """Of the rules that made a data folder, by which a repeated command must find the same files."""
    if not (folder / "meta.json").exists():
        return DATA_VERSION
    return read_json(folder / "meta.json").get("revision", 2)  # the last that did not record it


def prepare(
    files: Sequence[Path],
    folder: Path,
    flags: ShardSettings,
    val_files: Sequence[Path] = (),
    encodings: Encodings | None = None,
) -> Meta:
    """Make the data folder and return its meta. One made from the same files and flags is kept."""
    inputs = Inputs(files, val_files, encodings or Encodings(flags.encoding))
    brought = load_tokenizer(flags.tokenizer) if flags.tokenizer else None
    origin = flags_for(ShardSettings, flags)
    del origin["typed"], origin["workers"]  # these do not change the result
    origin["tokenizer"] = brought.fingerprint if brought else None
    origin["encoding"] = " ".join(flags.encoding)
    origin["files"] = _stamp(files)
    origin["val_data"] = _stamp(val_files) if val_files else None

    def build(partial: Path) -> Meta:
        inputs.reader(flags).refuse_absent_fields([*files, *val_files], TEXT)
        tokenizer = brought or _train_tokenizer(inputs, flags)
        meta = _write_splits(inputs, partial, flags, tokenizer)
        if isinstance(tokenizer, PieceTokenizer) and not brought:
            (partial / "tokenizer.model").write_bytes(tokenizer.model_bytes)
        else:  # with its chat format and settings
            tokenizer.save(partial)
        return meta | {"recipe": origin, "revision": DATA_VERSION}

    built = build_once(folder, build)
    meta = read_json(folder / "meta.json", "recipe")
    differing = [name for name in origin if meta["recipe"].get(name) != origin[name]]
    if differing:
        raise UserError(
            f"{folder} holds other data (it differs in: {', '.join(differing)}), and is left as it is. "
            "Choose another --out_dir, or remove that folder."
        )
    if not built:
        notice(f"{folder} was already made from these files and settings")
    return meta


def _stamp(files: Sequence[Path]) -> str:
    """Changes when a file does, without reading any."""
    stamps = []
    for path in files:
        status = path.stat()
        stamps.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return digest(stamps)


def _train_tokenizer(inputs: Inputs, flags: ShardSettings) -> Tokenizer:
    sample = sample_text(inputs, flags)
    count = flags.vocab_size or default_vocab_size(sample.corpus_size)
    megabytes = f"{sample.size / 1e6:.2f} of {sample.corpus_size / 1e6:.2f} MB"
    notice(f"training a tokenizer of {count:,} pieces on {megabytes} of text")
    return train_tokenizer(sample.texts, count)


def sample_text(inputs: Inputs, flags: ShardSettings) -> TextSample:
    files = inputs.files
    reader = inputs.reader(flags)
    with progress("sampling", files) as bar:
        reader.on_progress = bar.update
        texts = (piece.text for path in files for piece in read_pieces(reader, path, flags.min_chars))
        sample = draw_sample(texts)
    if not sample.texts:
        raise _nothing_found(files, reader.counts)
    return sample


def default_vocab_size(corpus_bytes: int) -> int:
    for most_bytes, count in VOCAB_SIZES:
        if corpus_bytes <= most_bytes:
            return count
    return _LARGEST_VOCABULARY


def _write_splits(inputs: Inputs, folder: Path, flags: ShardSettings, tokenizer: Tokenizer) -> Meta:
    """Hold out `val_files`, or else 1% of the documents."""
    meta, pieces = _write_shards(inputs, folder, flags, tokenizer, _in_one_percent)
    for split in (inputs.val_files, inputs.files):
        documents = sum(meta["sources"][str(path)]["documents"] for path in split)
        if split and not documents:
            raise _nothing_found(split, meta["skipped"])
    if inputs.val_files or len(pieces.sizes) >= _FEW:
        return meta

    # Only now is the corpus known to be small. If the 1% was a poor choice, a second pass costs little.
    held_keys = _hold_out_of_few(pieces)
    if held_keys != set(filter(_in_one_percent, pieces.sizes)):
        for shard in meta["shards"]:
            (folder / shard).unlink()
        meta, _ = _write_shards(inputs, folder, flags, tokenizer, lambda key: key in held_keys)
    return meta


def _in_one_percent(key: int) -> bool:
    return key < _HELD_OUT


def _hold_out_of_few(pieces: _Pieces) -> set[int]:
    """The keys to hold out: one at least where any can be spared, and none that is much of the text."""
    sizes = pieces.sizes
    limit = max(sizes.total() / 4, min(sizes.values()))
    spare = {key for key, size in sizes.items() if size <= limit}
    if len(sizes) < _FEW_PAGES:
        for keys in pieces.by_file.values():
            if len(keys) == 1:
                spare -= keys
    held = sorted(filter(_in_one_percent, spare)) or sorted(spare)[:1]
    return set(held[: len(sizes) - 1])  # one document at least is trained on


def _nothing_found(files: Sequence[Path], skipped: dict[str, int]) -> UserError:
    place = f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else str(files[0])
    dropped = "".join(f"; {reason}: {count:,}" for reason, count in skipped.items())
    return UserError(
        f"{place}: found 0 tokens{dropped}. At least 2 are needed here, and pretraining needs "
        "--max_seq_len + 1. Bring files that hold text, in UTF-8 or with --encoding."
    )


def _write_shards(
    inputs: Inputs, folder: Path, flags: ShardSettings, tokenizer: Tokenizer, holds_out: Callable[[int], bool]
) -> tuple[Meta, _Pieces]:
    """`holds_out` serves where there are no `val_files`."""
    files, val_files, _ = inputs
    reader = inputs.reader(flags)
    if flags.tokenizer:  # one that we train loses nothing
        reader.round_trip = RoundTrip(tokenizer)
    documents = Filter(reader, flags.min_chars, flags.dedup)
    train = ShardWriter(folder, "train", tokenizer)
    validation = ShardWriter(folder, "val", tokenizer)
    val_paths = set(val_files)
    sources: dict[Path, Any] = {path: dict.fromkeys(_TALLIES, 0) for path in (*files, *val_files)}
    pieces = _Pieces(Counter(), defaultdict(set))

    batches = documents.batches(files, val_files)
    for path, piece, key, ids in tokenized(batches, tokenizer, flags.workers):
        is_held_out = path in val_paths if val_paths else holds_out(key)
        writer = validation if is_held_out else train
        tokens = writer.add((str(path), piece.document), ids)
        source = sources[path]
        source["tokens"] += tokens
        source["characters"] += len(piece.text)
        if len(pieces.sizes) < _FEW:
            pieces.sizes[key] += tokens
            pieces.by_file[path].add(key)

    for path, source in sources.items():
        source["documents"] = documents.kept[path]
        source["skipped"] = documents.skipped[path]
    totals = {tally: sum(source[tally] for source in sources.values()) for tally in _TALLIES}
    meta = {
        **totals,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "dtype": token_dtype(tokenizer.vocab_size).name,
        "shards": train.finish() | validation.finish(),
        "skipped": sum(documents.skipped.values(), Counter()),
        "sources": {str(path): source for path, source in sources.items()},
        "notes": reader.notes(),
    }
    return meta, pieces
