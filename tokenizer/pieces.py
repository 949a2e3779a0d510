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
from tokenizer.chat_format import ChatFormat

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant")}
BARE_CONFIG: dict[str, Any] = {"add_bos_token": False, "legacy": True}  # without a tokenizer_config.json
# A no-op that tells llama.cpp's converter to add no BOS: transformers drops add_bos_token on saving.
_NO_BOS = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_FIRST_SPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
_SPECIAL = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


class PieceTokenizer(Tokenizer):
    vocabulary_file = "tokenizer.model"

    def __init__(self, model_bytes: bytes, place: str, config: dict[str, Any] | None = None) -> None:
        """`config` is the tokenizer_config.json beside the model, where there is one."""
        config = config or BARE_CONFIG
        self._processor = SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(model_bytes)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{place}: not a SentencePiece model. Name a tokenizer.model file.") from error
        model = ModelProto.FromString(model_bytes)
        self.model_bytes = model_bytes
        self.fingerprint = hashlib.sha256(model_bytes).hexdigest()
        self.vocab_size = len(model.pieces)
        self.controls = {}
        self.symbols = {}
        for index, entry in enumerate(model.pieces):
            if entry.type in (entry.CONTROL, entry.UNKNOWN):
                self.controls[index] = entry.piece
            elif entry.type == entry.USER_DEFINED and len(entry.piece) > 1:
                self.symbols[index] = entry.piece
        ids = {piece: index for index, piece in self.controls.items()}
        self.eos_id = ids.get(config.get("eos_token", ""), self._processor.eos_id())
        bos_id = self._processor.bos_id()  # -1 if there is none
        self.bos_id = bos_id if bos_id >= 0 else None
        self.add_bos = self.bos_id is not None and bool(config.get("add_bos_token", True))
        if fault := _fault(model, self.eos_id):
            raise UserError(
                f"{place}: this tokenizer {fault}. Bring a lossless SentencePiece BPE with "
                "identity normalisation, such as LLaMA's, or let data_process.py train one."
            )

        self.config = self._config_to_save(config, model.normalizer_spec.add_dummy_prefix)
        self._after_control = self._processor
        if not self.config["legacy"]:
            model.normalizer_spec.add_dummy_prefix = False
            self._after_control = SentencePieceProcessor(model_proto=model.SerializeToString())
        has_role_tokens = all(token in ids for token in ROLE_TOKENS.values())
        self.chat = _role_format(ids, self.eos_id) if has_role_tokens else bos_format(self)

    def _config_to_save(self, brought: dict[str, Any], dummy_prefix: bool) -> dict[str, Any]:
        control_tokens = list(self.controls.values())
        eos_token = self.controls[self.eos_id]
        pad_token = brought.get("pad_token")
        # Left unnamed for a model that never saw it: lm-eval would open each document with it.
        names_bos = self.add_bos or "bos_token" in str(brought.get("chat_template"))
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",  # takes tokenizer.json as it is, in every version
            "bos_token": self.controls[self.bos_id] if names_bos and self.bos_id is not None else None,
            "eos_token": eos_token,
            "pad_token": pad_token if pad_token in control_tokens else eos_token,
            "add_bos_token": self.add_bos,
            # transformers calls it legacy when text after a control token is encoded like any other.
            "legacy": not dummy_prefix or bool(brought.get("legacy")),
            # llama.cpp's converter learns the dummy space and the control tokens from these two.
            "add_prefix_space": dummy_prefix,
            "additional_special_tokens": control_tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }

    def encode(self, text: str, after_control: bool = False) -> list[int]:
        processor = self._after_control if after_control else self._processor
        return processor.encode(text)

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return self._processor.encode(list(texts), num_threads=threads) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(index) for index in ids if index not in self.controls])

    @cached_property
    def files(self) -> dict[str, bytes]:  # type: ignore[override]
        described = json.dumps(self._describe(), ensure_ascii=False).encode()
        return {"tokenizer.model": self.model_bytes, "tokenizer.json": described}

    def _describe(self) -> dict[str, Any]:
        """The tokenizer.json that gives the same ids as SentencePiece."""
        normalizers = [_replace(" ", "▁")]
        splitters: list[dict[str, Any]] = []
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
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
        added_tokens = [{"id": index, "content": token, **_SPECIAL} for index, token in self.controls.items()]
        entries = ModelProto.FromString(self.model_bytes).pieces
        learnt = [entry for entry in entries if entry.type == entry.NORMAL]
        learnt.sort(key=lambda entry: -entry.score)  # the order in which they are merged
        return {
            "version": "1.0",
            "added_tokens": added_tokens,
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
            "post_processor": _prepend(self.config["bos_token"], self.start_id) if self.add_bos else _NO_BOS,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "ignore_merges": bool(self.symbols),  # a symbol is a token, though no merge makes it
                "vocab": {entry.piece: index for index, entry in enumerate(entries)},
                "merges": all_merges([entry.piece for entry in learnt]),
            },
        }


def all_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece."""
    known = set(pieces)
    merges = []
    for piece in pieces:
        for cut in range(len(piece) - 1, 0, -1):
            left = piece[:cut]
            right = piece[cut:]
            if left in known and right in known:
                merges.append((left, right))
    return merges


def _role_format(ids: dict[str, int], eos_id: int) -> ChatFormat:
    """Each message opens with its role's token, and an answer ends in EOS."""
    return ChatFormat(
        prefix={role: [ids[token]] for role, token in ROLE_TOKENS.items()},
        suffix={"system": [], "user": [], "assistant": [eos_id]},
        stop_ids=[eos_id],
        start=[],
    )


def bos_format(tokenizer: Tokenizer) -> ChatFormat:
    """Needs no role tokens: prompt, BOS, answer, EOS, as in baby-llama2-chinese."""
    eos_id = tokenizer.eos_id
    answer_start = eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    return ChatFormat(
        prefix={"system": [], "user": [], "assistant": [answer_start]},
        suffix={"system": ["\n\n"], "user": [], "assistant": [eos_id]},
        stop_ids=[eos_id],
        start=[],
    )


def _fault(model: Any, eos_id: int) -> str | None:
    """Why other runtimes would not give the same ids, or text would be lost."""
    trainer = model.trainer_spec
    normalizer = model.normalizer_spec
    if eos_id < 0:
        return "has no end token"
    if trainer.model_type != trainer.BPE:
        return "is not a BPE (model_type)"
    if normalizer.precompiled_charsmap:
        return "rewrites characters (normalization_rule_name is not identity)"
    if normalizer.remove_extra_whitespaces:
        return "drops white space (remove_extra_whitespaces)"
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        return "marks spaces in an unusual way"
    if not trainer.byte_fallback:
        return "loses unknown characters (no byte_fallback)"
    return None


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _prepend(token: str, index: int) -> dict[str, Any]:
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
