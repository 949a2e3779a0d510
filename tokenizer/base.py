"""What every tokenizer offers: text to ids and back, its chat format, and saving."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

from cli import UserError
from storage import FORMAT_VERSION
from tokenizer.anonymous import config_without_paths, model_without_paths
from tokenizer.chat_format import ChatFormat, Marked, Message
from tokenizer.chat_template import with_default_system, write_template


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
    fingerprint: str  # the SHA-256 of the vocabulary's file, by which data is matched with a model
    chat: ChatFormat
    can_chat = True  # False for a model that is only pretrained, which continues a text
    generation: dict[str, Any] = {}  # a published model's generation_config.json, which we hand on

    @property
    def start_id(self) -> int:
        """What precedes a document: BOS if the model expects it, or else the last document's EOS."""
        return self.bos_id if self.add_bos and self.bos_id is not None else self.eos_id

    @property
    def bos(self) -> list[Any]:
        """What opens a text: BOS, if the model expects it."""
        return [self.start_id] if self.add_bos else []

    @abstractmethod
    def encode(self, text: str, after_control: bool = False) -> list[int]:
        """Never gives a control id. Some tokenizers give no dummy space to a text that follows one."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Control ids give no text."""

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. `after` is the text that they continue."""
        # A token's leading space depends on the one before it, so the last ids shown are decoded again.
        shown = list(after)
        pending: list[int] = []
        text = ""  # of the pending ids
        shown_length = len(self.decode(shown))
        for token in ids:
            pending.append(token)
            text = self.decode(shown + pending)[shown_length:]
            if text and not text.endswith("\ufffd"):  # which stands for the first bytes of a character
                yield text
                shown = pending
                shown_length = len(self.decode(shown))
                pending = []
                text = ""
        if text:
            yield text

    def encode_chat(self, messages: Sequence[Message], ask: bool = False) -> tuple[list[int], list[bool]]:
        """A conversation's ids, and which are trained on: each answer, up to and with its end token.

        `ask` adds what precedes the next answer.
        """
        ids: list[int] = []
        trained: list[bool] = []
        # Other runtimes encode all the text between two control tokens as one string, so we do too.
        parts = self.chat.parts(messages, ask)
        for is_text, stretch in groupby(parts, key=lambda pair: isinstance(pair[0], str)):
            if is_text:
                tokens = self._encode_stretch(list(stretch), after_control=bool(ids))
            else:
                tokens = [(int(control), written) for control, written in stretch]
            for token, written in tokens:
                ids.append(token)
                trained.append(written)
        return ids, trained

    def _encode_stretch(self, texts: list[Marked], after_control: bool) -> list[tuple[int, bool]]:
        """The text between two control tokens. In it, what the model reads precedes what it writes."""
        prompt = "".join(str(text) for text, written in texts if not written)
        answer = "".join(str(text) for text, written in texts if written)
        if not (prompt or answer):
            return []
        ids = self.encode(prompt + answer, after_control)
        answer_start = len(ids)
        if answer:  # a token that straddles the answer's start counts as the answer's
            answer_start = len(commonprefix([ids, self.encode(prompt, after_control)]))
        return [(token, index >= answer_start) for index, token in enumerate(ids)]

    def set_system(self, text: str) -> None:
        """Give this system prompt to every conversation that has none."""
        if "system" not in self.chat.prefix:
            raise UserError("this model's chat format has no system message. Leave --system out.")
        is_unicode = text == text.encode(errors="replace").decode()  # bad bytes arrive as lone surrogates
        if not (text.strip() and is_unicode):
            raise UserError("--system must be UTF-8 text, and not empty.")
        for token in self.controls.values():
            if token in text:
                raise UserError(f"--system holds {token}, a control token to other runtimes. Remove it.")
        message = Message("system", text)
        start = [part for part, _ in self.chat.parts([message])]
        template = with_default_system(self.chat.template, text) if self.chat.template else ""
        self.chat = replace(self.chat, start=start, template=template)

    def forget_paths(self) -> None:
        """For publishing: a tokenizer that was made elsewhere may record its maker's files."""
        self.config = config_without_paths(self.config)
        if "tokenizer.model" in self.files:
            self.files = self.files | {"tokenizer.model": model_without_paths(self.files["tokenizer.model"])}

    def save(self, folder: Path) -> None:
        """Write all that `load_tokenizer` and transformers' AutoTokenizer need."""
        record = {
            "format_version": FORMAT_VERSION,
            "vocabulary": self.vocabulary_file,
            "can_chat": self.can_chat,
            **asdict(self.chat),
        }
        saved = hashlib.sha256(self.files[self.vocabulary_file]).hexdigest()
        if saved != self.fingerprint:  # without its paths, it must still match the data that it made
            record["stands_for"] = {saved: self.fingerprint}
        texts = {
            "chat_format.json": json.dumps(record, ensure_ascii=False, indent=1),
            "chat_template.jinja": self.chat.template or write_template(self.chat, self.controls),
            "tokenizer_config.json": json.dumps(self.config, ensure_ascii=False, indent=1),
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode())  # as bytes, so that Windows adds no \r
