"""Putting a conversation's turns in the order that a chat format needs, and counting what that took."""

from collections import Counter

from tokenizer.chat_format import Context, Message

ROLES = ("system", "user", "assistant")
_EMPTY_TURN = {"user": "an empty prompt", "assistant": "an empty answer"}  # an empty system turn is no fault


def clean(messages: list[Message], counts: Counter[str]) -> list[Message]:
    """An optional system turn, then user and assistant in turn, ending on an answer; or nothing."""
    kept: list[Message] = []
    notes = set()
    ending = None  # why the conversation ends before its last turn
    for message in messages:
        role, content = message
        last = kept[-1].role if kept else "system"
        # What follows a turn that we cannot show would answer something the model never saw.
        if role not in ROLES:
            ending = "a tool call, an image or an unknown role"
        elif role == "system" and last != "system":
            ending = "a system turn after the start"
        elif role == "assistant" and last == "system":
            notes.add("opening assistant turn removed")
        elif not content.strip():
            ending = _EMPTY_TURN.get(role)
        elif kept and role == last:
            kept[-1] = _joined(kept[-1], message)
            notes.add("turns in a row by one speaker joined")
        else:
            kept.append(message)
        if ending:
            break
    while kept and not is_trained(kept[-1]):
        removed = kept.pop()
        if not ending and removed.role == "assistant":
            ending = "an answer marked as not to be trained on"
        ending = ending or "a prompt with no answer"
    if any(isinstance(turn, Context) and turn.role == "assistant" for turn in kept):
        notes.add("earlier answers kept as context, and not trained on")
    if not kept:
        counts[f"dropped: {ending or 'no prompt with an answer'}"] += 1
        return []
    counts.update(sorted(notes))
    if ending:
        counts[f"ended early at {ending}"] += 1
    return kept


def is_trained(turn: Message) -> bool:
    return turn.role == "assistant" and not isinstance(turn, Context)


def _joined(first: Message, second: Message) -> Message:
    content = f"{first.content}\n{second.content}"
    if isinstance(first, Context) or isinstance(second, Context):
        return Context(first.role, content)
    return Message(first.role, content)
