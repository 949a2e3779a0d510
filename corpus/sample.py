"""The shipped sample, which lets every script run before the user has any data."""

from pathlib import Path

from corpus.prepare import ShardSettings, prepare

_SHIPPED = Path(__file__).resolve().parent.parent / "data" / "sample"
SAMPLE_TEXT = _SHIPPED / "text.jsonl"
SAMPLE_CHATS = _SHIPPED / "chats.jsonl"
SAMPLE_PAIRS = _SHIPPED / "pairs.jsonl"
SAMPLE_DIR = Path("data/sample_tokens")  # apart from data/pretrain, which is kept for the user's corpus


def prepare_sample() -> Path:
    """The sample's data folder in the working directory, made if it is absent."""
    if not (SAMPLE_DIR / "meta.json").exists():
        prepare([SAMPLE_TEXT], SAMPLE_DIR, ShardSettings())
    return SAMPLE_DIR
