"""Turn your files into a tokenizer and token shards for pretrain.py. See docs/data.md."""

from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from cli import UserError, command, launch, say
from corpus.prepare import Meta, ShardSettings, prepare, revision_of
from corpus.reading.encodings import Encodings
from corpus.reading.files import distinct, find_splits, resolved
from corpus.sample import SAMPLE_DIR, SAMPLE_TEXT
from saved_models.locate import find_tokenizer

_DEFAULT_DIR = Path("data/pretrain")


@dataclass(frozen=True)
class Settings(ShardSettings):
    """Turn text, JSON, tables, parquet or Arrow files into a tokenizer and token shards for pretrain.py."""

    sources: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files, folders or globs. None: the shipped sample."""
    out_dir: Path | None = None
    """The data folder to make. Default: data/pretrain, or data/sample_tokens for the sample."""
    val_data: tuple[str, ...] = ()
    """Files, folders or globs to hold out. Default: a validation split, or else 1% of the documents."""


def main(settings: Settings) -> None:
    if settings.tokenizer and settings.vocab_size:
        raise UserError("--tokenizer brings its own vocabulary. Leave out --vocab_size, or --tokenizer.")
    out_dir = settings.out_dir or (_DEFAULT_DIR if settings.sources else SAMPLE_DIR)
    sources = settings.sources or (str(SAMPLE_TEXT),)
    encodings = Encodings(settings.encoding, sources, settings.val_data)
    found = find_splits(sources, settings.val_data, plain_text=True, version=revision_of(out_dir))
    val_files = distinct(path for splits in found for path in splits.validation)
    train_files = [path for splits in found for path in splits.train]
    files = _outside(out_dir, distinct(train_files, but=resolved(val_files)))
    named = settings.tokenizer.as_posix() if settings.tokenizer else None
    tokenizer = find_tokenizer(named) if named else None

    meta = prepare(files, out_dir, replace(settings, tokenizer=tokenizer), val_files, encodings)

    _print_table(meta)
    say(*encodings.first_words([*files, *val_files]))
    say(*meta.get("notes", ()))
    for splits in found:
        say(*splits.notes())
    held_out = sum(size for name, size in meta["shards"].items() if name.startswith("val"))
    sizes = f"{meta['tokens'] - held_out:,} tokens for training, {held_out:,} for validation"
    say(f"{out_dir} holds {sizes}, vocabulary of {meta['vocab_size']:,}")
    pretrain_default = _DEFAULT_DIR if _DEFAULT_DIR.exists() else SAMPLE_DIR
    flags = [] if out_dir == pretrain_default else ["--data_dir", out_dir]
    if named and tokenizer and (tokenizer / "config.json").exists():  # the tokens are for that model
        flags += ["--init_from", named]
    say(f"next: {command('pretrain', *flags)}")


def _outside(out_dir: Path, files: list[Path]) -> list[Path]:
    """A source folder may contain the output of an earlier run."""
    folder = out_dir.resolve()
    return [path for path in files if not path.resolve().is_relative_to(folder)] or files


def _print_table(meta: Meta, most: int = 20) -> None:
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
        say(f"{source['documents']:>11,} {source['tokens']:>15,} {ratio:>11.2f}  {label}")


if __name__ == "__main__":
    launch(main, Settings)
