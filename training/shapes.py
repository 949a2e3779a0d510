"""A new model's shape: which preset a corpus has enough text for, its context, and whether it is tied."""

import math
from dataclasses import fields, replace
from typing import Any

from model import PRESETS, ModelConfig
from training.recipe import layer_parameters

ASSUMED_VOCABULARY = 32_000  # by a dry run that has no tokenizer
SMALLEST_PRESET = "tiny"  # for a corpus of any size
DEFAULT_PRESET = "base"  # and the largest that is chosen without --hours
_TOKENS_PER_WEIGHT = 4  # of the layers: the least text for which a preset is chosen


def preset_shape(
    preset: str, vocab_size: int, corpus_tokens: float = math.inf, **changes: Any
) -> ModelConfig:
    """A field comes from `changes`, else from the preset, else from a rule here, else from ModelConfig."""
    context = default_context(PRESETS[preset]["hidden_size"], corpus_tokens)
    fields = {"max_position_embeddings": context, **PRESETS[preset], **changes}
    if "tie_word_embeddings" in fields:
        return ModelConfig(vocab_size, **fields)
    untied = ModelConfig(vocab_size, tie_word_embeddings=False, **fields)
    return replace(untied, tie_word_embeddings=_should_tie(untied))


def default_context(preset_hidden_size: int, corpus_tokens: float) -> int:
    """1,024 holds nearly any conversation. A small corpus needs small batches, and so shorter sequences."""
    if preset_hidden_size >= 1536:  # from `large` up
        return 2048
    if preset_hidden_size > 1024 or corpus_tokens >= 2**22:
        return 1024
    if preset_hidden_size > 128 or corpus_tokens >= 2**20:
        return 512
    return 256


def _should_tie(shape: ModelConfig) -> bool:
    """An output layer of its own learns faster, and is worth its memory unless it dwarfs the layers."""
    return shape.vocab_size * shape.hidden_size > 4 * layer_parameters(shape)


def least_text(preset: str) -> int:
    """The tokens from which a preset is worth training."""
    return _TOKENS_PER_WEIGHT * layer_parameters(preset_shape(preset, ASSUMED_VOCABULARY))


def presets_by_size() -> list[str]:
    """Those to choose from, the smallest first. A fork's smaller ones are taken only by name."""
    larger = [name for name in PRESETS if least_text(name) > least_text(SMALLEST_PRESET)]
    return [SMALLEST_PRESET, *sorted(larger, key=least_text)]


def presets_for_corpus(tokens: float) -> list[str]:
    """Those that there is enough text for, the smallest first."""
    smallest, *larger = presets_by_size()
    return [smallest, *(name for name in larger if least_text(name) <= tokens)]


def largest_preset(tokens: int) -> tuple[str, str]:
    """That there is enough text for, up to the default; and the reason."""
    presets = presets_for_corpus(tokens)
    corpus = f"the corpus has {tokens:,} tokens"
    if DEFAULT_PRESET in presets:
        return DEFAULT_PRESET, f"{corpus}, and larger sizes are chosen only by --hours"
    larger = presets_by_size()[len(presets)]
    return presets[-1], f"{corpus}, and the next size, {larger}, needs {least_text(larger):,}"


def shape_flags(settings: object) -> list[str]:
    """The fields of ModelConfig that are flags too. The vocabulary is the tokenizer's to give."""
    names = [spec.name for spec in fields(ModelConfig) if spec.name != "vocab_size"]
    return [name for name in names if hasattr(settings, name)]
