"""The format that a file's name promises."""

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
