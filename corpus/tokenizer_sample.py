"""The text that a tokenizer is trained on: an even sample of all the files, without repeats."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from corpus.duplicates import content_key
from corpus.reading.text_files import pieces

_SAMPLE_BYTES = 20_000_000


class TextSample(NamedTuple):
    texts: list[str]
    size: int  # in bytes
    corpus_size: int  # of all that it was drawn from


def draw_sample(documents: Iterable[str]) -> TextSample:
    """The pieces with the highest hashes, so the order of the files plays no part."""
    sample: dict[int, bytes] = {}  # by hash
    heap: list[int] = []  # of those hashes
    size = 0
    corpus_size = 0
    floor = -1  # the highest hash that has left the sample
    for document in documents:
        for piece in pieces(document):
            content = piece.encode()
            corpus_size += len(content)
            key = content_key(content)
            if key <= floor or key in sample:
                continue
            sample[key] = content
            size += len(content)
            heapq.heappush(heap, key)
            while size > _SAMPLE_BYTES:
                floor = heapq.heappop(heap)
                size -= len(sample.pop(floor))
    texts = [sample[key].decode() for key in sorted(sample)]
    return TextSample(texts, size, corpus_size)
