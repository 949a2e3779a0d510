"""Fine-tuning examples, tokenized once into data/cache, and cut. One is a conversation, or a pair of them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cli import UserError, flags_for
from corpus.duplicates import content_key
from corpus.packing import ENTRY, PLACE, ids_of, read_tokens, to_tokens, trained_mask
from corpus.reading.containers import container
from corpus.reading.encodings import Encodings
from corpus.reading.files import digest
from corpus.reading.progress import progress
from corpus.reading.reader import Reader
from corpus.reading.records import Location
from corpus.reading.refusals import CHAT, PAIR
from corpus.reading.round_trip import RoundTrip
from corpus.revisions import rules_of
from corpus.rows import DATA_VERSION
from corpus.shards import build_once
from storage import read_blocks, read_json
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message
from tokenizer.chat_template import Template

MAX_SEQ_LEN = 2**17  # the most that --max_seq_len takes
_LONGEST_CHOSEN = 4096
_SHORTEST_CHOSEN = 256
_CACHE = Path("data/cache")
_CODE = [Path(__file__).parents[1] / name for name in ("corpus", "tokenizer")]  # whose edits outdate a cache


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    for block in read_blocks(path):
        hashed.update(block)
    return hashed.hexdigest()


def _round_length(tokens: float) -> int:
    return math.ceil(tokens / 64) * 64


def _up_to_last_target(tokens: np.ndarray) -> np.ndarray:
    targets = trained_mask(tokens).nonzero()[0]
    end = targets[-1] + 1 if len(targets) else 0
    return tokens[:end]


def _entries(sides: list[np.ndarray], starts: Sequence[int], place: Sequence[int]) -> np.ndarray:
    """An ENTRY for each conversation of an example."""
    key = content_key(b"".join(side.tobytes() for side in sides))
    group = key
    if len(sides) == 2:  # data sets make several pairs of one prompt's answers, so those form a group
        first_target = np.argmax(trained_mask(sides[1]))
        prompt = ids_of(sides[1][:first_target])
        group = content_key(ascii(prompt.tolist()).encode())
    entries = []
    for start, side in zip(starts, sides, strict=False):
        targets = np.count_nonzero(trained_mask(side))
        entries.append((start, len(side), targets, *place, key, group))
    return np.array(entries, ENTRY)


@dataclass
class Examples:
    """Tokenizes examples, cuts them to `length`, and counts what the user should hear of.

    A field without a comment is the flag of that name in sft.py.
    """

    files: Sequence[str]  # the entries of --data
    tokenizer: Tokenizer
    length: int  # of a sequence
    seed: int = 0
    encoding: str | Sequence[str] = "utf-8"
    skip_bad_records: bool = False
    prompt_field: str | None = None
    answer_field: str | None = None
    val_data: Sequence[str] = ()
    data_weights: Sequence[float] = ()
    lengthen: bool = False  # the user typed no length, so a longer one may be chosen
    least_sequences: float = 0  # a set that would fill fewer gets shorter ones
    pairs: bool = False  # for DPO
    version: int = DATA_VERSION  # the run's

    def __post_init__(self) -> None:
        self.name = "pair" if self.pairs else "conversation"
        self.rules = rules_of(self.version)
        self.encodings = Encodings(self.encoding, self.files, self.val_data)
        self.reader = Reader(**flags_for(Reader, self))
        if self.rules.checks_chats:
            self.reader.round_trip = RoundTrip(self.tokenizer)
        self.longest = max(self.length, _LONGEST_CHOSEN) if self.lengthen else self.length
        self._needed = np.zeros(0, int)  # the length that would hold each example
        self._read_as: list[str] = []  # the summary of the reader that made the cache
        self._systems: set[str | None] = set()  # the system prompts that have been met, up to two
        self.system: str | None = None  # the one that every conversation has, once they are loaded

    def load(self, paths: list[Path], digests: list[str]) -> tuple[Path, np.ndarray]:
        """The file of tokens, and the entries of the examples, cut to `length`, which this may change."""
        folder = _CACHE / self._cache_name(paths, digests)
        build_once(folder, lambda partial: self._write_cache(partial, paths))
        meta = read_json(folder / "meta.json", "sizes", "summary", "system")
        for name, size in meta["sizes"].items():
            file = folder / name
            if not file.exists() or file.stat().st_size != size:
                raise UserError(f"{file} is damaged. Remove {folder}, and it will be made again.")
        self._read_as = self.encodings.first_words(paths) + meta["summary"]
        self.system = meta["system"] if self.rules.adopts_system else None
        self.reader = Reader()  # from here on it counts only what the cache's summary does not hold

        entries = np.fromfile(folder / "entries.bin", ENTRY)
        entries = entries.reshape(-1, 2 if self.pairs else 1)  # (examples, conversations in each)
        self._needed = entries["size"].max(axis=1) - 1  # the last token is a target only
        length = self._chosen_length()
        if length != self.length:
            self.length = length
            self._read_as.insert(0, f"chose --max_seq_len {length}, by the lengths of the {self.name}s")
        tokens = folder / "tokens.bin"
        return tokens, self._cut_entries(tokens, entries)

    def _cache_name(self, paths: list[Path], digests: list[str]) -> str:
        """A hash of all that decides the tokens. The length is not among that, as they are stored whole."""
        files = digests, [(container(path), self.encodings.of(path)) for path in paths]
        reading = self.skip_bad_records, self.prompt_field, self.answer_field, self.version
        tokenizing = self.tokenizer.fingerprint, self.tokenizer.chat, self.name
        code = [file_digest(path) for part in _CODE for path in sorted(part.rglob("*.py"))]
        return digest((files, reading, tokenizing, code))[:24]

    def _write_cache(self, folder: Path, paths: list[Path]) -> dict[str, Any]:
        self.refuse_absent_fields(paths)
        with (
            (folder / "tokens.bin").open("wb") as tokens,
            (folder / "entries.bin").open("wb") as entries,
            progress("tokenizing", paths) as bar,
        ):
            self.reader.on_progress = bar.update
            start = 0
            for number, path in enumerate(paths):
                for place, sides in self.encode(path):
                    starts = start, start + len(sides[0])
                    written = _entries(sides, starts, (number, place.line, place.record))
                    entries.write(written.tobytes())
                    tokens.writelines(side.tobytes() for side in sides)
                    start += sum(map(len, sides))
        sizes = {name: (folder / name).stat().st_size for name in ("tokens.bin", "entries.bin")}
        system = self._systems.pop() if len(self._systems) == 1 else None
        return {"summary": self.reader.summary(), "sizes": sizes, "system": system}

    def refuse_absent_fields(self, paths: list[Path]) -> None:
        self.reader.refuse_absent_fields(paths, PAIR if self.pairs else CHAT)

    def _cut_entries(self, tokens: Path, entries: np.ndarray) -> np.ndarray:
        """The tokens stay as they are: a cut example's entry only takes fewer of them."""
        kept = np.ones(len(entries), bool)
        for at in np.flatnonzero(self._needed > self.length):
            example = entries[at]
            if sides := self.cut(read_tokens(tokens, example)):
                entries[at] = _entries(sides, example["start"], example[0][PLACE].tolist())
            else:
                kept[at] = False
        return entries[kept]

    def encode(self, path: Path) -> Iterator[tuple[Location, list[np.ndarray]]]:
        """Each example's conversations, whole, as a cache stores their tokens."""
        for place, conversations in self.reader.conversations(path, self.pairs):
            opening = conversations[0][0]
            if len(self._systems) < 2:
                self._systems.add(opening.content if opening.role == "system" else None)
            sides = []
            for messages in conversations:
                if self.rules.checks_chats and self.tokenizer.chat.template:
                    self._check_template(messages, place)
                ids, trained = self.tokenizer.encode_chat(messages)
                sides.append(_up_to_last_target(to_tokens(ids, trained)))
            if self.pairs and np.array_equal(sides[0], sides[1]):
                self.reader.counts["dropped: chosen and rejected are the same"] += 1
            else:
                yield place, sides

    def _check_template(self, messages: list[Message], place: Location) -> None:
        """Refuse a conversation that the model's own template writes otherwise than our chat format does."""
        chat = self.tokenizer.chat
        try:
            template = Template(chat.template, self.tokenizer.controls, self.tokenizer.config)
            template.check(chat, messages)
        except ValueError as error:
            raise UserError(
                f"{place}: the model's chat template depends on what this conversation says ({error}). "
                "Remove that text, or give a copy of the model a chat_template.jinja that does not."
            ) from error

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

    def _chosen_length(self) -> int:
        """Longer, if over 5% of the examples would be cut. Shorter for a small set, if that cuts none."""
        if longer := self._length_for_most():
            return min(longer, self.longest)
        if not (self.least_sequences and len(self._needed)):
            return self.length
        filled = self._needed.sum() / self.least_sequences
        return min(self.length, _round_length(max(filled, self._needed.max(), _SHORTEST_CHOSEN)))

    def _length_for_most(self) -> int:
        """A round length that holds 95% of the examples, or 0 if `length` does."""
        if not len(self._needed):
            return 0
        needed = np.sort(self._needed)[len(self._needed) * 19 // 20]
        return _round_length(needed) if needed > self.length else 0

    def _length_advice(self) -> str:
        if (needed := self._length_for_most()) > MAX_SEQ_LEN:
            return f"Split or shorten them: --max_seq_len is at most {MAX_SEQ_LEN:,}"
        return f"--max_seq_len {needed} would hold 95% of them whole" if needed else "Shorten the longest"

    def nothing_left(self, name: str) -> UserError:
        reasons = "; ".join(self._read_as + self.reader.summary()) or "no records"
        if "--max_seq_len" in reasons:
            remedy = self._length_advice()
        elif "roles not known" in reasons:
            remedy = "Name the speakers user and assistant"
        else:
            remedy = "Bring prompts with their answers"
        return UserError(f"{name}: no {self.name} is left to train on ({reasons}). {remedy}.")

    def summary(self) -> list[str]:
        lines = self._read_as + self.reader.summary()
        if (share := np.mean(self._needed > self.length)) > 0.1:
            lines.append(
                f"warning: {share:.0%} of the {self.name}s are cut or dropped, being longer than "
                f"{self.length:,} tokens. {self._length_advice()}."
            )
        return lines
