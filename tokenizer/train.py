"""Trains a lossless SentencePiece BPE."""

import io
import re
from collections import Counter

from sentencepiece import SentencePieceTrainer

from cli import UserError, notice
from tokenizer.pieces import ROLE_TOKENS, PieceTokenizer

_SYMBOLS = ["\n", "\t"]  # the trainer would not learn these by itself
_RESERVED = 3 + len(ROLE_TOKENS) + len(_SYMBOLS) + 256  # with <unk>, <s>, </s> and the bytes
_UNLEARNABLE = "\n\t\r\0▁▅"  # the trainer skips, trims or misreads a sentence that holds one
_SENTENCE = 1000  # characters; it skips longer sentences too


def train_tokenizer(texts: list[str], vocab_size: int) -> PieceTokenizer:
    """`texts` is a bounded sample of the corpus. A corpus too small for `vocab_size` gets fewer pieces."""
    if vocab_size < _RESERVED + 4:
        raise UserError(f"--vocab_size {vocab_size} cannot hold the 256 bytes. Give {_RESERVED + 4} or more.")
    by_frequency = Counter("".join(texts)).most_common()
    alphabet = "".join(character for character, _ in by_frequency if character not in _UNLEARNABLE + " ")
    # A quarter of the room stays for merges. The rarest characters go to byte fallback, which loses nothing.
    kept = (vocab_size - _RESERVED) * 3 // 4 - 1  # less one, for the space
    tokenizer = _train(texts, vocab_size, rare=alphabet[kept:])
    unused = vocab_size - tokenizer.vocab_size
    if unused and len(alphabet) > kept:  # the merges left room for more characters
        tokenizer = _train(texts, vocab_size, rare=alphabet[kept + unused :])
    if tokenizer.vocab_size < vocab_size:
        notice(f"The text allows a vocabulary of only {tokenizer.vocab_size:,} pieces, not {vocab_size:,}.")
    return tokenizer


def _train(texts: list[str], vocab_size: int, rare: str) -> PieceTokenizer:
    """The trainer is shown no `rare` character: the text is cut into sentences around them."""
    sentence = re.compile(f"[^{re.escape(_UNLEARNABLE + rare)}]{{1,{_SENTENCE}}}")
    sentences = [found for text in texts for found in sentence.findall(text)]
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences, " "]),  # the space must be a piece: its bytes would decode as ▁
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        control_symbols=list(ROLE_TOKENS.values()),
        user_defined_symbols=_SYMBOLS,
        max_sentence_length=4 * _SENTENCE,  # bytes
        minloglevel=2,
    )
    return PieceTokenizer(model.getvalue(), "the trained tokenizer")
