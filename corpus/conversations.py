"""The policies that make a conversation fit to train on. Each use of one is counted."""

from collections import Counter

from tokenizer.chat_format import Message


def clean(messages: list[Message], counts: Counter[str]) -> list[Message]:
    """An optional system turn, then user and assistant in turn, ending on an answer; or nothing."""
    kept: list[Message] = []
    notes, ending = set(), None
    for role, content in messages:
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
            kept[-1] = Message(role, f"{kept[-1].content}\n{content}")
            notes.add("turns in a row by one speaker joined")
        else:
            kept.append(Message(role, content))
        if ending:
            break
    while kept and kept[-1].role != "assistant":
        kept.pop()
        ending = ending or "a prompt with no answer"
    if not kept:
        counts[f"dropped: {ending or 'no prompt with an answer'}"] += 1
    elif notes or ending:
        counts.update([*sorted(notes), f"ended early at {ending}"] if ending else sorted(notes))
    return kept


def fit(ids: list[int], trained: list[bool], length: int, counts: Counter[str]) -> int:
    """How many of the tokens to keep: up to the last target that a row of `length` can hold."""
    end = min(len(ids), length + 1)  # the last token is a target only, so takes no position
    while end and not trained[end - 1]:
        end -= 1
    if not end:
        counts["dropped: prompt longer than the row"] += 1
    elif any(trained[end:]):
        counts["cut at the end of the row"] += 1
    return end
