"""Data folders, and folders of bare .bin files, as sequences for pretraining."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cli import UserError, command
from corpus.mixing import Mix, check_weights, shuffled
from corpus.reading.files import Splits, refuse_lfs_pointer, tell_splits
from corpus.rows import DATA_VERSION, IGNORE, Data, Row, Rows
from corpus.shards import Span, TokenStream, token_dtype
from storage import read_json
from tokenizer.load import Tokenizer, load_tokenizer

_MOST_HELD_OUT = 1_000_000  # tokens at the end of a bare file; else a hundredth of it


class _Spans(NamedTuple):
    """A folder's tokens."""

    train: list[Span]
    validation: list[Span]
    notes: list[str]  # for the log


@dataclass
class _Windows:
    """A token stream cut into sequences. Each one's last target is the next one's first input."""

    stream: TokenStream
    length: int
    count: int
    shuffle_key: str

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        ids = self.stream.read(*self._bounds(index))
        inputs = np.zeros(self.length, np.int64)
        targets = np.full(self.length, IGNORE, np.int64)
        inputs[: len(ids) - 1] = ids[:-1]
        targets[: len(ids) - 1] = ids[1:]
        return Row(inputs, targets, None)

    def locate(self, index: int) -> str:
        spans = self.stream.spans(*self._bounds(index))
        return " and ".join(f"{path}, tokens {start:,} to {stop - 1:,}" for path, start, stop in spans)

    def _bounds(self, index: int) -> tuple[int, int]:
        start = shuffled(index, self.count, self.shuffle_key) * self.length
        return start, start + self.length + 1


def load_pretraining(
    folders: list[Path], weights: Sequence[float], tokenizer: Tokenizer, length: int, seed: int, version: int
) -> Data:
    """Without `weights`, each folder's share is its size, so an epoch is one pass over each."""
    check_weights(weights, len(folders), "--data_dir")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError("--data_dir names a folder twice. To see more of it, use --data_weights.")
    train: dict[str, Rows] = {}
    validation: dict[str, Rows] = {}
    summary = []
    fingerprints = []  # what each folder's would be alone
    digest = hashlib.sha256(tokenizer.fingerprint.encode())
    for number, folder in enumerate(folders):
        spans = _spans(folder, token_dtype(tokenizer.vocab_size).itemsize, version)
        stream = TokenStream(spans.train, tokenizer.vocab_size)
        held = TokenStream(spans.validation, tokenizer.vocab_size)
        if len(stream) <= length:
            raise UserError(
                f"{folder}: found {len(stream):,} training tokens, and one sequence needs {length + 1:,}. "
                "Bring more text, or lower --max_seq_len."
            )
        # The first token is no target. Training takes whole sequences, and validation a short last one too.
        whole_rows = (len(stream) - 1) // length
        train[str(folder)] = _Windows(stream, length, whole_rows, shuffle_key=f"{seed} {number}")
        held_rows = math.ceil((len(held) - 1) / length)
        if held_rows > 0:
            validation[str(folder)] = _Windows(held, length, held_rows, shuffle_key="validation")
        rest = f"{len(held):,} for validation" if len(held) > 1 else "too few documents to hold any out"
        summary += [f"{folder}: {len(stream):,} tokens for training, {rest}", *spans.notes]
        content = (stream.fingerprint() + held.fingerprint()).encode()
        digest.update(content)
        fingerprints.append(hashlib.sha256(tokenizer.fingerprint.encode() + content).hexdigest())
    mix = Mix(train, weights or [len(rows) for rows in train.values()], fingerprints)
    return Data(mix, validation, digest.hexdigest(), summary)


def is_data_folder(path: Path) -> bool:
    return (path / "meta.json").exists() and any(path.glob("train_*.bin"))


def held_out_tokens(folder: Path, tokenizer: Tokenizer) -> TokenStream:
    """A data folder's validation tokens, for a model that has `tokenizer`."""
    if not _made_with(folder, tokenizer):
        raise UserError(
            f"{folder} was made with another tokenizer than the model's. Score the text files instead, "
            "or make the folder again with --tokenizer MODEL."
        )
    return TokenStream(_spans(folder).validation, tokenizer.vocab_size)


def count_tokens(folders: Sequence[Path]) -> int:
    """Training tokens, from sizes alone. Bare files are taken to hold two bytes a token."""
    return sum(span.stop - span.start for folder in folders for span in _spans(folder).train)


def _made_with(folder: Path, tokenizer: Tokenizer) -> bool:
    meta = read_json(folder / "meta.json", "tokenizer_fingerprint")
    return meta["tokenizer_fingerprint"] == tokenizer.fingerprint


def shared_tokenizer(folders: Sequence[Path], named: Sequence[Path] = ()) -> Tokenizer:
    """The first of those `named`, or else the folders'. All must be the same. Bare .bin files bring none."""
    found = {place: load_tokenizer(place) for place in named}
    for folder in folders:
        if (folder / "meta.json").exists():
            found[folder] = load_tokenizer(folder)
            if not _made_with(folder, found[folder]):
                raise UserError(
                    f"{folder / 'tokenizer.model'} is not the tokenizer that made the shards beside it. "
                    "Put that one back, or run data_process.py again."
                )
        elif _bare_files(folder) and not named:
            raise UserError(f"{folder} holds bare .bin files. Name their tokenizer with --tokenizer.")
    origin, tokenizer = next(iter(found.items()))
    others = [place for place in found if found[place].fingerprint != tokenizer.fingerprint]
    if others:
        remedy = f"Prepare it again: {command('data_process')} ... --tokenizer {origin}"
        raise UserError(f"{others[0]} was made with another tokenizer than {origin}'s. {remedy}")
    return tokenizer


def _bare_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    visible = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    files = [path for path in visible if path.suffix.lower() == ".bin"]
    if not files:
        cause = "holds no meta.json and no .bin files" if folder.exists() else "does not exist"
        raise UserError(
            f"{folder} {cause}. If the data has moved, name its place with --data_dir. "
            f"To make a data folder: {command('data_process')} YOUR_FILES"
        )
    return files


def _spans(folder: Path, bare_bytes: int | None = None, version: int = DATA_VERSION) -> _Spans:
    """`bare_bytes` are those of a token in a bare file, if the tokenizer is known."""
    return (
        _shard_spans(folder) if (folder / "meta.json").exists() else _bare_spans(folder, bare_bytes, version)
    )


def _shard_spans(folder: Path) -> _Spans:
    spans = _Spans([], [], [])
    meta = read_json(folder / "meta.json", "shards", "dtype")
    for name, tokens in meta["shards"].items():
        path = folder / name
        size = path.stat().st_size if path.exists() else 0
        expected = tokens * np.dtype(meta["dtype"]).itemsize
        if size != expected:
            remedy = "Copy it again, or run data_process.py again"
            raise UserError(f"{path} has {size:,} bytes, and meta.json says {expected:,}. {remedy}.")
        split = spans.validation if name.startswith("val") else spans.train
        split.append(Span(path, 0, tokens))
    return spans


def _bare_spans(folder: Path, token_bytes: int | None, version: int) -> _Spans:
    """A file such as val.bin is held out whole. Where there is none, the end of each file is."""
    files = _bare_files(folder)
    splits = tell_splits(str(folder), files) if version > 1 else Splits(str(folder), files)
    spans = _Spans([], [], splits.notes())
    for path in splits.train:
        tokens = _count_bare_tokens(path, token_bytes)
        held_out = 0 if splits.validation else min(tokens // 100, _MOST_HELD_OUT)
        spans.train.append(Span(path, 0, tokens - held_out))
        spans.validation.append(Span(path, tokens - held_out, tokens))
    for path in splits.validation:
        spans.validation.append(Span(path, 0, _count_bare_tokens(path, token_bytes)))
    return spans


def _count_bare_tokens(path: Path, token_bytes: int | None) -> int:
    refuse_lfs_pointer(path)
    tokens, spare_bytes = divmod(path.stat().st_size, token_bytes or 2)
    if spare_bytes:
        raise UserError(f"{path} ends in the middle of a token. Copy it again.")
    head = np.fromfile(path, "<u2", 1024)
    looks_wider = len(head) == 1024 and head[::2].any() and not head[1::2].any()  # every second value is 0
    if token_bytes == 2 and looks_wider:
        raise UserError(f"{path} holds ids wider than this tokenizer's 2 bytes. Save them as uint16.")
    return tokens
