"""Token files: headerless ids, written in shards into a folder and read back as one stream."""

import errno
import hashlib
import os
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from cli import UserError
from storage import FORMAT_VERSION, whole_folder, write_json
from tokenizer.base import Tokenizer

_SHARD_TOKENS = 1 << 28


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def read_array(path: Path, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    """A copy of part of a file. Each read maps it anew, since a kept map's pages stay resident."""
    try:
        mapped = np.memmap(path, dtype, "r", offset=start * dtype.itemsize, shape=stop - start)
        return np.array(mapped)
    except ValueError:
        raise UserError(f"{path} has become shorter while in use. Restore it, or make it again.") from None


class ShardWriter:
    """Documents end to end: BOS if the model expects it, the ids of each piece, and one end token."""

    def __init__(self, folder: Path, split: str, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._split = split
        self._dtype = token_dtype(tokenizer.vocab_size)
        self._bos = tokenizer.bos
        self._eos_id = tokenizer.eos_id
        self._document: object = None  # the one that is open
        self._waiting = array("I")
        self._sizes: Counter[str] = Counter()

    def add(self, document: object, ids: list[int]) -> int:
        """Returns the number of tokens that this adds."""
        if len(self._waiting) > 1 << 16:
            self._write()
        added = len(ids)
        if document != self._document:
            self._end_document()
            self._waiting.fromlist(self._bos)
            self._document = document
            added += len(self._bos) + 1  # its end token is counted now
        self._waiting.fromlist(ids)
        return added

    def finish(self) -> dict[str, int]:
        """Returns the number of tokens in each file."""
        self._end_document()
        self._write()
        return dict(self._sizes)

    def _end_document(self) -> None:
        if self._document is not None:
            self._waiting.append(self._eos_id)

    def _write(self) -> None:
        ids = np.array(self._waiting, self._dtype)
        self._waiting = array("I")
        while len(ids):
            number, used = divmod(self._sizes.total(), _SHARD_TOKENS)
            room = _SHARD_TOKENS - used
            part = ids[:room]
            ids = ids[room:]
            name = f"{self._split}_{number:05}.bin"
            with (self._folder / name).open("ab") as file:
                file.write(part.tobytes())
            self._sizes[name] += len(part)


class Span(NamedTuple):
    path: Path
    start: int  # in tokens
    stop: int


class TokenStream:
    """Spans of token files, end to end. Opening one reads nothing, so ids are checked as they are read."""

    def __init__(self, spans: Sequence[Span], vocab_size: int) -> None:
        self._spans = [span for span in spans if span.stop > span.start]
        self._offsets = [0, *accumulate(span.stop - span.start for span in self._spans)]
        self._vocab_size = vocab_size
        self._dtype = token_dtype(vocab_size)

    def __len__(self) -> int:
        return self._offsets[-1]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Where that part of the stream lies on disk."""
        while start < min(stop, len(self)):
            number = bisect_right(self._offsets, start) - 1
            span = self._spans[number]
            end = min(stop, self._offsets[number + 1])
            shift = span.start - self._offsets[number]
            yield Span(span.path, start + shift, end + shift)
            start = end

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [self._ids(*span) for span in self.spans(start, stop)]
        return np.concatenate(parts).astype(np.int64)

    def _ids(self, path: Path, first: int, last: int) -> np.ndarray:
        ids = read_array(path, self._dtype, first, last)
        if ids.max() >= self._vocab_size:
            raise UserError(
                f"{path}, token {first + int(ids.argmax()):,}: id {ids.max()} is beyond the vocabulary "
                f"of {self._vocab_size:,}. The file is damaged, or was made with another tokenizer."
            )
        return ids

    def fingerprint(self) -> str:
        """From sizes and a few blocks of each file: hashing all of a large corpus would take minutes.

        A bad id in those blocks is refused now. Repaired mid-run, it would change the fingerprint.
        """
        digest = hashlib.sha256(str(self._offsets).encode())
        for path, start, stop in self._spans:
            block = min(1 << 14, stop - start)
            for quarter in range(5):
                first = start + (stop - start - block) * quarter // 4
                digest.update(self._ids(path, first, first + block).tobytes())
        return digest.hexdigest()


def build_once(folder: Path, build: Callable[[Path], dict[str, Any]]) -> bool:
    """Unless `folder` is finished, have `build` fill it and return its meta. Say whether it was built.

    Of several processes one builds, and the others wait for it.
    """
    if (folder / "meta.json").exists():
        return False
    target = folder.resolve()
    if os.path.ismount(target):
        raise UserError(f"{folder} is a mount point, which cannot be replaced. Name a new folder inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = target.with_name(f".{target.name}.lock")
    with FileLock(lock):
        try:
            if (target / "meta.json").exists():
                return False
            if target.exists() and any(target.iterdir()):
                raise UserError(f"{folder} holds other files, and is left as it is. Choose another folder.")
            with whole_folder(target) as partial:
                write_json(partial / "meta.json", {"format_version": FORMAT_VERSION} | build(partial))
            return True
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            remedy = "Nothing of it was kept. Free some space, or use another disk"
            raise UserError(f"{folder} could not be written: {error.strerror}. {remedy}.") from None
        finally:
            with suppress(OSError):  # filelock notices a deleted file; on Windows it deletes it itself
                lock.unlink()
