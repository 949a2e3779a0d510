"""What every tokenizer offers: text to ids and back, its chat format, and saving."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cli import UserError
from storage import FORMAT_VERSION
from tokenizer.chat_format import ChatFormat, Message
from tokenizer.chat_template import Template, with_default_system, write_template


class Tokenizer(ABC):
    vocabulary_file: str  # the one of `files` that gives the ids
    files: dict[str, bytes]  # tokenizer.json, and any tokenizer.model
    config: dict[str, Any]  # tokenizer_config.json
    vocab_size: int
    eos_id: int
    bos_id: int | None
    add_bos: bool  # whether the model expects BOS before a text; those trained here do not
    controls: dict[int, str]  # how each control id is spelled
    symbols: dict[int, str]  # other tokens that are cut out of a text before the rest is merged
    fingerprint: str
    chat: ChatFormat
    can_chat = True  # False for a model that is only pretrained, which continues a text
    generation: dict[str, Any] = {}  # a published model's generation_config.json, which we hand on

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

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. `after` is the text that they continue."""
        window = list(after)  # keeps the last ids shown, as a token's leading space depends on them
        shown_ids = len(window)
        text = shown = self.decode(window)
        for token in ids:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                window = window[shown_ids:]
                shown_ids = len(window)
                text = shown = self.decode(window)
        if len(text) > len(shown):
            yield text[len(shown) :]

    def with_stage(self, can_chat: bool) -> "Tokenizer":
        """A copy that says, once saved, whether its model was taught to chat."""
        other = copy.copy(self)
        other.can_chat = can_chat
        return other

    def with_system(self, text: str) -> "Tokenizer":
        """A copy whose chat format gives this system prompt to every conversation that has none."""
        if "system" not in self.chat.prefix:
            raise UserError("this model's chat format has no system message. Leave --system out.")
        if not text.strip() or text != text.encode(errors="replace").decode():
            raise UserError("--system must be UTF-8 text, and not empty.")
        if spelled := [token for token in self.controls.values() if token in text]:
            raise UserError(
                f"--system holds {spelled[0]}, which other runtimes would read as a control token. Remove it."
            )
        start = [part for part, _ in self.chat.parts([Message("system", text)])]
        template = self.chat.template and with_default_system(self.chat.template, text)
        other = copy.copy(self)
        other.chat = replace(self.chat, start=start, template=template)
        return other

    def check_template(self, messages: Sequence[Message], place: object) -> None:
        """Refuse a conversation that the model's own template writes otherwise than our chat format does."""
        if self.chat.template:
            try:
                Template(self.chat.template, self.controls, self.config).check(self.chat, messages)
            except ValueError as error:
                raise UserError(
                    f"{place}: the model's chat template depends on what this conversation says ({error}). "
                    "Remove that text, or give a copy of the model a chat_template.jinja that does not."
                ) from error

    def save(self, folder: Path) -> None:
        """Write all that `load_tokenizer` and transformers' AutoTokenizer need."""
        record = {"format_version": FORMAT_VERSION, "vocabulary": self.vocabulary_file}
        record |= {"can_chat": self.can_chat, **asdict(self.chat)}
        texts = {
            "chat_format.json": json.dumps(record, ensure_ascii=False, indent=1),
            "chat_template.jinja": self.chat.template or write_template(self.chat, self.controls),
            "tokenizer_config.json": json.dumps(self.config, ensure_ascii=False, indent=1),
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (self.files | {name: text.encode() for name, text in texts.items()}).items():
            (folder / name).write_bytes(content)
