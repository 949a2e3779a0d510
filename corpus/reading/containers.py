"""The format that a file's name promises, and JSON that has another name."""

import json
import re
from pathlib import Path

CONTAINERS = {
    ".txt": "text",
    ".md": "text",
    ".markdown": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
}
TEXT_CONTAINERS = ("text", "json", "table")  # these have an encoding. The others also compress themselves
SNIFFED = 4096  # characters at a file's start that tell whether it is JSON
RENAME_JSON = "holds JSON, which its name does not say. Rename it, and any like it, to end in .jsonl"
# An object's first name, or an array's first string.
_JSON_OPENING = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|(?:\s*\[)+\s*"(?:[^"\\\n]|\\.)*"\s*[,\]]')


def extension(path: Path) -> str:
    """In lower case, and under any .gz or .zst."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in (".gz", ".zst") else suffix


def container(path: Path) -> str | None:
    """One of the values in the table above, or None for a file that we do not read."""
    kind = CONTAINERS.get(extension(path))
    is_compressed = path.suffix.lower() != extension(path)
    if is_compressed and kind not in TEXT_CONTAINERS:
        return None
    return kind


def looks_like_json(start: str) -> bool:
    """A page that opens with a piece of JSON, and goes on in prose, does not."""
    if not _JSON_OPENING.match(start):
        return False
    start = start.lstrip()
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(start)
    except (ValueError, RecursionError):  # the first value goes on past `start`
        return True
    following = start[end:].lstrip()
    return not following or following[0] in "{[,"
