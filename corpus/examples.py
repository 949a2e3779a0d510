"""Fine-tuning examples as tokens. An example is one conversation, or the two of a preference pair."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError
from corpus.files import find_files
from corpus.reader import Reader
from corpus.records import Context, Place
from tokenizer.chat_format import Message, encode_chat
from tokenizer.codec import Tokenizer

PROMPT_TOO_LONG = "dropped: prompt longer than --max_seq_len"
MAX_SEQ_LEN = 2**17  # the most that --max_seq_len takes
# How other models spell their control tokens. Data that was exported for one of them still holds these.
_USUAL_MARKERS = [
    r"<[|｜][^\s<>|｜]{1,40}[|｜]>",  # ChatML, LLaMA 3, Phi, Zephyr, GPT-2, DeepSeek
    r"</?s>|\[/?INST\]|<</?SYS>>",  # LLaMA 2, Mistral
    r"<(?:bos|eos|start_of_turn|end_of_turn)>",  # Gemma
    r"\[gMASK\]|<(?:sop|eop|eoh|eoa|eom|reserved_\d+)>",  # ChatGLM, InternLM, MOSS, Baichuan
]


class Tokens(NamedTuple):
    ids: list[int]
    trained: list[bool]


class Examples:
    """Tokenizes examples, cuts them to `length`, and counts what the user should hear of."""

    def __init__(
        self,
        name: str,
        read: Callable[[Path], Iterator[tuple[Any, ...]]],
        reader: Reader,
        tokenizer: Tokenizer,
        length: int,
    ) -> None:
        """`read` is the method of `reader` that yields a place and its conversations, together a `name`."""
        self.name = name
        self.reader = reader
        self.tokenizer = tokenizer
        self.length = length
        self._read = read
        self._marker = re.compile("|".join([*_USUAL_MARKERS, *map(re.escape, tokenizer.controls.values())]))
        self._markers: Counter[str] = Counter()  # the number of examples that hold each
        self._with_markers = 0
        self._lengths: list[int] = []  # that each example would need
        self._too_long = 0

    def encode(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Place, list[Tokens]]]:
        found = False
        for path in paths:
            for place, *conversations in self._read(path):
                self._count_markers(conversations)
                if sides := self._fit([Tokens(*encode_marked(self.tokenizer, c)) for c in conversations]):
                    found = True
                    yield path, place, sides
        if not found:
            reasons = "; ".join(self.reader.summary()) or "no records"
            remedy = self._length_advice() if self._too_long else "Bring prompts with their answers"
            names = ", ".join(map(str, paths[:3]))
            raise UserError(f"{names}: no {self.name} is left to train on ({reasons}). {remedy}.")

    def _count_markers(self, conversations: list[list[Message]]) -> None:
        texts = (message.content for messages in conversations for message in messages)
        if markers := {marker for text in texts for marker in self._marker.findall(text)}:
            self._markers.update(sorted(markers))
            self._with_markers += 1

    def _fit(self, whole: list[Tokens]) -> list[Tokens]:
        """The example cut to length, or nothing if that leaves nothing to learn."""
        cuts: Counter[str] = Counter()
        sides = []
        for ids, trained in whole:
            end = fit(ids, trained, self.length, cuts)
            sides.append(Tokens(ids[:end], trained[:end]))
        self._lengths.append(max(len(side.ids) for side in whole) - 1)
        if cuts:
            self._too_long += 1
        if not all(side.ids for side in sides):
            self.reader.counts[PROMPT_TOO_LONG] += 1
            return []
        if len(sides) == 2 and sides[0] == sides[1]:
            self.reader.counts["dropped: chosen and rejected are the same within --max_seq_len"] += 1
            return []
        self.reader.counts.update(cuts.keys())  # once, even if both sides of a pair were cut
        return sides

    def warnings(self) -> list[str]:
        lines = []
        total = len(self._lengths)
        if self._with_markers > 0.01 * total:
            names = ", ".join(repr(marker) for marker, _ in self._markers.most_common(5))
            lines.append(
                f"warning: {self._with_markers:,} of {total:,} {self.name}s hold {names} as plain text, so "
                "the model will learn to spell out such markers. Remove them, and any chat template, from "
                "the data: the model's own control tokens are added for you."
            )
        if self._too_long > 0.1 * total:
            lines.append(
                f"warning: {self._too_long / total:.0%} of the {self.name}s are cut or dropped, being longer "
                f"than {self.length:,} tokens. {self._length_advice()}."
            )
        return lines

    def _length_advice(self) -> str:
        needed = sorted(self._lengths)[len(self._lengths) * 19 // 20]
        if needed > MAX_SEQ_LEN:
            return f"Split or shorten them: --max_seq_len is at most {MAX_SEQ_LEN:,}"
        if needed <= self.length:
            return "Shorten the longest"
        return f"--max_seq_len {math.ceil(needed / 64) * 64} would hold 95% of them whole"

    def show(self, files: Sequence[str], count: int, labels: Sequence[str]) -> str:
        """The first examples as the model sees them. `labels` tell an example's conversations apart."""
        lines = []
        for _, place, sides in islice(self.encode(find_files(files, plain_text=False)), count):
            for label, (ids, trained) in zip(labels, sides, strict=True):
                lines.append(f"{place}{label}: {len(ids)} tokens, {sum(trained)} trained")
                for is_trained, run in groupby(zip(ids, trained, strict=True), key=lambda token: token[1]):
                    kind = "trained" if is_trained else "masked"
                    lines.append(f"  {kind:7}  {self._spell([token for token, _ in run])}")
        lines.append("text is in quotes, and control tokens are outside them")
        lines += [f"so far, {line}" for line in self.reader.summary()]
        return "\n".join(lines + self.warnings())

    def _spell(self, ids: list[int]) -> str:
        words = []
        for control, run in groupby(ids, key=self.tokenizer.controls.get):
            if control:
                words += [control for _ in run]
            else:
                words.append(repr(self.tokenizer.decode(list(run))))
        return " ".join(words)


def encode_marked(tokenizer: Tokenizer, messages: list[Message]) -> tuple[list[int], list[bool]]:
    """Like `encode_chat`, with no loss on the answers that are only context."""
    ids, written = encode_chat(tokenizer, messages)
    wanted = (not isinstance(turn, Context) for turn in messages if turn.role == "assistant")
    trained: list[bool] = []
    for is_answer, run in groupby(written):  # each answer is one run, since a prompt lies between two
        is_trained = is_answer and next(wanted, True)
        trained += [is_trained for _ in run]
    return ids, trained


def fit(ids: list[int], trained: list[bool], length: int, counts: Counter[str]) -> int:
    """How many of the tokens to keep: up to the last target that a sequence of `length` holds."""
    end = min(len(ids), length + 1)  # the last token is a target only, so takes no position
    while end and not trained[end - 1]:
        end -= 1
    if not end:
        counts[PROMPT_TOO_LONG] += 1
    elif any(trained[end:]):
        counts["cut at --max_seq_len"] += 1
    return end
