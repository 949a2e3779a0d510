"""--encoding: one value for all the files, or one for each entry. Nothing is detected."""

import io
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cli import UserError
from corpus.reading.containers import TEXT_CONTAINERS, container
from corpus.reading.files import expand, resolved
from corpus.reading.text_files import open_text

_MOST_QUOTED = 20  # entries
_QUOTED = 60  # characters of each
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]")


class Encodings:
    def __init__(
        self,
        names: str | Sequence[str] = "utf-8",
        entries: Sequence[str | Path] = (),
        further: Sequence[str | Path] = (),
    ) -> None:
        """`further` are the entries of --val_data or --prompts, whose values may follow the others."""
        self.names = [names] if isinstance(names, str) else list(names)
        self._entries = [*entries, *further]
        for name in self.names:
            _refuse_unknown(name)
        if not self.names or len(self.names) not in (1, len(entries), len(self._entries)):
            raise UserError(
                f"--encoding has {len(self.names)} values. Give one, or one for each of the {len(entries)} "
                "files, folders or globs, in their order."
            )
        self._default = "utf-8"
        self._by_file: dict[Path, str] = {}
        if len(self.names) == 1:
            self._default = self.names[0]
        else:
            for entry, name in zip(self._entries, self.names, strict=False):
                self._by_file |= {path.resolve(): name for path, _ in expand(entry)}

    def of(self, path: Path) -> str:
        return self._by_file.get(path.resolve(), self._default) if self._by_file else self._default

    def first_words(self, files: Sequence[Path]) -> list[str]:
        """A line for each entry, from the first of its `files`. A wrong encoding often gives no error."""
        if self.names == ["utf-8"]:
            return []
        decoded = resolved(path for path in files if container(path) in TEXT_CONTAINERS)
        lines = []
        for entry in self._entries[:_MOST_QUOTED]:
            paths = (path for path, _ in expand(entry) if path.resolve() in decoded)
            if path := next(paths, None):
                with suppress(OSError, EOFError, UnicodeError, zlib.error):  # the reader says what is wrong
                    lines.append(f"{path}, read as {self.of(path)}, begins: {self._opening(path)}")
        return lines

    def _opening(self, path: Path) -> str:
        with path.open("rb", buffering=0) as file:
            words = " ".join(open_text(path, file, self.of(path)).read(100_000).split())
        opening = words[:_QUOTED]
        telling = _BEYOND_ASCII.search(words)  # ASCII reads alike in most encodings
        if not telling or telling.start() < _QUOTED:
            return repr(opening)
        start = max(_QUOTED, telling.start() - 10)
        return f"{opening!r} ... {words[start : start + _QUOTED]!r}"


def _refuse_unknown(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        is_file = Path(name).exists()  # the flag takes all the words after it
        remedy = "Name your files before --encoding" if is_file else "Try gb18030, big5, cp1252 or utf-16"
        raise UserError(f"--encoding {name} is unknown. {remedy}.") from None
