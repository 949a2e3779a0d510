"""Data folders, and folders of bare .bin files, as sequences for pretraining."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cli import UserError, command
from corpus.mixing import Mix, check_weights, shuffled
from corpus.reading.files import Splits, refuse_lfs_pointer, tell_splits
from corpus.rows import DATA_VERSION, IGNORE, Data, Row, Rows
from corpus.shards import Span, TokenStream, token_dtype
from storage import read_json
from tokenizer.load import Tokenizer, load_tokenizer

_MOST_HELD_OUT = 1_000_000  # tokens at the end of a bare file; else a hundredth of it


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
        *splits, notes = _splits(folder, token_dtype(tokenizer.vocab_size).itemsize, version)
        stream, held = (TokenStream(spans, tokenizer.vocab_size) for spans in splits)
        if len(stream) <= length:
            raise UserError(
                f"{folder}: found {len(stream):,} training tokens, and one sequence needs {length + 1:,}. "
                "Bring more text, or lower --max_seq_len."
            )
        train[str(folder)] = _Windows(stream, length, (len(stream) - 1) // length, f"{seed} {number}")
        if (count := math.ceil((len(held) - 1) / length)) > 0:
            validation[str(folder)] = _Windows(held, length, count, "validation")
        rest = f"{len(held):,} for validation" if len(held) > 1 else "too few documents to hold any out"
        summary += [f"{folder}: {len(stream):,} tokens for training, {rest}", *notes]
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
    return TokenStream(_splits(folder)[1], tokenizer.vocab_size)


def count_tokens(folders: Sequence[Path]) -> int:
    """Training tokens, from sizes alone. Bare files are taken to hold two bytes a token."""
    return sum(span.stop - span.start for folder in folders for span in _splits(folder)[0])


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
    if others := [place for place, own in found.items() if own.fingerprint != tokenizer.fingerprint]:
        remedy = f"Prepare it again: {command('data_process')} ... --tokenizer {origin}"
        raise UserError(f"{others[0]} was made with another tokenizer than {origin}'s. {remedy}")
    return tokenizer


def _bare_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    files = [one for one in paths if one.suffix.lower() == ".bin" and one.is_file() and one.name[0] != "."]
    if not files:
        cause = "holds no meta.json and no .bin files" if folder.exists() else "does not exist"
        raise UserError(
            f"{folder} {cause}. If the data has moved, name its place with --data_dir. "
            f"To make a data folder: {command('data_process')} YOUR_FILES"
        )
    return files


def _splits(folder: Path, bare_width: int | None = None, version: int = DATA_VERSION) -> tuple[list, ...]:
    """A folder's training and validation spans, checked against the files' sizes, and notes for the log."""
    train: list[Span] = []
    validation: list[Span] = []
    if (folder / "meta.json").exists():
        meta = read_json(folder / "meta.json", "shards", "dtype")
        for name, tokens in meta["shards"].items():
            path = folder / name
            size = path.stat().st_size if path.exists() else 0
            expected = tokens * np.dtype(meta["dtype"]).itemsize
            if size != expected:
                remedy = "Copy it again, or run data_process.py again"
                raise UserError(f"{path} has {size:,} bytes, and meta.json says {expected:,}. {remedy}.")
            (validation if name.startswith("val") else train).append(Span(path, 0, tokens))
        return train, validation, []
    files = _bare_files(folder)
    splits = tell_splits(str(folder), files) if version > 1 else Splits(str(folder), files)
    for path in (*splits.train, *splits.validation):
        refuse_lfs_pointer(path)
        tokens, odd = divmod(path.stat().st_size, bare_width or 2)
        if odd:
            raise UserError(f"{path} ends in the middle of a token. Copy it again.")
        head = np.fromfile(path, "<u2", 1024)  # of wider ids, every second value would be 0
        if bare_width == 2 and len(head) == 1024 and head[::2].any() and not head[1::2].any():
            raise UserError(f"{path} holds ids wider than this tokenizer's 2 bytes. Save them as uint16.")
        edge = tokens - min(tokens // 100, _MOST_HELD_OUT)
        if splits.validation:
            edge = 0 if path in splits.validation else tokens
        train.append(Span(path, 0, edge))
        validation.append(Span(path, edge, tokens))
    return train, validation, splits.notes()
