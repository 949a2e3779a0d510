"""The policies that make a conversation fit to train on. Each use of one is counted."""

from collections import Counter

from corpus.records import Context
from tokenizer.chat_format import Message


def clean(messages: list[Message], counts: Counter[str]) -> list[Message]:
    """An optional system turn, then user and assistant in turn, ending on an answer; or nothing."""
    kept: list[Message] = []
    notes = set()
    ending = None  # why the conversation ends before its last turn
    for message in messages:
        role, content = message
        last = kept[-1].role if kept else "system"
        # What follows a turn that we cannot show would answer something the model never saw.
        if role not in ("system", "user", "assistant"):
            ending = "a tool call, an image or an unknown role"
        elif role == "system" and last != "system":
            ending = "a system turn after the start"
        elif role == "assistant" and last == "system":
            notes.add("opening assistant turn removed")
        elif not content.strip():
            ending = {"user": "an empty prompt", "assistant": "an empty answer"}.get(role)
        elif kept and role == last:
            kind = Context if Context in (type(kept[-1]), type(message)) else Message
            kept[-1] = kind(role, f"{kept[-1].content}\n{content}")
            notes.add("turns in a row by one speaker joined")
        else:
            kept.append(message)
        if ending:
            break
    while kept and (kept[-1].role != "assistant" or isinstance(kept[-1], Context)):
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
