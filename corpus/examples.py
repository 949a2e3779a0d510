"""Fine-tuning examples as tokens, masked and cut. One is a conversation, or the two of a preference pair."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from cli import UserError
from corpus.cleaning import RoundTrip
from corpus.files import find_splits
from corpus.packing import TOKEN
from corpus.reader import Reader
from corpus.records import Context, Place
from tokenizer.chat_format import Message, encode_chat
from tokenizer.codec import Tokenizer

MAX_SEQ_LEN = 2**17  # the most that --max_seq_len takes
_LONGEST_CHOSEN = 4096


def encode_marked(tokenizer: Tokenizer, messages: list[Message]) -> tuple[list[int], list[bool]]:
    """Like `encode_chat`, with no loss on the answers that are only context."""
    ids, written = encode_chat(tokenizer, messages)
    wanted = (not isinstance(turn, Context) for turn in messages if turn.role == "assistant")
    trained: list[bool] = []
    for is_answer, run in groupby(written):  # each answer is one run, since a prompt lies between two
        is_trained = is_answer and next(wanted, True)
        trained += [is_trained for _ in run]
    return ids, trained


def _up_to_last_target(tokens: np.ndarray) -> np.ndarray:
    return tokens[: (tokens & 1).astype(np.uint8).tobytes().rfind(1) + 1]


class Examples:
    """Tokenizes examples, cuts them to `length`, and counts what the user should hear of."""

    def __init__(
        self, reader: Reader, tokenizer: Tokenizer, length: int, lengthen: bool, pairs: bool = False
    ) -> None:
        self.reader = replace(reader, round_trip=RoundTrip(tokenizer) if reader.version > 1 else None)
        self.tokenizer = tokenizer
        self.length = length
        self.longest = max(length, _LONGEST_CHOSEN) if lengthen else length  # that `choose_length` may take
        self.pairs = pairs
        self.name = "pair" if pairs else "conversation"
        self._needed: list[int] = []  # the length that would hold each example

    def encode(self, path: Path) -> Iterator[tuple[Place, list[np.ndarray]]]:
        """Each example's conversations, whole, as a cache stores their tokens."""
        for place, *conversations in (self.reader.pairs if self.pairs else self.reader.conversations)(path):
            sides = []
            for messages in conversations:
                if self.reader.version > 1:
                    self.tokenizer.check_template(messages, place)
                ids, trained = encode_marked(self.tokenizer, messages)
                sides.append(
                    _up_to_last_target(np.array(ids, TOKEN) << 1 | np.frombuffer(bytes(trained), np.uint8))
                )
            self._needed.append(max(map(len, sides)) - 1)  # the last token is a target only
            yield place, sides

    def choose_length(self) -> None:
        self.length = max(self.length, min(self._length_for_most(), self.longest))

    def _length_for_most(self) -> int:
        """A round length that holds 95% of the examples so far, or 0 if `length` does."""
        needed = sorted(self._needed or [0])[len(self._needed) * 19 // 20]
        return math.ceil(needed / 64) * 64 if needed > self.length else 0

    def cut(self, whole: list[np.ndarray]) -> list[np.ndarray]:
        """The example cut to length, or nothing if that leaves nothing to learn."""
        sides = [_up_to_last_target(side[: self.length + 1]) for side in whole]
        if not all(map(len, sides)):
            self.reader.counts["dropped: prompt longer than --max_seq_len"] += 1
            return []
        if self.pairs and np.array_equal(sides[0], sides[1]):
            self.reader.counts["dropped: chosen and rejected are the same within --max_seq_len"] += 1
            return []
        if max(map(len, whole)) > self.length + 1:
            self.reader.counts["cut at --max_seq_len"] += 1
        return sides

    def nothing_left(self, name: str) -> UserError:
        reasons = "; ".join(self.reader.summary()) or "no records"
        too_long = max(self._needed, default=0) > self.length
        remedy = self._length_advice() if too_long else "Bring prompts with their answers"
        return UserError(f"{name}: no {self.name} is left to train on ({reasons}). {remedy}.")

    def summary(self) -> list[str]:
        lines = self.reader.summary()
        if (share := np.mean(np.array(self._needed) > self.length)) > 0.1:
            lines.append(
                f"warning: {share:.0%} of the {self.name}s are cut or dropped, being longer than "
                f"{self.length:,} tokens. {self._length_advice()}."
            )
        return lines

    def _length_advice(self) -> str:
        if (needed := self._length_for_most()) > MAX_SEQ_LEN:
            return f"Split or shorten them: --max_seq_len is at most {MAX_SEQ_LEN:,}"
        return f"--max_seq_len {needed} would hold 95% of them whole" if needed else "Shorten the longest"

    def show(self, sources: Sequence[str], count: int) -> str:
        """The first examples as the model sees them. The rest is not read, so no length is chosen."""
        self.length = self.longest
        paths = (path for splits in find_splits(sources, (), plain_text=False) for path in splits.train)
        examples = ((place, self.cut(whole)) for path in paths for place, whole in self.encode(path))
        lines = []
        for place, sides in islice((example for example in examples if example[1]), count):
            for label, tokens in zip([", chosen", ", rejected"] if self.pairs else [""], sides, strict=True):
                lines.append(f"{place}{label}: {len(tokens)} tokens, {(tokens & 1).sum()} trained")
                for trained, run in groupby(tokens.tolist(), key=lambda token: token & 1):
                    kind = "trained" if trained else "masked"
                    lines.append(f"  {kind:7}  {self._spell([token >> 1 for token in run])}")
        if not lines:
            raise self.nothing_left(", ".join(sources[:3]))
        lines.append("text is in quotes, and control tokens are outside them")
        return "\n".join(lines + [f"so far, {line}" for line in self.summary()])

    def _spell(self, ids: list[int]) -> str:
        words = []
        for control, run in groupby(ids, key=self.tokenizer.controls.get):
            if control:
                words += [control for _ in run]
            else:
                words.append(repr(self.tokenizer.decode(list(run))))
        return " ".join(words)
