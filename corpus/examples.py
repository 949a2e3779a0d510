"""Fine-tuning examples, tokenized once into data/cache, and cut. One is a conversation, or a pair of them."""

import hashlib
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError
from corpus.cleaning import RoundTrip
from corpus.duplicates import content_key
from corpus.files import container, find_splits, progress
from corpus.packing import ENTRY, TOKEN, read_tokens
from corpus.reader import Reader
from corpus.records import Context, Location
from corpus.shards import build_once
from storage import read_json
from tokenizer.chat_format import Message, encode_chat
from tokenizer.codec import Tokenizer

MAX_SEQ_LEN = 2**17  # the most that --max_seq_len takes
_LONGEST_CHOSEN = 4096
_CACHE = Path("data/cache")


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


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


def _entries(sides: list[np.ndarray], starts: Sequence[int], where: Sequence[int]) -> np.ndarray:
    """Of an example. Data sets make several pairs of one prompt's answers, so those form a group."""
    key = group = content_key(b"".join(side.tobytes() for side in sides))
    if len(sides) == 2:
        group = content_key(ascii((sides[1][: np.argmax(sides[1] & 1)] >> 1).tolist()).encode())
    spans = zip(starts, sides, strict=False)
    return np.array(
        [(start, len(side), np.count_nonzero(side & 1), *where, key, group) for start, side in spans], ENTRY
    )


class Examples:
    """Tokenizes examples, cuts them to `length`, and counts what the user should hear of."""

    def __init__(
        self, reader: Reader, tokenizer: Tokenizer, length: int, lengthen: bool, pairs: bool = False
    ) -> None:
        self.reader = replace(reader, round_trip=RoundTrip(tokenizer) if reader.version > 1 else None)
        self.tokenizer = tokenizer
        self.length = length
        self.pairs = pairs
        self.name = "pair" if pairs else "conversation"
        self._longest = max(length, _LONGEST_CHOSEN) if lengthen else length
        self._needed = np.zeros(0, int)  # the length that would hold each example
        self._read_as: list[str] = []  # the summary of the reader that made the cache

    def load(self, paths: list[Path], digests: list[str]) -> tuple[Path, np.ndarray]:
        """The file of tokens, and the entries of the examples, cut to `length`, which this may raise."""
        reader, tokenizer = self.reader, self.tokenizer
        reading = reader.encoding, reader.skip_bad_records, reader.prompt_field, reader.answer_field
        encoding = tokenizer.fingerprint, tokenizer.chat, self.name, reader.version
        code = [
            *sorted(Path(__file__).parent.glob("*.py")),
            Path(inspect.getfile(encode_chat)),
        ]  # a fork edits it
        folder = (
            _CACHE
            / digest((digests, reading, encoding, *map(container, paths), *map(file_digest, code)))[:24]
        )
        build_once(folder, lambda partial: self._write_cache(partial, paths))
        meta = read_json(folder / "meta.json", "sizes", "summary")
        for name, size in meta["sizes"].items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size:
                raise UserError(f"{folder / name} is damaged. Remove {folder}, and it will be made again.")

        entries = np.fromfile(folder / "entries.bin", ENTRY).reshape(-1, 2 if self.pairs else 1)
        self.reader, self._read_as = Reader(version=reader.version), meta["summary"]
        self._needed = entries["size"].max(axis=1) - 1  # the last token is a target only
        if (length := min(self._length_for_most(), self._longest)) > self.length:
            self.length = length
            self._read_as.insert(0, f"chose --max_seq_len {length}, by the lengths of the {self.name}s")
        for at in np.flatnonzero(self._needed > self.length):
            sides = self._cut(read_tokens(folder / "tokens.bin", entries[at]))
            where = entries[at, 0][["file", "line", "record"]].tolist()
            entries[at] = _entries(sides, entries["start"][at], where) if sides else 0
        return folder / "tokens.bin", entries[entries["size"][:, 0] > 0]

    def _write_cache(self, folder: Path, paths: list[Path]) -> dict[str, Any]:
        files = folder / "tokens.bin", folder / "entries.bin"
        with (
            files[0].open("wb") as tokens,
            files[1].open("wb") as entries,
            progress("tokenizing", paths) as bar,
        ):
            self.reader.on_progress = bar.update
            start = 0
            for number, path in enumerate(paths):
                for place, sides in self.encode(path):
                    starts = start, start + len(sides[0])
                    entries.write(_entries(sides, starts, (number, place.line, place.record)).tobytes())
                    tokens.writelines(side.tobytes() for side in sides)
                    start += sum(map(len, sides))
        return {"summary": self.reader.summary(), "sizes": {path.name: path.stat().st_size for path in files}}

    def encode(self, path: Path) -> Iterator[tuple[Location, list[np.ndarray]]]:
        """Each example's conversations, whole, as a cache stores their tokens."""
        for place, *conversations in (self.reader.pairs if self.pairs else self.reader.conversations)(path):
            sides = []
            for messages in conversations:
                if self.reader.version > 1:
                    self.tokenizer.check_template(messages, place)
                ids, trained = encode_marked(self.tokenizer, messages)
                tokens = np.array(ids, TOKEN) << 1 | np.frombuffer(bytes(trained), np.uint8)
                sides.append(_up_to_last_target(tokens))
            if self.pairs and np.array_equal(sides[0], sides[1]):
                self.reader.counts["dropped: chosen and rejected are the same"] += 1
            else:
                yield place, sides

    def _cut(self, whole: list[np.ndarray]) -> list[np.ndarray]:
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

    def _length_for_most(self) -> int:
        """A round length that holds 95% of the examples, or 0 if `length` does."""
        needed = np.sort(self._needed)[len(self._needed) * 19 // 20] if len(self._needed) else 0
        return math.ceil(needed / 64) * 64 if needed > self.length else 0

    def _length_advice(self) -> str:
        if (needed := self._length_for_most()) > MAX_SEQ_LEN:
            return f"Split or shorten them: --max_seq_len is at most {MAX_SEQ_LEN:,}"
        return f"--max_seq_len {needed} would hold 95% of them whole" if needed else "Shorten the longest"

    def nothing_left(self, name: str) -> UserError:
        reasons = "; ".join(self._read_as + self.reader.summary()) or "no records"
        remedy = self._length_advice() if "--max_seq_len" in reasons else "Bring prompts with their answers"
        return UserError(f"{name}: no {self.name} is left to train on ({reasons}). {remedy}.")

    def summary(self) -> list[str]:
        lines = self._read_as + self.reader.summary()
        if (share := np.mean(self._needed > self.length)) > 0.1:
            lines.append(
                f"warning: {share:.0%} of the {self.name}s are cut or dropped, being longer than "
                f"{self.length:,} tokens. {self._length_advice()}."
            )
        return lines

    def show(self, sources: Sequence[str], count: int) -> str:
        """The first examples as the model sees them. The rest is not read, so no length is chosen."""
        self.length = self._longest
        paths = (path for splits in find_splits(sources, (), plain_text=False) for path in splits.train)
        examples = ((place, self._cut(whole)) for path in paths for place, whole in self.encode(path))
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
        return "\n".join(lines + [f"so far, {line}" for line in self.reader.summary()])

    def _spell(self, ids: list[int]) -> str:
        words = []
        for control, run in groupby(ids, key=self.tokenizer.controls.get):
            if control:
                words += [control for _ in run]
            else:
                words.append(repr(self.tokenizer.decode(list(run))))
        return " ".join(words)
