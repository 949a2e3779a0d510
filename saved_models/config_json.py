"""config.json: ours is a stock LLaMA's, and another's is taken only if we compute it exactly."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from cli import UserError
from model import Llama, ModelConfig
from saved_models.locate import where_its_code_is
from saved_models.plain_llama import STOCK_WEIGHT, computes_stock
from saved_models.probe import write_probe
from saved_models.tensors import saved_tensors
from storage import FORMAT_VERSION, read_json, write_json
from tokenizer.load import Tokenizer, load_tokenizer

_FORK = "crialm_fork"  # a model_type that no other runtime will mistake for LLaMA
_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# transformers' values for what a config.json leaves out.
_DEFAULTS = {
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
# What another's config.json must say, or leave out, unless a fork has added the field to ModelConfig.
_ONLY_VALUE = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
_LIMITS = {"num_hidden_layers": 128, "hidden_size": 2**14, "intermediate_size": 2**16, "vocab_size": 2**19}
_OFF = ("None", "False", "0", "0.0", "1", "1.0")  # as text, since True == 1


def foreign_parts(model: Llama) -> list[str]:
    """The config fields, parameters and buffers that a fork has added to stock LLaMA.

    A field does not count while it is switched off: at a default of None, False, 0 or 1.
    """
    fields = []
    for field in dataclasses.fields(model.config):
        is_stock = field.name in (*_SHAPE, *_DEFAULTS)
        is_off = getattr(model.config, field.name) == field.default and repr(field.default) in _OFF
        if not (is_stock or is_off):
            fields.append(field.name)
    return fields + [name for name in saved_tensors(model) if not STOCK_WEIGHT.fullmatch(name)]


def write_config(folder: Path, model: Llama, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """All of a model's folder but its weights."""
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    fields = dataclasses.asdict(model.config)
    kind: dict[str, Any] = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    if foreign := foreign_parts(model):
        kind = {"model_type": _FORK, "fork_fields": [name for name in foreign if name in fields]}
    elif not computes_stock(model.config, model.step):
        kind = {"model_type": _FORK, "fork_arithmetic": True}
    rest = {"hidden_act": "silu", "torch_dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **kind, **fields, **ids, **rest})
    write_probe(folder, model.config, model.step, is_stock=kind["model_type"] == "llama")
    stops = list(tokenizer.chat.stop_ids)
    generation = tokenizer.generation | ids | {"eos_token_id": stops, "pad_token_id": stops[0]}
    write_json(folder / "generation_config.json", generation)
    tokenizer.save(folder)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} holds a peft adapter, which transformers would apply. Merge it into a new folder "
            "with peft's merge_and_unload, or remove adapter_config.json from a copy to use the base alone."
        )
    try:
        return _parse_config(path, read_json(path))
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} does not describe a LLaMA: {error}. Mend it, or copy it again.") from error


def _parse_config(path: Path, stored: dict[str, Any]) -> ModelConfig:
    known = {field.name for field in dataclasses.fields(ModelConfig)}
    if stored.get("model_type") not in ("llama", _FORK):
        raise UserError(f"{path}: the architecture is {stored.get('model_type')}; only llama is implemented.")
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    lacking = [name for name in stored.get("fork_fields", []) if name not in known]
    lacking += [
        f"{name} = {stored[name]}"
        for name, value in _ONLY_VALUE.items()
        if stored.get(name, value) != value and name not in known
    ]
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        lacking.append(f"rotary scaling ({scaling})")
    given = {name: value for name, value in (stored | rope).items() if name in known}
    values = _DEFAULTS | given
    values["num_key_value_heads"] = values["num_key_value_heads"] or values.get("num_attention_heads")
    for name in (*_SHAPE, *_DEFAULTS):
        if not _is_valid(name, values.get(name)):
            raise ValueError(f"{name} cannot be {values.get(name)!r}")
    config = ModelConfig(**values)  # type: ignore[arg-type]
    if stored.get("head_dim") not in (None, config.head_dim):
        lacking.append(f"head_dim = {stored['head_dim']}")
    if lacking:
        advice = f" {where_its_code_is(path.parent)}" if stored["model_type"] == _FORK else ""
        raise UserError(f"{path}: model.py does not implement {', '.join(lacking)}.{advice}")
    return config


def _is_valid(name: str, value: Any) -> bool:
    if name == "tie_word_embeddings":
        return value in (True, False, None)
    may_be_a_float = isinstance(_DEFAULTS.get(name), float)
    is_number = type(value) is int or (may_be_a_float and type(value) is float)  # and not a bool
    return is_number and 0 < value <= _LIMITS.get(name, 2**40)


def read_tokenizer(place: Path, config: ModelConfig) -> Tokenizer:
    tokenizer = load_tokenizer(place)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"{place}: the model has {config.vocab_size:,} embeddings, but the tokenizer has "
            f"{tokenizer.vocab_size:,} pieces. Use the tokenizer that it was trained with."
        )
    return tokenizer
