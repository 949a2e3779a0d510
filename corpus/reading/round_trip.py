"""Noticing text that does not come back from a tokenizer, such as Chinese from an English one."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError
from corpus.reading.records import Location
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message


class RoundTrip:
    """Trying all would double the work. So each character is tried once, and 1% of the texts whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._untried = np.ones(sys.maxunicode + 1, bool)  # by code point
        self._allowance = 200_000.0  # characters that may still be tried whole

    def keep(self, path: Path, items: Iterable[Any], counts: Counter[str]) -> Iterator[Any]:
        """Those of a file's items whose text comes back. Rare losses are counted, and more are refused."""
        total = 0
        lost = 0
        for item in items:
            total += 1
            loss = self._sampled_loss(_text_of(item))
            if not loss:
                yield item
                continue
            counts["dropped: the tokenizer loses some of its text"] += 1
            lost += 1
            example = loss
            if lost > max(1000, total / 10):  # no need to read on
                break
        if lost > max(1, total / 10) or 0 < lost == total:
            raise UserError(
                f"{path}: the tokenizer loses text in {lost:,} of {total:,} records: {example}. Leave that "
                "text out, or use a model or a tokenizer that can spell it, as data_process.py's own does."
            )

    def _sampled_loss(self, text: str) -> str:
        self._allowance += len(text) / 100
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        new = codes[self._untried.take(codes)]
        if self._allowance > 0 or self._loses_any(new):
            if loss := self._loss(text):
                self._allowance += 100 * len(text)  # so that all are tried where losses are common
                return loss
            self._allowance -= len(text)
        self._untried[new] = False
        return ""

    def _loses_any(self, codes: np.ndarray) -> bool:
        if not len(codes):
            return False
        characters = "".join(map(chr, np.unique(codes)))
        return bool(self._loss(f"a{characters}a"))  # between letters, so that white space counts

    def _loss(self, text: str) -> str:
        """Where `text` comes back changed, for a person to read; or nothing."""
        sent = _normalized(text)
        back = _normalized(self._tokenizer.decode(self._tokenizer.encode(text)))
        if sent == back:
            return ""
        start = max(0, len(commonprefix([sent, back])) - 10)
        shown = slice(start, start + 40)
        return f"{sent[shown]!r} comes back as {back[shown]!r}"


def _normalized(text: str) -> str:
    """A dummy space, a composed accent, and a space for SentencePiece's sign of one are no loss."""
    return unicodedata.normalize("NFC", text).replace("▁", " ").strip()


def _text_of(item: Any) -> str:
    """Of a document, a conversation or a question, with or without its place."""
    if isinstance(item, str):
        return item
    if isinstance(item, Message):
        return item.content.strip()
    return " ".join(_text_of(part) for part in item if not isinstance(part, Location))
