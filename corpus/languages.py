"""Whether a model learns Chinese or English, for its card. It goes by the script alone."""

import re

from corpus.rows import Rows
from tokenizer.base import Tokenizer

# About one word each. A lone character does not count: a vocabulary has every one that its text had.
_WORDS = {"zh": "[\u4e00-\u9fff]{2}", "en": "[A-Za-z]{2,}"}
_OTHER_WORD = r"[^\W\d_A-Za-z\u4e00-\u9fff]{2,}"
_LEAST_SHARE = 0.2
_ROWS = 32  # that are looked at


def trained_languages(rows: Rows, tokenizer: Tokenizer) -> list[str]:
    """Of the targets alone, as a chat template or a system prompt may be in another language."""
    texts = []
    for index in range(min(_ROWS, len(rows))):
        targets = rows[index].targets
        spelled = targets[(targets >= 0) & (targets < tokenizer.vocab_size)]
        texts.append(tokenizer.decode(spelled.tolist()))
    return _languages_of(" ".join(texts))


def vocabulary_languages(tokenizer: Tokenizer) -> list[str]:
    pieces = [tokenizer.decode([token]) for token in range(tokenizer.vocab_size)]
    return _languages_of(" ".join(pieces))


def _languages_of(text: str) -> list[str]:
    """Those that have a fair share of its words, the commonest first."""
    counts = {language: len(re.findall(word, text)) for language, word in _WORDS.items()}
    total = sum(counts.values()) + len(re.findall(_OTHER_WORD, text))
    common = [language for language in counts if counts[language] > _LEAST_SHARE * total]
    return sorted(common, key=lambda language: -counts[language])
