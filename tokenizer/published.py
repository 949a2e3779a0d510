"""A published model's tokenizer.json, run by the optional `tokenizers` package."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cli import UserError, import_extra
from tokenizer.base import Tokenizer


class PublishedTokenizer(Tokenizer):
    vocabulary_file = "tokenizer.json"

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        """`config` is the tokenizer_config.json beside `path`."""
        beside = (path, path.with_name("tokenizer.model"))  # the second is only handed on
        self.files = {file.name: file.read_bytes() for file in beside if file.exists()}
        # The template is saved beside it; auto_map names code, which we do not copy.
        self.config = {key: config[key] for key in config if key not in ("chat_template", "auto_map")}
        import_extra("tokenizers", "hub")
        try:
            self._open()
        except Exception as error:  # the package raises the base class
            raise UserError(f"{path}: not a tokenizer ({error}). Copy or download it again.") from error
        self.fingerprint = hashlib.sha256(self.files[path.name]).hexdigest()
        added = self._backend.added_tokens if self._compiled else self._backend.get_added_tokens_decoder()
        vocab = json.loads(self.files[path.name])["model"]["vocab"]
        self.vocab_size = max([len(vocab), *(index + 1 for index in added)])
        self.controls = {index: token.content for index, token in added.items() if token.special}
        self.symbols = {index: token.content for index, token in added.items() if not token.special}
        ids = {piece: index for index, piece in self.controls.items()}
        if config.get("eos_token") not in ids:
            raise UserError(f"{path.parent}: tokenizer_config.json names no special eos_token. Add it.")
        self.eos_id, self.bos_id = ids[config["eos_token"]], ids.get(config.get("bos_token", ""))
        self.add_bos = self._backend.encode("").ids[:1] == [self.bos_id]

    def _open(self) -> None:
        source = json.dumps(json.loads(self.files["tokenizer.json"]) | {"truncation": None, "padding": None})
        # A second copy, for text after a control token, adds no dummy space.
        later = source.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
        self._backend = self._load(source)
        self._later = self._backend if later == source else self._load(later)

    def _load(self, source: str) -> Any:
        backend = import_extra("tokenizers", "hub").Tokenizer.from_str(source)
        self._options = {"add_special_tokens": False}
        # To encode a special token is to treat it as the text that it is.
        self._compiled = hasattr(backend, "compile")  # tokenizers 1; transformers needs the version before
        if self._compiled:
            self._options["encode_special_tokens"] = True
            return backend.compile()
        backend.encode_special_tokens = True
        return backend

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()  # pickling for a worker forgets encode_special_tokens

    def encode(self, text: str, after_control: bool = False) -> list[int]:
        return (self._later if after_control else self._backend).encode(text, **self._options).ids

    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        if threads == 1:
            return [self.encode(text) for text in texts]
        return [found.ids for found in self._backend.encode_batch(list(texts), **self._options)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids))
