"""The documents of pretraining files in batches, without those that are too short or repeated."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpus.duplicates import Index, band_keys, content_key
from corpus.reading.progress import progress
from corpus.reading.reader import Reader
from corpus.reading.text_files import Continuation

_BATCH_CHARACTERS = 2_000_000


class Piece(NamedTuple):
    """A whole document, or a part of a long one."""

    document: int  # its number in its file, which a long one's pieces share
    text: str


class Batch(NamedTuple):
    path: Path
    pieces: list[Piece]
    keys: list[int]  # the hash of each piece


def read_pieces(reader: Reader, path: Path, min_chars: int) -> Iterator[Piece]:
    """Of the documents that have `min_chars` characters, however many pieces that takes."""
    document = 0
    size = 0  # of that document, so far
    waiting: list[Piece] = []  # its pieces, until it is known to be long enough
    for _, text in reader.documents(path):
        if not isinstance(text, Continuation):
            if waiting:
                reader.counts["too short"] += 1
            document += 1
            size = 0
            waiting = []
        size += len(text)
        waiting.append(Piece(document, text))
        if size >= min_chars:
            yield from waiting
            waiting = []
    if waiting:
        reader.counts["too short"] += 1


def _batched(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 100  # a document has a cost of its own, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class _Tally:
    """Counts a file's whole documents, from what became of their pieces."""

    def __init__(self, skipped: Counter[str]) -> None:
        self.kept = 0
        self._skipped = skipped
        self._document = 0
        self._reasons: list[str] = []  # why each of its pieces was dropped, or "" for one that was kept

    def add(self, piece: Piece, reason: str) -> None:
        if piece.document != self._document:
            self.end_document()
            self._document = piece.document
        self._reasons.append(reason)

    def end_document(self) -> None:
        if "" in self._reasons:
            self.kept += 1
            for reason in sorted(set(self._reasons) - {""}):
                self._skipped[f"shortened by a passage ({reason})"] += 1
        elif self._reasons:
            self._skipped[self._reasons[0]] += 1
        self._reasons = []


class Filter:
    """Reads files, and remembers what it has seen in all of them."""

    def __init__(self, reader: Reader, min_chars: int, dedup: str) -> None:
        self.kept: dict[Path, int] = {}  # for each file that is done: its number of documents
        self.skipped: dict[Path, Counter[str]] = {}  # and what was dropped or mended
        self._reader = reader
        self._min_chars = min_chars
        self._dedup = dedup
        self._exact = Index()
        self._near = Index()
        self._held_out = Index()

    def batches(self, files: Sequence[Path], val_files: Sequence[Path]) -> Iterator[Batch]:
        with progress("tokenizing", [*val_files, *files]) as bar:
            self._reader.on_progress = bar.update
            for path in val_files:  # first, so that of two copies the one in training is dropped
                yield from self._file_batches(path, is_held_out=True)
            for path in files:
                yield from self._file_batches(path, is_held_out=False)

    def _file_batches(self, path: Path, is_held_out: bool) -> Iterator[Batch]:
        counts = self._reader.counts
        counts.clear()
        tally = _Tally(counts)
        for pieces in _batched(read_pieces(self._reader, path, self._min_chars)):
            keys = [content_key(piece.text.strip().encode()) for piece in pieces]
            reasons = self._reasons_to_drop(pieces, np.array(keys, np.uint64), is_held_out)
            for piece, reason in zip(pieces, reasons, strict=True):
                tally.add(piece, reason)
            kept = [not reason for reason in reasons]
            if any(kept):
                yield Batch(path, list(compress(pieces, kept)), list(compress(keys, kept)))
        tally.end_document()
        self.kept[path] = tally.kept
        self.skipped[path] = counts.copy()

    def _reasons_to_drop(self, pieces: list[Piece], keys: np.ndarray, is_held_out: bool) -> list[str]:
        """For each piece the first that applies, or "" if it is kept."""
        reasons = np.full(len(pieces), "", object)
        if is_held_out:
            self._held_out.add(keys[:, None])
        else:
            reasons[self._held_out.holds(keys)] = "also in --val_data"
        if self._dedup != "none":
            seen = self._exact.add(keys[:, None])
            reasons[seen & (reasons == "")] = "duplicate"
        if self._dedup == "near":
            left = np.flatnonzero(reasons == "")
            seen = self._near.add(band_keys([pieces[at].text for at in left]))
            reasons[left[seen]] = "near duplicate"
        return reasons.tolist()
