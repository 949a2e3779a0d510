"""A chat format as data. Token ids, the loss mask and every runtime's template come from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cli import UserError

Parts = list[str | int]  # plain text and control ids
Marked = tuple[str | int, bool]  # a part, and whether the model is the one to write it


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


class Context(Message):
    """A turn that the model reads, and is not trained to write."""


def is_trained(message: Message) -> bool:
    """Whether the model learns to write it."""
    return message.role == "assistant" and not isinstance(message, Context)


@dataclass(frozen=True)
class ChatFormat:
    prefix: dict[str, Parts]  # by role
    suffix: dict[str, Parts]
    stop_ids: list[int]
    start: Parts  # opens a conversation that has no system message: a BOS, or the default system prompt
    lead: str = ""  # what the model writes before each answer: a space, for LLaMA2-chat
    trim: bool = False  # whether white space around a message is dropped
    template: str = ""  # a published model's own Jinja, which other runtimes keep reading

    def parts(self, messages: Sequence[Message], ask: bool = False) -> list[Marked]:
        """A conversation's text and control ids. `ask` adds what precedes the next answer."""
        has_system = bool(messages) and messages[0].role == "system"
        parts = [] if has_system else _unwritten(self.start)
        for message in messages:
            role, content = message
            if role not in self.prefix:
                raise UserError(f"this model's chat format has no '{role}' role. Remove those messages.")
            if self.trim:
                content = content.strip()
            if role == "assistant":
                content = self.lead + content
            written = is_trained(message)
            parts += _unwritten(self.prefix[role])
            parts.append((content, written))
            for part in self.suffix[role]:
                parts.append((part, written))
                if part in self.stop_ids:  # the model stops here, and the runtime adds the rest
                    written = False
        if ask:
            parts += _unwritten(self.prefix["assistant"])
        return parts


def _unwritten(parts: Parts) -> list[Marked]:
    return [(part, False) for part in parts]
