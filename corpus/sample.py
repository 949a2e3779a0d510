"""The shipped sample, which lets every script run before the user has any data."""

from pathlib import Path

from corpus.prepare import Inputs, ShardSettings, default_vocab_size, prepare, sample_text
from tokenizer.base import Tokenizer
from tokenizer.load import load_tokenizer
from tokenizer.train import train_tokenizer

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


def is_sample_tokenizer(tokenizer: Tokenizer) -> bool:
    """A tokenizer is trained on its model's text, so this tells the sample's own model, wherever it lies."""
    if (SAMPLE_DIR / "meta.json").exists():
        return tokenizer.fingerprint == load_tokenizer(SAMPLE_DIR).fingerprint
    text = sample_text(Inputs([SAMPLE_TEXT]), ShardSettings())
    vocab_size = default_vocab_size(text.corpus_size)
    if tokenizer.vocab_size > vocab_size:  # most models, which are spared the training below
        return False
    return tokenizer.fingerprint == train_tokenizer(text.texts, vocab_size).fingerprint
