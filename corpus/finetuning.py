"""The entries of --data for fine-tuning: each is held out of and packed by itself, and then all are mixed."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError
from corpus.examples import Examples, file_digest
from corpus.mixing import Mix, check_weights
from corpus.packing import PackedRows, Pairs, pack, pack_pairs
from corpus.reading.files import Splits, digest, find_splits
from corpus.rows import Data

_FEWEST_TO_HOLD_OUT = 100  # distinct examples in an entry
_MOST_HELD_OUT = 1000


def load_finetuning(*arguments: Any, **options: Any) -> Data:
    """The arguments are the fields of `Examples`."""
    examples = Examples(*arguments, **options)
    files, weights = examples.files, examples.data_weights
    check_weights(weights, len(files), "--data")
    sources = find_splits(files, examples.val_data, False, examples.version)
    paths = [path for source in sources for path in source.files]
    if twice := [path for path, times in Counter(map(Path.resolve, paths)).items() if times > 1]:
        raise UserError(f"--data names {twice[0]} twice. To see more of a file, use --data_weights.")
    for_validation = [path in source.validation for source in sources for path in source.files]
    digests = [f"{held} {file_digest(path)}" for held, path in zip(for_validation, paths, strict=True)]
    tokens, entries = examples.load(paths, digests)
    length = examples.length
    file_of = entries["file"][:, 0]
    source_of = np.repeat(np.arange(len(sources)), [len(source.files) for source in sources])[file_of]
    given = np.array(for_validation)[file_of]
    training, held = _hold_out(entries[:, 0], sources, source_of, given, examples)
    several = sum(bool(source.train) for source in sources) > 1
    summary = []

    def packed(taken: np.ndarray, label: str, shuffle_key: str = "validation") -> PackedRows:
        part = entries[taken]
        part = part[np.argsort(part["key"][:, 0], kind="stable")]  # file order plays no part
        sizes = part["size"] - 1  # the last token is a target only
        rows = (pack_pairs if examples.pairs else pack)(sizes, length)
        summary.append(
            f"{label}: {len(part):,} {examples.name}s in {'2 x ' * examples.pairs}{len(rows):,} sequences, "
            f"{sizes.sum() / (sizes.shape[1] * len(rows) * length):.1%} full"
        )
        part = part[[item for row in rows for item in row]]
        offsets = np.cumsum([0, *map(len, rows)])
        return (Pairs if examples.pairs else PackedRows)(tokens, paths, length, part, offsets, shuffle_key)

    train: dict[str, Any] = {}
    validation: dict[str, Any] = {}
    for number, source in enumerate(sources):
        own, name = source_of == number, source.name
        prefix = f"{name}, " if several else ""
        if source.files and not (own & (training if source.train else held)).any():
            if (own & ~given).any():
                raise UserError(f"{name}: every {examples.name} is also in --val_data. Hold out a part.")
            raise examples.nothing_left(name)
        if source.train:
            train[name] = packed(own & training, f"{prefix}training", str(examples.seed))
        if (own & held).any():
            validation[name if several else "held out"] = packed(own & held, f"{prefix}validation")
        elif not examples.val_data:
            summary.append(f"{prefix}nothing is held out: too few distinct {examples.name}s")
        summary += source.notes()

    # Runs store the fingerprint, so a change here keeps them from resuming.
    keys = [rows.entries["key"][:, 0].tobytes() for rows in (*train.values(), *validation.values())]
    if examples.pairs or several:  # by the packed order, in which DPO stores its reference log-probabilities
        content = [f"{length} {training.sum()}".encode(), *keys]
    else:
        content = [f"{length} ".encode(), np.sort(entries["key"][:, 0]), np.sort(entries["key"][given, 0])]
    fingerprint = hashlib.sha256(b"".join(content)).hexdigest()
    shares = [weights[files.index(name)] if weights else len(rows) for name, rows in train.items()]
    mix = Mix(train, shares, [hashlib.sha256(own).hexdigest() for own in keys[: len(train)]])
    summary += examples.summary()
    files_fingerprint, answer_tokens = digest(sorted(digests)), float(entries["targets"].mean())
    return Data(
        mix, validation, fingerprint, summary, files_fingerprint, length=length, answer_tokens=answer_tokens
    )


def _hold_out(
    entries: np.ndarray, sources: list[Splits], source_of: np.ndarray, given: np.ndarray, examples: Examples
) -> tuple[np.ndarray, np.ndarray]:
    """Which examples to train on, and which to validate on: those `given` for that, or the lowest hashes."""
    keys, groups, version = entries["key"], entries["group"], examples.version
    one_in = 20 if examples.pairs else 50  # an accuracy needs more examples than a loss does
    fewest = 1 if version == 1 and examples.pairs else _FEWEST_TO_HOLD_OUT
    drawn = np.zeros(len(keys), bool)
    for number, source in enumerate(sources if sources[-1].train else []):  # the last may be --val_data
        own = source_of == number
        if not source.validation and len(np.unique(keys[own])) >= fewest:
            distinct = np.unique(groups[own])
            drawn |= own & (groups < distinct[min(len(distinct) // one_in, _MOST_HELD_OUT)])
    held = given | (drawn & ~np.isin(groups, groups[~drawn & ~given]))  # not what another entry trains on
    training = ~np.isin(keys, keys[held])
    if leaked := int((~training & ~held).sum()):
        examples.reader.counts["dropped: also in --val_data"] = leaked
    if version > 1:  # each counts once
        _, firsts = np.unique(np.rec.fromarrays([source_of[held], keys[held]]), return_index=True)
        held[np.delete(np.flatnonzero(held), firsts)] = False
    return training, held
