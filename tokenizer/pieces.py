"""A SentencePiece BPE (tokenizer.model), ours or a brought one, and the same as a tokenizer.json."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from cli import UserError
from tokenizer.base import Tokenizer
from tokenizer.chat_format import ChatFormat, Parts

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant")}
BARE_CONFIG: dict[str, Any] = {"add_bos_token": False, "legacy": True}  # without a tokenizer_config.json
# A no-op that tells llama.cpp's converter to add no BOS: transformers drops add_bos_token on saving.
_NO_BOS = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_FIRST_SPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


class PieceTokenizer(Tokenizer):
    vocabulary_file = "tokenizer.model"

    def __init__(self, model_bytes: bytes, place: str, config: dict[str, Any] | None = None) -> None:
        """`config` is the tokenizer_config.json beside the model, where there is one."""
        try:
            self._processor = processor = SentencePieceProcessor()
            processor.load_from_serialized_proto(model_bytes)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{place}: not a SentencePiece model. Name a tokenizer.model file.") from error
        config, model = config or BARE_CONFIG, ModelProto.FromString(model_bytes)
        self.model_bytes = model_bytes
        self.fingerprint = hashlib.sha256(model_bytes).hexdigest()
        self.vocab_size = len(model.pieces)
        pieces = list(enumerate(model.pieces))
        self.controls = {i: p.piece for i, p in pieces if p.type in (p.CONTROL, p.UNKNOWN)}
        self.symbols = {i: p.piece for i, p in pieces if p.type == p.USER_DEFINED and len(p.piece) > 1}
        ids = {piece: index for index, piece in self.controls.items()}
        self.eos_id = ids.get(config.get("eos_token", ""), processor.eos_id())
        self.bos_id = processor.bos_id() if processor.bos_id() >= 0 else None
        self.add_bos = self.bos_id is not None and bool(config.get("add_bos_token", True))
        if fault := "has no end token" if self.eos_id < 0 else _fault(model):
            raise UserError(
                f"{place}: this tokenizer {fault}. Bring a lossless SentencePiece BPE with "
                "identity normalisation, such as LLaMA's, or let data_process.py train one."
            )
        dummy_prefix = model.normalizer_spec.add_dummy_prefix
        # transformers calls it legacy when the dummy prefix also follows each control token.
        legacy = not dummy_prefix or bool(config.get("legacy"))
        model.normalizer_spec.add_dummy_prefix = False
        self._later = processor if legacy else SentencePieceProcessor(model_proto=model.SerializeToString())
        # Left unnamed for a model that never saw it: lm-eval would open each document with it.
        names_bos = self.add_bos or "bos_token" in str(config.get("chat_template"))
        self.config = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # takes tokenizer.json as it is, in every version
            "bos_token": self.controls[self.bos_id] if names_bos and self.bos_id is not None else None,
            "eos_token": self.controls[self.eos_id],
            "pad_token": self.controls[ids.get(config.get("pad_token", ""), self.eos_id)],
            "add_bos_token": self.add_bos,
            "legacy": legacy,
            # llama.cpp's converter learns the dummy space and the control tokens from these two.
            "add_prefix_space": dummy_prefix,
            "additional_special_tokens": list(ids),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        self.chat = bos_format(self)
        if ids.keys() >= set(ROLE_TOKENS.values()):
            prefix: dict[str, Parts] = {role: [ids[token]] for role, token in ROLE_TOKENS.items()}
            self.chat = ChatFormat(prefix, self.chat.suffix | {"system": []}, [self.eos_id], [])

    def encode(self, text: str, after_control: bool = False) -> list[int]:
        return (self._later if after_control else self._processor).encode(text)

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return self._processor.encode(list(texts), num_threads=threads) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(index) for index in ids if index not in self.controls])

    @cached_property
    def files(self) -> dict[str, bytes]:  # type: ignore[override]
        described = json.dumps(self._describe(), ensure_ascii=False).encode()
        return {"tokenizer.model": self.model_bytes, "tokenizer.json": described}

    def _describe(self) -> dict[str, Any]:
        normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        splitters: list[dict[str, Any]] = []
        decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self.config["add_prefix_space"]:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            if self.config["legacy"]:
                normalizers.append({"type": "Prepend", "prepend": "▁"})
            else:
                splitters.append(_FIRST_SPACE)
        if self.symbols:  # SentencePiece cuts them out before it merges, the longest first
            symbols = sorted(self.symbols.values(), key=len, reverse=True)
            pattern = {"Regex": "|".join(map(re.escape, symbols))}
            splitters.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
        flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
        pieces = ModelProto.FromString(self.model_bytes).pieces
        by_score = [p.piece for p in sorted(pieces, key=lambda p: -p.score) if p.type == p.NORMAL]
        return {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": token, **flags} for i, token in self.controls.items()],
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
            "post_processor": _prepend(self.config["bos_token"], self.start_id) if self.add_bos else _NO_BOS,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "ignore_merges": bool(self.symbols),
                "vocab": {piece.piece: index for index, piece in enumerate(pieces)},
                "merges": all_merges(by_score),
            },
        }


def all_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece."""
    known = set(pieces)
    cuts = ((text[:cut], text[cut:]) for text in pieces for cut in range(len(text) - 1, 0, -1))
    return [pair for pair in cuts if known.issuperset(pair)]


def bos_format(tokenizer: Tokenizer) -> ChatFormat:
    """Needs no role tokens: prompt, BOS, answer, EOS, as in baby-llama2-chinese."""
    end = tokenizer.eos_id
    start = end if tokenizer.bos_id is None else tokenizer.bos_id
    prefix: dict[str, Parts] = {"system": [], "user": [], "assistant": [start]}
    return ChatFormat(prefix, {"system": ["\n\n"], "user": [], "assistant": [end]}, [end], [])


def _fault(model: Any) -> str | None:
    """Why other runtimes would not give the same ids, or text would be lost."""
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE:
        return "is not a BPE (model_type)"
    if normalizer.precompiled_charsmap:
        return "rewrites characters (normalization_rule_name is not identity)"
    if normalizer.remove_extra_whitespaces:
        return "drops white space (remove_extra_whitespaces)"
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        return "marks spaces in an unusual way"
    return None if trainer.byte_fallback else "loses unknown characters (no byte_fallback)"


def _prepend(token: str, index: int) -> dict[str, Any]:
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
