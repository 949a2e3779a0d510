"""What makes text fit to train on: no markers at its edges, none lost by the tokenizer, turns in order."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError
from corpus.reading.records import BadRecord, Location
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Context, Message

# How models spell their control tokens. Data that was exported for one of them still holds these.
_USUAL_MARKERS = [
    r"<(?:\|im_start\||start_of_turn)>(?:system|user|assistant|model)(?:\n|\Z)",  # these name a role
    r"<\|start_header_id\|>\w+<\|end_header_id\|>",
    r"<[|｜][^\s<>|｜]{1,40}[|｜]>",  # ChatML, LLaMA 3, Phi, Zephyr, GPT-2, DeepSeek
    r"</?s>|\[/?INST\]|<</?SYS>>",  # LLaMA 2, Mistral
    r"<(?:bos|eos|pad|start_of_turn|end_of_turn)>",  # Gemma
    r"\[gMASK\]|<(?:sop|eop|eoh|eoa|eom|reserved_\d+)>",  # ChatGLM, InternLM, MOSS, Baichuan
]
MARKER = re.compile("|".join(_USUAL_MARKERS))
_FIRST_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})\s*")
_LAST_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})\s*\Z")
_ANSWER_OPENS = re.compile(
    r"\[/INST\]|<[|｜][Aa]ssistant[|｜]>|(?:im_start\||start_of_turn|header_id\|)>(?:assistant|model)\b"
)
_BETWEEN_DOCUMENTS = re.compile(r"(?<=</s>)\s*(?=<s>)|(?<=<\|im_end\|>)\s*(?=<\|im_start\|>)")


def split_documents(text: str) -> list[str]:
    """Older minimind records hold several documents, each between two markers."""
    wrapped = text.startswith(("<s>", "<|im_start|>")) and not _ANSWER_OPENS.search(text)
    return _BETWEEN_DOCUMENTS.split(text) if wrapped else [text]


def without_markers(text: str, counts: Counter[str], at_start: bool = True, at_end: bool = True) -> str:
    """The model would learn to spell out a marker at the edge of a text. Inside a sentence, one is text."""
    start, end = 0, len(text)
    while at_start and (found := _FIRST_MARKER.match(text, start)):
        start = found.end()
    if at_end and text.rstrip().endswith((">", "]", ">assistant", ">model")):
        while found := _LAST_MARKER.search(text, max(start, end - 200), end):
            if "</s>" in found[0] and text.count("<s>", start, end) >= text.count("</s>", start, end):
                break  # it closes HTML's <s>
            end = found.start()
    if start and _ANSWER_OPENS.search(text, start, end):
        remedy = "Split it into its turns: the model's own chat template is applied for you"
        raise BadRecord("a whole rendered chat in one field", f"found {text[:40]!r}", remedy)
    if end - start < len(text):
        counts["markers such as </s> removed"] += 1
    return text[start:end]


class RoundTrip:
    """Notices text that does not come back from a tokenizer.

    Trying all would double the work. So each character is tried once, and a hundredth of the texts whole.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._untried = np.ones(sys.maxunicode + 1, bool)  # by code point
        self._allowance = 200_000.0  # characters that may still be tried whole

    def keep(self, path: Path, items: Iterable[Any], counts: Counter[str]) -> Iterator[Any]:
        """Those of a file's items whose text comes back. Rare losses are counted, and more are refused."""
        lost = total = 0
        for total, item in enumerate(items, 1):
            if not (loss := self._sampled_loss(_text_of(item))):
                yield item
                continue
            counts["dropped: the tokenizer loses some of its text"] += 1
            lost, example = lost + 1, loss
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
        if self._allowance > 0 or (len(new) and self._loss(f"a{''.join(map(chr, np.unique(new)))}a")):
            if loss := self._loss(text):
                self._allowance += 100 * len(text)  # so that all are tried where losses are common
                return loss
            self._allowance -= len(text)
        self._untried[new] = False
        return ""

    def _loss(self, text: str) -> str:
        """A dummy space, a composed accent, and a space for SentencePiece's sign of one are no loss."""
        both = text, self._tokenizer.decode(self._tokenizer.encode(text))
        text, back = (unicodedata.normalize("NFC", one).replace("▁", " ").strip() for one in both)
        if text == back:
            return ""
        start = max(0, len(commonprefix([text, back])) - 10)
        return f"{text[start:][:40]!r} comes back as {back[start:][:40]!r}"


def _text_of(item: Any) -> str:
    """Of a document, a conversation or a question, with or without its place."""
    if isinstance(item, str | Message):
        return item if isinstance(item, str) else item.content.strip()
    return " ".join(_text_of(part) for part in item if not isinstance(part, Location))


def clean(messages: list[Message], counts: Counter[str]) -> list[Message]:
    """An optional system turn, then user and assistant in turn, ending on an answer; or nothing."""
    kept: list[Message] = []
    notes = set()
    ending = None  # why the conversation ends before its last turn
    for message in messages:
        role, content = message
        last = kept[-1].role if kept else "system"
        # What follows a turn that we cannot show would answer something the model never saw.
        if role not in ("system", "user", "assistant"):
            ending = "a tool call, an image or an unknown role"
        elif role == "system" and last != "system":
            ending = "a system turn after the start"
        elif role == "assistant" and last == "system":
            notes.add("opening assistant turn removed")
        elif not content.strip():
            ending = {"user": "an empty prompt", "assistant": "an empty answer"}.get(role)
        elif kept and role == last:
            kind = Context if Context in (type(kept[-1]), type(message)) else Message
            kept[-1] = kind(role, f"{kept[-1].content}\n{content}")
            notes.add("turns in a row by one speaker joined")
        else:
            kept.append(message)
        if ending:
            break
    while kept and (kept[-1].role != "assistant" or isinstance(kept[-1], Context)):
        removed = kept.pop()
        if not ending and removed.role == "assistant":
            ending = "an answer marked as not to be trained on"
        ending = ending or "a prompt with no answer"
    if any(isinstance(turn, Context) and turn.role == "assistant" for turn in kept):
        notes.add("earlier answers kept as context, and not trained on")
    if not kept:
        counts[f"dropped: {ending or 'no prompt with an answer'}"] += 1
        return []
    counts.update(sorted(notes))
    if ending:
        counts[f"ended early at {ending}"] += 1
    return kept
