"""Chats that were published as a template, with {{name}} left for their user to fill in."""

import re
from pathlib import Path

from cli import UserError
from corpus.reading.cleaning import is_trained
from corpus.reading.records import Parsed
from tokenizer.chat_format import Message

_PLACEHOLDER = re.compile(r"(?<![A-Za-z^_}])\{\{ *[^\W\d][\w .-]{1,40}\}\}")  # not LaTeX's \frac{{ab}}{{cd}}
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)  # where it is a lesson in a template language


def refuse_placeholders(path: Path, examples: Parsed) -> Parsed:
    """Hands on a file's examples, and at their end refuses it if most answers are unfilled."""
    total = 0
    unfilled = 0
    for place, sides in examples:
        total += 1
        if found := _placeholder_in(sides[0]):
            unfilled += 1
            example = found
        yield place, sides
    if unfilled > total / 2:
        raise UserError(
            f"{path}: {example} is an unfilled placeholder, and the answers of {unfilled:,} of its {total:,} "
            "records hold one. The model would learn to write them. Replace each with what it stands for."
        )


def _placeholder_in(messages: list[Message]) -> str:
    for turn in messages:
        if "{{" not in turn.content or not is_trained(turn):
            continue
        if found := _PLACEHOLDER.search(_CODE.sub(" ", turn.content)):
            return found[0]
    return ""
