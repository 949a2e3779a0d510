"""Batches of documents to token ids, in threads."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from corpus.filtering import Batch, Piece
from corpus.reading.text_files import Continuation
from tokenizer.base import Tokenizer


class Tokenized(NamedTuple):
    path: Path
    piece: Piece
    key: int
    ids: list[int]


def tokenized(batches: Iterable[Batch], tokenizer: Tokenizer, workers: int | None) -> Iterator[Tokenized]:
    """Each piece, in order."""
    threads = workers or os.cpu_count() or 1
    # The tokenizer lets go of the GIL, so with two batches under way it works while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        jobs: deque[tuple[Batch, Future]] = deque()
        for batch in batches:
            texts = [piece.text for piece in batch.pieces]
            jobs.append((batch, pool.submit(_encode, tokenizer, texts, threads)))
            if len(jobs) == 2:
                yield from _results(*jobs.popleft())
        while jobs:
            yield from _results(*jobs.popleft())


def _results(batch: Batch, job: Future) -> Iterator[Tokenized]:
    for piece, key, ids in zip(batch.pieces, batch.keys, job.result(), strict=True):
        yield Tokenized(batch.path, piece, key, ids)


def _encode(tokenizer: Tokenizer, texts: list[str], threads: int) -> list[list[int]]:
    """Some tokenizers put a space before a text. A continuation gets none: it is encoded after a line end."""
    line_end = tokenizer.encode("\n")
    inputs = ["\n" + text if isinstance(text, Continuation) else text for text in texts]
    encoded = tokenizer.encode_batch(inputs, threads)
    for at, text in enumerate(texts):
        if not isinstance(text, Continuation):
            continue
        if encoded[at][: len(line_end)] == line_end:
            del encoded[at][: len(line_end)]
        else:  # the line end has merged with what follows it
            encoded[at] = tokenizer.encode(text)
    return encoded
