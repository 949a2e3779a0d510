"""A published model's tokenizer.json, run by the optional `tokenizers` package."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from cli import UserError, import_extra
from tokenizer.base import Tokenizer


class PublishedTokenizer(Tokenizer):
    vocabulary_file = "tokenizer.json"

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        """`config` is the tokenizer_config.json beside `path`."""
        self.files = {path.name: path.read_bytes()}
        pieces = path.with_name("tokenizer.model")
        if pieces.exists():  # only handed on
            self.files[pieces.name] = pieces.read_bytes()
        self.fingerprint = hashlib.sha256(self.files[path.name]).hexdigest()
        # The template is saved beside it; auto_map names code, which we do not copy.
        self.config = {key: config[key] for key in config if key not in ("chat_template", "auto_map")}

        package = import_extra("tokenizers", "hub")
        try:
            described = json.loads(self.files[path.name])
            source = json.dumps(described | {"truncation": None, "padding": None})
            self._backend = self._load(package, source)
            # A second copy, for text after a control token, adds no dummy space.
            unspaced = source.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
            self._after_control = self._backend if unspaced == source else self._load(package, unspaced)
        except Exception as error:  # the package raises the base class
            raise UserError(f"{path}: not a tokenizer ({error}). Copy or download it again.") from error

        added = self._backend.added_tokens if self._is_version_1 else self._backend.get_added_tokens_decoder()
        last_added = max(added, default=-1)
        self.vocab_size = max(len(described["model"]["vocab"]), last_added + 1)
        self.controls = {index: token.content for index, token in added.items() if token.special}
        self.symbols = {index: token.content for index, token in added.items() if not token.special}
        ids = {piece: index for index, piece in self.controls.items()}
        if config.get("eos_token") not in ids:
            raise UserError(f"{path.parent}: tokenizer_config.json names no special eos_token. Add it.")
        self.eos_id = ids[config["eos_token"]]
        self.bos_id = ids.get(config.get("bos_token", ""))
        self.add_bos = self._backend.encode("").ids[:1] == [self.bos_id]

    def _load(self, package: ModuleType, source: str) -> Any:
        backend = package.Tokenizer.from_str(source)
        self._is_version_1 = hasattr(backend, "compile")  # transformers needs the version before
        self._options = {"add_special_tokens": False}
        # To encode a special token is to treat it as the text that it is.
        if self._is_version_1:
            self._options["encode_special_tokens"] = True
            return backend.compile()
        backend.encode_special_tokens = True
        return backend

    def encode(self, text: str, after_control: bool = False) -> list[int]:
        backend = self._after_control if after_control else self._backend
        return backend.encode(text, **self._options).ids

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        if threads == 1:  # the package's own batch would take every core
            return [self.encode(text) for text in texts]
        encodings = self._backend.encode_batch(list(texts), **self._options)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids))
