"""The sampling values that a model runs with: the same in chat.py, in eval.py and in every export."""

from dataclasses import replace
from typing import Any

from cli import UserError
from inference.generation import Sampling
from tokenizer.base import Tokenizer

_SHARED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # as in generation_config.json


def choose_sampling(flags: Sampling, tokenizer: Tokenizer) -> Sampling:
    """Each value is the flag's if that was typed, else the model's own, and else the flag's default."""
    stored = tokenizer.generation
    brought = {name: stored[name] for name in _SHARED if stored.get(name) is not None}
    if stored.get("do_sample") is False:
        brought["temperature"] = 0
    untyped = {name: value for name, value in brought.items() if not flags.was_typed(name)}
    try:
        return replace(flags, **untyped)
    except UserError as error:
        raise UserError(f"the model's generation_config.json: {error} Correct it there.") from error


def exported_sampling(tokenizer: Tokenizer) -> dict[str, Any]:
    """All of them, even those that are off, because each program has other defaults."""
    sampling = choose_sampling(Sampling(), tokenizer)
    return {
        "temperature": float(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": float(sampling.top_p),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
    }


def exported_generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """The model's generation_config.json, with those values."""
    sampling = exported_sampling(tokenizer)
    config = tokenizer.generation | sampling | {"do_sample": sampling["temperature"] > 0}
    if not config["do_sample"]:  # transformers refuses to save a greedy model that has these
        for name in ("temperature", "top_k", "top_p", "min_p"):
            del config[name]
    config.pop("_from_model_config", None)  # with it, older versions would go by config.json alone
    return config
