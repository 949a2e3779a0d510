"""Turn your files into a tokenizer and token shards for pretrain.py. See docs/data.md."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import tyro

from cli import UserError, command, launch, printable
from corpus.files import distinct, find_splits
from corpus.prepare import Recipe, prepare
from corpus.sample import SAMPLE_DIR, SAMPLE_TEXT
from training.locate import find_tokenizer

_DEFAULT_DIR = Path("data/pretrain")
_LIMITS = {"vocab_size": (1, 1_000_000), "workers": (1, 1024), "min_chars": (0, 1_000_000)}


@dataclass(frozen=True)
class Settings:
    """Turn text, JSON, tables, parquet or Arrow files into a tokenizer and token shards for pretrain.py."""

    sources: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files, folders or globs. None: the shipped sample."""
    out_dir: Path | None = None
    """The data folder to make. Default: data/pretrain, or data/sample_tokens for the sample."""
    vocab_size: int | None = None
    """Pieces in the tokenizer to train. Default: from 2,048 to 32,000, by the size of the corpus."""
    tokenizer: Path | None = None
    """Use this tokenizer and train none: a .model file, a data folder, or what --init_from takes."""
    text_field: str | None = None
    """The field or column that holds the text, where it is not recognised."""
    encoding: str = "utf-8"
    """The files' encoding, such as gb18030 or utf-16."""
    min_chars: int = 1
    """Drop documents with fewer characters."""
    dedup: Literal["none", "exact", "near"] = "exact"
    """Drop documents that repeat an earlier one: exactly, or also nearly (by MinHash)."""
    workers: int | None = None
    """Threads that tokenize. They do not change the result. Default: one for each core."""
    skip_bad_records: bool = False
    """Count records that cannot be read and go on, instead of stopping at the first."""
    val_data: tuple[str, ...] = ()
    """Files, folders or globs to hold out. Default: a validation split, or else 1% of the documents."""


def main(settings: Settings) -> None:
    for name, (least, most) in _LIMITS.items():
        if (value := getattr(settings, name)) is not None and not least <= value <= most:
            raise UserError(f"--{name} must be at least {least} and at most {most:,}, not {value}.")
    if settings.tokenizer and settings.vocab_size:
        raise UserError("--tokenizer brings its own vocabulary. Leave out --vocab_size, or --tokenizer.")
    out_dir = settings.out_dir or (_DEFAULT_DIR if settings.sources else SAMPLE_DIR)
    found = find_splits(settings.sources or [SAMPLE_TEXT], settings.val_data, plain_text=True)
    val_files = distinct(path for splits in found for path in splits.validation)
    files = distinct([*val_files, *(path for splits in found for path in splits.train)])[len(val_files) :]
    # A source folder may contain the output of an earlier run.
    files = [path for path in files if not path.resolve().is_relative_to(out_dir.resolve())] or files
    recipe = Recipe(**{field.name: getattr(settings, field.name) for field in fields(Recipe)})
    named = Path(settings.tokenizer).as_posix() if settings.tokenizer else None
    tokenizer = find_tokenizer(named) if named else None
    workers = settings.workers or os.cpu_count() or 1

    meta = prepare(files, out_dir, replace(recipe, tokenizer=tokenizer), workers, val_files=val_files)

    _print_table(meta)
    for note in (*meta.get("notes", ()), *(note for splits in found for note in splits.notes())):
        _say(note)
    held_out = sum(size for name, size in meta["shards"].items() if name.startswith("val"))
    _say(
        f"{out_dir} holds {meta['tokens'] - held_out:,} tokens for training, {held_out:,} for validation, "
        f"vocabulary of {meta['vocab_size']:,}"
    )
    pretrain_default = _DEFAULT_DIR if _DEFAULT_DIR.exists() else SAMPLE_DIR
    flags = [] if out_dir == pretrain_default else ["--data_dir", out_dir]
    if named and tokenizer and (tokenizer / "config.json").exists():  # the tokens are for that model
        flags += ["--init_from", named]
    _say(f"next: {command('pretrain', *flags)}")


def _say(line: str) -> None:
    print(printable(line))  # the names of files and fields are not ours


def _print_table(meta: dict[str, Any], most: int = 20) -> None:
    sources = meta["sources"]
    rows = list(sources.items())[:most]
    if len(sources) > 1:
        label = "total" if len(sources) <= most else f"total of {len(sources):,} (each is in meta.json)"
        rows.append((label, meta))
    print(f"{'documents':>11} {'tokens':>15} {'chars/token':>11}  source (dropped or mended)")
    for name, source in rows:
        ratio = source["characters"] / max(1, source["tokens"])
        dropped = ", ".join(f"{reason}: {count:,}" for reason, count in source["skipped"].items())
        label = f"{name} ({dropped})" if dropped else name
        _say(f"{source['documents']:>11,} {source['tokens']:>15,} {ratio:>11.2f}  {label}")


if __name__ == "__main__":
    launch(main, Settings)
