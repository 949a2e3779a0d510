"""A tokenizer's files, without the paths that SentencePiece and transformers write into them."""

from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

_PATH_KEYS = ("_file", "_path", "_dir")  # how they end: tokenizer_file, name_or_path, cache_dir
_PATH_FIELDS = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv")


def config_without_paths(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in config if not key.endswith(_PATH_KEYS)}


def model_without_paths(model_bytes: bytes) -> bytes:
    try:
        model = ModelProto.FromString(model_bytes)
    except DecodeError:  # beside a tokenizer.json, a tokenizer.model may be of another kind
        return model_bytes
    for spec in (model.trainer_spec, model.normalizer_spec, model.denormalizer_spec):
        for field, value in spec.ListFields():
            if value and field.name in _PATH_FIELDS:
                spec.ClearField(field.name)
    return model.SerializeToString()
