"""Text to ids and back: what every tokenizer offers, and how one is saved and opened."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from cli import UserError
from storage import FORMAT_VERSION, read_json
from tokenizer.chat_format import ChatFormat, jinja_template
from tokenizer.probe import published_format

_CHAT_FILE = "chat_format.json"


class Tokenizer(ABC):
    vocab_size: int
    eos_id: int
    bos_id: int | None
    add_bos: bool  # whether the model expects BOS before a text; those trained here do not
    controls: dict[int, str]  # how each control id is spelled
    fingerprint: str
    chat: ChatFormat

    @property
    def start_id(self) -> int:
        """What precedes a document: BOS if the model expects it, or else the last document's EOS."""
        return self.bos_id if self.add_bos and self.bos_id is not None else self.eos_id

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Never gives a control id, whatever the text spells."""

    @abstractmethod
    def encode_after_control(self, text: str) -> list[int]:
        """Like `encode`, for tokenizers that put a dummy space before a prompt's first text alone."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Control ids give no text."""

    @abstractmethod
    def _vocabulary_files(self) -> dict[str, bytes]: ...

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. `after` is the text that they continue."""
        window = list(after)  # the last ids shown stay, as a token's leading space depends on them
        shown, text = len(window), self.decode(window)
        before = len(text)
        for token in ids:
            window.append(token)
            text = self.decode(window)
            if len(text) > before and not text.endswith("\ufffd"):
                yield text[before:]
                window = window[shown:]
                shown, text = len(window), self.decode(window)
                before = len(text)
        if len(text) > before:
            yield text[before:]

    @cached_property
    def _files(self) -> dict[str, bytes]:
        chat = {"format_version": FORMAT_VERSION, **asdict(self.chat)}
        return {
            _CHAT_FILE: json.dumps(chat, ensure_ascii=False, indent=1).encode(),
            "chat_template.jinja": jinja_template(self).encode(),
            **self._vocabulary_files(),
        }

    def save(self, folder: Path) -> None:
        """Write all that `load_tokenizer` and transformers' AutoTokenizer need."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)


def load_tokenizer(path: Path) -> Tokenizer:
    """Open a SentencePiece file, a data folder, a checkpoint or a published model's folder."""
    from tokenizer.pieces import PieceTokenizer  # both import this module
    from tokenizer.published import PublishedTokenizer

    if not path.is_dir():
        return PieceTokenizer(path.read_bytes(), str(path))
    config, chat = _optional_json(path / "tokenizer_config.json"), _optional_json(path / _CHAT_FILE)
    chat.pop("format_version", None)
    if (path / "chat_template.jinja").exists():
        config["chat_template"] = (path / "chat_template.jinja").read_text("utf-8", "replace")
    pieces = path / "tokenizer.model"
    tokenizer: Tokenizer
    # A published tokenizer.json wins: it may hold tokens that were added after its tokenizer.model was made.
    if pieces.exists() and (chat or not (path / "tokenizer.json").exists()):
        tokenizer = PieceTokenizer(pieces.read_bytes(), str(pieces), config)
    elif (path / "tokenizer.json").exists():
        tokenizer = PublishedTokenizer(path / "tokenizer.json", config)
    else:
        raise UserError(f"{path}: holds no tokenizer.model or tokenizer.json. Name a data or model folder.")
    if chat:
        try:
            tokenizer.chat = ChatFormat(**chat)
        except TypeError as error:
            raise UserError(f"{path / _CHAT_FILE}: damaged ({error}). Copy the file again.") from error
    elif config:
        stop_ids = _optional_json(path / "generation_config.json").get("eos_token_id")
        tokenizer.chat = published_format(tokenizer, config.get("chat_template"), stop_ids, str(path))
    return tokenizer


def named_id(config: dict[str, Any], key: str, controls: dict[int, str]) -> int | None:
    """The id of the token that a tokenizer_config.json names under `key`."""
    token = config.get(key)
    spelling = token.get("content") if isinstance(token, dict) else token
    return next((index for index, piece in controls.items() if piece == spelling), None)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
