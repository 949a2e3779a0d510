"""Progress through files, by their bytes."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from cli import progress_bar


def progress(label: str, files: Sequence[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    return progress_bar(label, total, unit="B", unit_scale=True)
