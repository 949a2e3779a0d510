"""The entries of --data for fine-tuning: each is held out of and packed by itself, and then all are mixed."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cli import UserError
from corpus.examples import Examples, file_digest
from corpus.mixing import Mix, check_weights
from corpus.packing import PackedRows, Pairs, pack, pack_pairs
from corpus.reading.files import Splits, digest, find_splits
from corpus.rows import Data

_FEWEST_TO_HOLD_OUT = 100  # distinct examples in an entry
_MOST_HELD_OUT = 1000


@dataclass
class _Corpus:
    """All the examples, of which there are N."""

    paths: list[Path]
    digests: list[str]  # of each file, with whether it is for validation
    tokens: Path
    entries: np.ndarray  # (N, conversations in each)
    sources: list[Splits]  # the entries of --data, and last any --val_data
    source_of: np.ndarray  # (N,) each example's number among those
    in_val_file: np.ndarray  # (N,) bool


class _HoldOut(NamedTuple):
    training: np.ndarray  # (N,) bool
    validation: np.ndarray  # (N,) bool. An example that is in neither is a copy of one that is held out


def load_finetuning(*arguments: Any, **options: Any) -> Data:
    """The arguments are the fields of `Examples`."""
    examples = Examples(*arguments, **options)
    check_weights(examples.data_weights, len(examples.files), "--data")
    corpus = _read(examples)
    if examples.rules.pools_small_entries and not examples.data_weights:
        corpus = _with_small_entries_pooled(corpus)
    split = _hold_out(corpus, examples)
    is_mix = sum(bool(source.train) for source in corpus.sources) > 1

    train: dict[str, Any] = {}
    validation: dict[str, Any] = {}
    summary = []
    for number, source in enumerate(corpus.sources):
        in_source = corpus.source_of == number
        training = in_source & split.training
        held_out = in_source & split.validation
        is_empty = not training.any() if source.train else not held_out.any()
        if source.files and is_empty:
            if (in_source & ~corpus.in_val_file).any():
                remedy = "Hold out a part"
                raise UserError(f"{source.name}: every {examples.name} is also in --val_data. {remedy}.")
            raise examples.nothing_left(source.name)

        prefix = f"{source.name}, " if is_mix else ""
        if source.train:
            rows = _packed(corpus, training, examples, shuffle_key=str(examples.seed))
            train[source.name] = rows
            summary.append(f"{prefix}training: {_size(rows, examples)}")
        if held_out.any():
            rows = _packed(corpus, held_out, examples, shuffle_key="validation")
            validation[source.name if is_mix else "held out"] = rows
            summary.append(f"{prefix}validation: {_size(rows, examples)}")
        elif not examples.val_data:
            summary.append(f"{prefix}nothing is held out: too few distinct {examples.name}s")
        summary += source.notes()

    # Runs store the fingerprint, so a change here keeps them from resuming.
    if examples.pairs or is_mix:  # by the packed order, in which DPO stores its reference log-probabilities
        content = f"{examples.length} {split.training.sum()}".encode()
        content += b"".join(map(_packed_keys, [*train.values(), *validation.values()]))
    else:
        keys = corpus.entries["key"][:, 0]
        content = f"{examples.length} ".encode() + np.sort(keys).tobytes()
        content += np.sort(keys[corpus.in_val_file]).tobytes()
    return Data(
        train=_mixed(train, examples),
        validation=validation,
        fingerprint=hashlib.sha256(content).hexdigest(),
        summary=summary + examples.summary(),
        files_fingerprint=digest(sorted(corpus.digests)),
        length=examples.length,
        answer_tokens=float(corpus.entries["targets"].mean()),
        system=examples.system,
    )


def _read(examples: Examples) -> _Corpus:
    sources = find_splits(examples.files, examples.val_data, plain_text=False, version=examples.version)
    paths: list[Path] = []
    source_of_file: list[int] = []
    is_val_file: list[bool] = []
    for number, source in enumerate(sources):
        paths += source.files
        source_of_file += [number] * len(source.files)
        is_val_file += [False] * len(source.train) + [True] * len(source.validation)
    for path, times in Counter(map(Path.resolve, paths)).items():
        if times > 1:
            raise UserError(f"--data names {path} twice. To see more of a file, use --data_weights.")

    digests = [f"{held} {file_digest(path)}" for held, path in zip(is_val_file, paths, strict=True)]
    tokens, entries = examples.load(paths, digests)
    file_of = entries["file"][:, 0]
    source_of = np.array(source_of_file)[file_of]
    in_val_file = np.array(is_val_file)[file_of]
    return _Corpus(paths, digests, tokens, entries, sources, source_of, in_val_file)


def _with_small_entries_pooled(corpus: _Corpus) -> _Corpus:
    """A shell makes an entry of each file in chats/*.json. Together they are what their folder would be."""
    sizes = np.bincount(corpus.source_of, minlength=len(corpus.sources))
    small = {}
    for number, source in enumerate(corpus.sources):
        if source.train and not source.validation and sizes[number] < _FEWEST_TO_HOLD_OUT:
            small[number] = source
    if len(small) < 2:
        return corpus

    first = min(small)
    pool = Splits(
        name=f"{small[first].name} and {len(small) - 1:,} more",
        train=[path for source in small.values() for path in source.train],
        unread=[path for source in small.values() for path in source.unread],
    )
    sources = [pool]
    new_number = np.zeros(len(corpus.sources), int)  # 0 is the pool's
    for number, source in enumerate(corpus.sources):
        if number not in small:
            new_number[number] = len(sources)
            sources.append(source)
    return replace(corpus, sources=sources, source_of=new_number[corpus.source_of])


def _hold_out(corpus: _Corpus, examples: Examples) -> _HoldOut:
    """Validate on the files that are meant for it, and on a few examples of each entry that has none."""
    keys = corpus.entries["key"][:, 0]
    groups = corpus.entries["group"][:, 0]
    drawn = np.zeros(len(keys), bool) if examples.val_data else _draw(corpus, examples)
    left_for_training = ~drawn & ~corpus.in_val_file
    trained_elsewhere = np.isin(groups, groups[left_for_training])  # as by an entry too small to draw from
    validation = corpus.in_val_file | (drawn & ~trained_elsewhere)

    training = ~np.isin(keys, keys[validation])
    if leaked := int((~training & ~validation).sum()):
        examples.reader.counts["dropped: also in --val_data"] = leaked
    if examples.rules.separates_entries:  # in which each example that is held out counts once
        held = np.flatnonzero(validation)
        source_and_key = np.rec.fromarrays([corpus.source_of[held], keys[held]])
        _, firsts = np.unique(source_and_key, return_index=True)
        copies = np.delete(held, firsts)
        validation[copies] = False
    return _HoldOut(training, validation)


def _draw(corpus: _Corpus, examples: Examples) -> np.ndarray:
    """(N,) bool: each entry's examples with the lowest hashes. So copies fall on the same side."""
    keys = corpus.entries["key"][:, 0]
    groups = corpus.entries["group"][:, 0]
    one_in = 20 if examples.pairs else 50  # an accuracy needs more examples than a loss does
    spares_small_entries = examples.rules.separates_entries or not examples.pairs
    fewest = _FEWEST_TO_HOLD_OUT if spares_small_entries else 1
    drawn = np.zeros(len(keys), bool)
    for number, source in enumerate(corpus.sources):
        in_source = corpus.source_of == number
        if source.validation or len(np.unique(keys[in_source])) < fewest:
            continue
        ascending = np.unique(groups[in_source])
        count = min(len(ascending) // one_in, _MOST_HELD_OUT)
        drawn |= in_source & (groups < ascending[count])
    return drawn


def _packed(corpus: _Corpus, taken: np.ndarray, examples: Examples, shuffle_key: str) -> PackedRows:
    entries = corpus.entries[taken]
    by_key = np.argsort(entries["key"][:, 0], kind="stable")  # so that file order plays no part
    entries = entries[by_key]
    sizes = entries["size"] - 1  # the last token is a target only
    rows = pack_pairs(sizes, examples.length) if examples.pairs else pack(sizes, examples.length)
    packed_order = [item for row in rows for item in row]
    offsets = np.cumsum([0, *map(len, rows)])
    kind = Pairs if examples.pairs else PackedRows
    return kind(corpus.tokens, corpus.paths, examples.length, entries[packed_order], offsets, shuffle_key)


def _size(rows: PackedRows, examples: Examples) -> str:
    count, sides = rows.entries.shape
    used = (rows.entries["size"] - 1).sum()
    room = sides * len(rows) * rows.length
    sequences = f"2 x {len(rows):,}" if examples.pairs else f"{len(rows):,}"
    return f"{count:,} {examples.name}s in {sequences} sequences, {used / room:.1%} full"


def _packed_keys(rows: PackedRows) -> bytes:
    return rows.entries["key"][:, 0].tobytes()


def _mixed(train: dict[str, Any], examples: Examples) -> Mix:
    if examples.data_weights:
        weight_of = dict(zip(examples.files, examples.data_weights, strict=True))
        weights = [weight_of[name] for name in train]
    else:
        weights = [len(rows) for rows in train.values()]
    fingerprints = [hashlib.sha256(_packed_keys(rows)).hexdigest() for rows in train.values()]
    return Mix(train, weights, fingerprints)
