"""Markdown tables in which users' and models' text stays text."""

import re
import unicodedata
from collections.abc import Sequence

from cli import printable

_NARROWEST = 3  # some renderers need three dashes under a header
_WIDEST = 40  # columns are padded up to this, so that a table also reads well in a terminal
# What could start markup, a formula or a link. An underscore within a word starts nothing.
_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")
# These are written as HTML entities, because not every renderer honours a backslash before them.
_ENTITIES = re.compile(r"[&<>~$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_NAMED = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def escape(text: str) -> str:
    text = _MARKUP.sub(lambda found: "\\" + found[0], printable(text))
    text = _ENTITIES.sub(lambda found: _NAMED.get(found[0], f"&#{ord(found[0])};"), text)
    return re.sub("[\n\u2028\u2029]", "<br>", text)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    cells = [[escape(cell) for cell in row] for row in rows]
    widths = []
    for column in zip(*cells, strict=True):
        widest = max(map(_width, column))
        widths.append(min(max(widest, _NARROWEST), _WIDEST))
    rule = ["-" * width for width in widths]
    lines = []
    for row in [cells[0], rule, *cells[1:]]:
        padded = map(_pad, row, widths)
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """In a terminal, where a Chinese character takes two columns."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
