"""Exact and near duplicates, found a batch at a time in an index of 64-bit keys."""

import hashlib
from collections.abc import Sequence

import numpy as np

_GRAM = 5  # characters, not words: Chinese has no spaces
_BANDS = 16
_ROWS = 12  # in a band. With 8, distinct long texts can match by their common 5-grams alone
_BINS = _BANDS * _ROWS
_EMPTY = np.uint32(2**32 - 1)
_MIX = np.uint32(0x9E3779B1)
_CACHEFUL = 50_000  # characters hashed at once, so that the arrays stay in the processor's cache


def content_key(content: bytes) -> int:
    """64 bits that identify a document, and decide whether it is held out."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


class Index:
    """A set of keys at 8 bytes each: a few sorted arrays, merged as they grow."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def holds(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for run in self._runs:
            nearest = np.minimum(run.searchsorted(keys), len(run) - 1)
            found |= run[nearest] == keys
        return found

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Add (N, K) keys, and say for each of the N whether any of its keys came before it."""
        flat = keys.ravel()
        distinct, first = np.unique(flat, return_index=True)
        new = ~self.holds(distinct)
        distinct = distinct[new]
        # Merging arrays of like size keeps them few, and sorts each key only a few times.
        while self._runs and len(self._runs[-1]) <= 2 * len(distinct):
            distinct = np.concatenate([self._runs.pop(), distinct])
            distinct.sort()
        if len(distinct):
            self._runs.append(distinct)
        seen = np.ones(len(flat), bool)
        seen[first[new]] = False
        return np.asarray(seen.reshape(keys.shape).any(axis=1))


def band_keys(texts: Sequence[str]) -> np.ndarray:
    """(N, bands) MinHash keys. Two texts of Jaccard similarity J share one with chance 1-(1-J^rows)^bands."""
    keys = np.empty((len(texts), _BANDS), np.uint64)
    start = 0
    size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + _BINS
        if size >= _CACHEFUL or stop == len(texts):
            keys[start:stop] = _bands(_signatures(texts[start:stop]))
            start = stop
            size = 0
    return keys


def _signatures(texts: Sequence[str]) -> np.ndarray:
    """One-permutation MinHash (Li, Owen and Zhang, 2012): hash each n-gram once, keep each bin's least."""
    gap = "\0" * (_GRAM - 1)  # no n-gram spans two texts, and even the shortest text has one
    all_text = gap + gap.join(texts) + gap
    characters = np.frombuffer(all_text.encode("utf-32-le"), np.uint32)
    count = len(characters) - _GRAM + 1
    hashes = np.zeros(count, np.uint32)
    for offset in range(_GRAM):
        hashes += characters[offset : offset + count]
        hashes *= _MIX
    hashes ^= hashes >> 15
    hashes *= _MIX
    grams_in_each = [len(text) + len(gap) for text in texts]
    bins = np.repeat(np.arange(len(texts)) * _BINS, grams_in_each)  # the first bin of each n-gram's text
    bins += (hashes >> 16) * _BINS >> 16  # and the hash's top 16 bits choose among that text's bins
    least = np.full(len(texts) * _BINS, _EMPTY)
    np.minimum.at(least, bins, np.minimum(hashes, _EMPTY - 1))
    return least.reshape(-1, _BINS)


def _bands(least: np.ndarray) -> np.ndarray:
    # A short text leaves bins empty; each borrows from a filled one, by steps that all texts share.
    step = 1
    while (empty := least == _EMPTY).any():
        least = np.where(empty, np.roll(least, step, axis=1), least)
        step *= 2
    # A band's bins lie far apart, so that they seldom borrow the same n-gram.
    keys = np.arange(_BANDS, dtype=np.uint64)
    for row in least.reshape(-1, _ROWS, _BANDS).swapaxes(0, 1):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + row
    return keys
