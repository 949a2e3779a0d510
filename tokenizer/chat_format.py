"""A chat format as data. Token ids, the loss mask and every runtime's template come from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple, Protocol

from cli import UserError

Parts = list[str | int]  # plain text and control ids


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


@dataclass(frozen=True)
class ChatFormat:
    prefix: dict[str, Parts]  # by role
    suffix: dict[str, Parts]
    stop_ids: list[int]
    start: Parts  # opens a conversation that has no system message: a BOS, or the default system prompt
    lead: str = ""  # what the model writes before each answer: a space, for LLaMA2-chat
    trim: bool = False  # whether white space around a message is dropped
    template: str = ""  # a published model's own Jinja, which other runtimes keep reading

    def parts(self, messages: Sequence[Message], ask: bool = False) -> list[tuple[str | int, bool]]:
        """A conversation's text and control ids, each with whether the model is the one to write it.

        `ask` adds what precedes the next answer.
        """
        parts = [] if messages and messages[0].role == "system" else [(p, False) for p in self.start]
        for role, content in messages:
            if role not in self.prefix:
                raise UserError(f"this model's chat format has no '{role}' role. Remove those messages.")
            written = role == "assistant"
            parts += [(part, False) for part in self.prefix[role]]
            text = content.strip() if self.trim else content
            parts.append((self.lead + text if written else text, written))
            for part in self.suffix[role]:
                parts.append((part, written))
                written = written and part not in self.stop_ids
        return parts + [(part, False) for part in self.prefix["assistant"] if ask]


class _Encoder(Protocol):
    """What a chat format needs of a tokenizer."""

    chat: ChatFormat

    def encode(self, text: str) -> list[int]: ...

    def encode_after_control(self, text: str) -> list[int]: ...


def encode_chat(tokenizer: _Encoder, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and which are trained on: each answer, up to and with its end token."""
    return _encode(tokenizer, tokenizer.chat.parts(messages))


def encode_prompt(tokenizer: _Encoder, messages: Sequence[Message]) -> list[int]:
    """A conversation's ids, up to where the assistant's next answer starts."""
    return _encode(tokenizer, tokenizer.chat.parts(messages, ask=True))[0]


def _encode(tokenizer: _Encoder, parts: list[tuple[str | int, bool]]) -> tuple[list[int], list[bool]]:
    # Other runtimes encode all the text between two control tokens as one string, so we do too.
    ids: list[int] = []
    trained: list[bool] = []
    given = answer = ""  # between two control tokens, text that is given precedes text that is written
    for part, written in [*parts, (None, False)]:
        if isinstance(part, str):
            if written:
                answer += part
            else:
                given += part
            continue
        encode = tokenizer.encode_after_control if ids else tokenizer.encode
        span = encode(given + answer) if given or answer else []
        # A token that straddles the answer's start counts as the answer's.
        masked = len(commonprefix([span, encode(given)])) if answer else len(span)
        ids += span
        trained += [False] * masked + [True] * (len(span) - masked)
        given = answer = ""
        if part is not None:
            ids.append(part)
            trained.append(written)
    return ids, trained
