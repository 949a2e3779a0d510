"""Fine-tuning examples, tokenized once into data/cache, and cut. One is a conversation, or a pair of them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError, flags_for
from corpus.duplicates import content_key
from corpus.packing import ENTRY, TOKEN, read_tokens
from corpus.reading.cleaning import RoundTrip
from corpus.reading.files import container, digest, find_splits, progress
from corpus.reading.reader import Reader
from corpus.reading.records import Location
from corpus.rows import DATA_VERSION
from corpus.shards import build_once
from storage import read_blocks, read_json
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message
from tokenizer.chat_template import Template

MAX_SEQ_LEN = 2**17  # the most that --max_seq_len takes
_LONGEST_CHOSEN = 4096
_CACHE = Path("data/cache")
_CODE = [Path(__file__).parents[1] / name for name in ("corpus", "tokenizer")]  # whose edits outdate a cache


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    for block in read_blocks(path):
        hashed.update(block)
    return hashed.hexdigest()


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


@dataclass
class Examples:
    """Tokenizes examples, cuts them to `length`, and counts what the user should hear of.

    A field without a comment is the flag of that name in sft.py.
    """

    files: Sequence[str]  # the entries of --data
    tokenizer: Tokenizer
    length: int  # of a sequence
    seed: int = 0
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    prompt_field: str | None = None
    answer_field: str | None = None
    val_data: Sequence[str] = ()
    data_weights: Sequence[float] = ()
    lengthen: bool = False  # the user typed no length, so a longer one may be chosen
    pairs: bool = False  # for DPO
    version: int = DATA_VERSION  # the run's

    def __post_init__(self) -> None:
        self.name = "pair" if self.pairs else "conversation"
        self.reader = Reader(**flags_for(Reader, self))
        self.reader.round_trip = RoundTrip(self.tokenizer) if self.version > 1 else None
        self._longest = max(self.length, _LONGEST_CHOSEN) if self.lengthen else self.length
        self._needed = np.zeros(0, int)  # the length that would hold each example
        self._read_as: list[str] = []  # the summary of the reader that made the cache

    def load(self, paths: list[Path], digests: list[str]) -> tuple[Path, np.ndarray]:
        """The file of tokens, and the entries of the examples, cut to `length`, which this may raise."""
        reading = self.encoding, self.skip_bad_records, self.prompt_field, self.answer_field, self.version
        encoding = self.tokenizer.fingerprint, self.tokenizer.chat, self.name
        code = [file_digest(path) for part in _CODE for path in sorted(part.rglob("*.py"))]
        folder = _CACHE / digest((digests, reading, encoding, code, *map(container, paths)))[:24]
        build_once(folder, lambda partial: self._write_cache(partial, paths))
        meta = read_json(folder / "meta.json", "sizes", "summary")
        for name, size in meta["sizes"].items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size:
                raise UserError(f"{folder / name} is damaged. Remove {folder}, and it will be made again.")

        entries = np.fromfile(folder / "entries.bin", ENTRY).reshape(-1, 2 if self.pairs else 1)
        self._read_as = meta["summary"]
        self.reader = Reader()  # from here on it counts only what the cache's summary does not hold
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
        files, bar = (folder / "tokens.bin", folder / "entries.bin"), progress("tokenizing", paths)
        with files[0].open("wb") as tokens, files[1].open("wb") as entries, bar:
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
        for place, conversations in self.reader.conversations(path, self.pairs):
            sides = []
            for messages in conversations:
                if self.version > 1 and self.tokenizer.chat.template:
                    self._check_template(messages, place)
                ids, trained = self.tokenizer.encode_chat(messages)
                tokens = np.array(ids, TOKEN) << 1 | np.frombuffer(bytes(trained), np.uint8)
                sides.append(_up_to_last_target(tokens))
            if self.pairs and np.array_equal(sides[0], sides[1]):
                self.reader.counts["dropped: chosen and rejected are the same"] += 1
            else:
                yield place, sides

    def _check_template(self, messages: list[Message], place: Location) -> None:
        """Refuse a conversation that the model's own template writes otherwise than our chat format does."""
        chat = self.tokenizer.chat
        try:
            Template(chat.template, self.tokenizer.controls, self.tokenizer.config).check(chat, messages)
        except ValueError as error:
            raise UserError(
                f"{place}: the model's chat template depends on what this conversation says ({error}). "
                "Remove that text, or give a copy of the model a chat_template.jinja that does not."
            ) from error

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

    def show(self, count: int) -> str:
        """The first examples as the model sees them. The rest is not read, so no length is chosen."""
        self.length = self._longest
        sources = find_splits(self.files, self.val_data, plain_text=False)
        paths = (path for source in sources for path in source.train)
        examples = ((place, self._cut(whole)) for path in paths for place, whole in self.encode(path))
        lines = []
        for place, sides in islice((example for example in examples if example[1]), count):
            for label, tokens in zip([", chosen", ", rejected"] if self.pairs else [""], sides, strict=True):
                lines.append(f"{place}{label}: {len(tokens)} tokens, {(tokens & 1).sum()} trained")
                for trained, run in groupby(tokens.tolist(), key=lambda token: token & 1):
                    kind = "trained" if trained else "masked"
                    lines.append(f"  {kind:7}  {self._spell([token >> 1 for token in run])}")
        if not lines:
            raise self.nothing_left(", ".join(self.files[:3]))
        lines.append("text is in quotes, and control tokens are outside them")
        lines += [note for source in sources for note in source.notes()]
        return "\n".join(lines + [f"so far, {line}" for line in self.reader.summary()])

    def _spell(self, ids: list[int]) -> str:
        words = []
        for control, run in groupby(ids, key=self.tokenizer.controls.get):
            part = list(run)
            words += [control] * len(part) if control else [repr(self.tokenizer.decode(part))]
        return " ".join(words)
