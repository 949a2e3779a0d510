"""What every tokenizer offers: text to ids and back, its chat format, and saving."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from cli import UserError
from storage import FORMAT_VERSION
from tokenizer.chat_format import ChatFormat, Message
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
    fingerprint: str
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

    def encode_chat(self, messages: Sequence[Message], ask: bool = False) -> tuple[list[int], list[bool]]:
        """A conversation's ids, and which are trained on: each answer, up to and with its end token.

        `ask` adds what precedes the next answer.
        """
        # Other runtimes encode all the text between two control tokens as one string, so we do too.
        ids: list[int] = []
        trained: list[bool] = []
        given = answer = ""  # between two control tokens, text that is given precedes text that is written
        for part, written in [*self.chat.parts(messages, ask), (None, False)]:
            if isinstance(part, str):
                if written:
                    answer += part
                else:
                    given += part
                continue
            span = self.encode(given + answer, bool(ids)) if given or answer else []
            # A token that straddles the answer's start counts as the answer's.
            masked = len(commonprefix([span, self.encode(given, bool(ids))])) if answer else len(span)
            ids += span
            trained += [False] * masked + [True] * (len(span) - masked)
            given = answer = ""
            if part is not None:
                ids.append(part)
                trained.append(written)
        return ids, trained

    def set_system(self, text: str) -> None:
        """Give this system prompt to every conversation that has none."""
        if "system" not in self.chat.prefix:
            raise UserError("this model's chat format has no system message. Leave --system out.")
        if not text.strip() or text != text.encode(errors="replace").decode():
            raise UserError("--system must be UTF-8 text, and not empty.")
        if spelled := [token for token in self.controls.values() if token in text]:
            raise UserError(f"--system holds {spelled[0]}, a control token to other runtimes. Remove it.")
        start = [part for part, _ in self.chat.parts([Message("system", text)])]
        template = self.chat.template and with_default_system(self.chat.template, text)
        self.chat = replace(self.chat, start=start, template=template)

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
