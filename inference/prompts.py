"""The file of `eval.py --prompts`."""

from pathlib import Path
from typing import Any

from cli import UserError
from corpus import record_shapes as shapes
from corpus.files import container, find_files
from corpus.reader import Reader
from corpus.record_shapes import is_turn
from corpus.records import BadRecord, Fields, joined, unfolded

_FIELDS = ["prompt", "question", "query", "instruction", "input", "text", "问题"]
_REMEDY = "Name the prompt's field with --prompt_field"


def read_prompts(reader: Reader, source: Path) -> list[str]:
    """Each line of a text file. Of a record, its prompt; of a conversation, the first user's message."""
    names = [reader.prompt_field.strip().lower()] if reader.prompt_field else _FIELDS
    headers = [{name} for name in names] + shapes.CHAT_HEADERS
    prompts: list[str] = []
    for path in find_files([source]):
        for place, fields in reader.records(path, headers, remedy=_REMEDY):
            try:
                prompts += (
                    fields["text"].split("\n") if container(path) == "text" else [_prompt(fields, names)]
                )
            except BadRecord as error:
                reader.reject(place, error)
    prompts = [prompt.strip() for prompt in prompts if prompt.strip()]
    if not prompts:
        raise UserError(f"{source}: holds no prompt. Write one on each line.")
    return prompts


def _prompt(fields: dict[str, Any], names: list[str]) -> str:
    record = Fields(fields)
    name = record.first(*names)
    if name == "instruction":
        return joined(record[name], record["input"])
    value = unfolded(record.get(name))
    if name and not (isinstance(value, list) and any(map(is_turn, value))):
        return joined(record[name])
    turns = shapes.to_messages(record, prompt_field=name or None)
    return next((content for role, content in turns if role == "user"), "")
