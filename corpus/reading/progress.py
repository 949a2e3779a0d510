"""Progress through files, by their bytes."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cli import notice


class _Lines(tqdm):
    """For a log file, where a bar that redraws itself would be noise."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: notice(line) if line else None


def progress(label: str, files: Sequence[Path]) -> tqdm:
    total = sum(path.stat().st_size for path in files)
    options = {"desc": label, "total": total, "leave": False, "smoothing": 0}
    options |= {"unit": "B", "unit_scale": True}
    if sys.stderr.isatty():
        return tqdm(**options)
    return _Lines(**options, ncols=0, mininterval=10, maxinterval=60, delay=10)
