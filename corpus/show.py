"""--show: the first examples as the model sees them."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from corpus.examples import Examples
from corpus.packing import ids_of, trained_mask
from corpus.reading.files import find_splits
from corpus.reading.records import Location
from tokenizer.base import Tokenizer

_FEWEST_READ = 200  # examples of each entry


def show_examples(examples: Examples, count: int) -> str:
    """About `count` examples, and at least one of each entry."""
    examples.length = examples.longest  # the rest is not read, so no length can be chosen
    sources = find_splits(examples.files, examples.val_data, plain_text=False)
    paths = [path for source in sources for path in source.files]
    examples.refuse_absent_fields(paths)
    entries = [source for source in sources if source.train]
    labels = [", chosen", ", rejected"] if examples.pairs else [""]
    lines = []
    for number, source in enumerate(entries):
        share = max(1, math.ceil(count / (len(entries) - number)))
        # More is read than is shown, so that what would refuse a small file refuses it here too.
        found = list(islice(_cut_examples(examples, source.train), max(share, _FEWEST_READ)))
        for place, sides in found[:share]:
            count -= 1
            for label, tokens in zip(labels, sides, strict=True):
                lines.append(f"{place}{label}: {len(tokens)} tokens, {trained_mask(tokens).sum()} trained")
                lines += _spelled_runs(examples.tokenizer, tokens)
    if not lines:
        raise examples.nothing_left(", ".join(examples.files[:3]))
    lines.append("text is in quotes, and control tokens are outside them")
    lines += examples.encodings.first_words(paths)
    lines += [note for source in sources for note in source.notes()]
    lines += [f"so far, {line}" for line in examples.reader.summary()]
    return "\n".join(lines)


def _cut_examples(examples: Examples, paths: Sequence[Path]) -> Iterator[tuple[Location, list[np.ndarray]]]:
    for path in paths:
        for place, whole in examples.encode(path):
            if sides := examples.cut(whole):
                yield place, sides


def _spelled_runs(tokenizer: Tokenizer, tokens: np.ndarray) -> Iterator[str]:
    """A line for each stretch that is trained on, and for each that is masked."""
    marked = zip(trained_mask(tokens).tolist(), ids_of(tokens).tolist(), strict=True)
    for trained, run in groupby(marked, key=itemgetter(0)):
        kind = "trained" if trained else "masked"
        ids = [token for _, token in run]
        yield f"  {kind:7}  {_spelled(tokenizer, ids)}"


def _spelled(tokenizer: Tokenizer, ids: list[int]) -> str:
    words = []
    for control, run in groupby(ids, key=tokenizer.controls.get):
        if control:
            words += [control for _ in run]
        else:
            words.append(repr(tokenizer.decode(list(run))))
    return " ".join(words)
