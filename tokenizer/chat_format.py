"""A chat format as data. Token ids, the loss mask and every runtime's template come from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cli import UserError

Parts = list[str | int]  # plain text and control ids


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


class Context(Message):
    """A turn that the model reads, and is not trained to write."""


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
        """A conversation's text and control ids, each with whether the model is the one to write it."""
        parts = [] if messages and messages[0].role == "system" else [(p, False) for p in self.start]
        for message in messages:
            role, content = message
            if role not in self.prefix:
                raise UserError(f"this model's chat format has no '{role}' role. Remove those messages.")
            written = role == "assistant" and not isinstance(message, Context)
            parts += [(part, False) for part in self.prefix[role]]
            text = content.strip() if self.trim else content
            parts.append((self.lead + text if role == "assistant" else text, written))
            for part in self.suffix[role]:
                parts.append((part, written))
                written = written and part not in self.stop_ids
        return parts + [(part, False) for part in self.prefix["assistant"] if ask]
