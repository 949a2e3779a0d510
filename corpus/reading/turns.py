"""One turn of a conversation: who speaks, what is said, and whether it may be trained on."""

import re
from collections.abc import Sequence
from typing import Any

from corpus.reading.cleaning import ROLES
from corpus.reading.records import Fields, field_name, filled, joined, unfolded
from tokenizer.chat_format import Context, Message

_SPEAKER = ("role", "from", "speaker")
_SPEECH = ("content", "value", "text", "parts")
_ROLE_NAMES = {
    **dict.fromkeys(("human", "prompter", "问", "用户"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("答", "助手"), "assistant"),
    **dict.fromkeys(("developer", "系统"), "system"),
}
# The value of each mark that says "do not train on this".
_MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "output_with_loss"), False),
    **dict.fromkeys(("train", "training", "trainable", "kto_tag"), False),
    "masked": True,
}
for _gap in (" ", "-", ""):  # as in "loss weight" and lossWeight
    _MARKS |= {name.replace("_", _gap): value for name, value in _MARKS.items()}
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_MARKS_AND_MEDIA = {*_MARKS, *_MEDIA}
_ATTACHMENT = re.compile("<(image|audio|video)>")  # its place in the text
_TRANSCRIPT_LABEL = re.compile(r"(?:^|\n) *(Human|Assistant):|(Assistant):$")
UNSEEN = Message("tool", "")  # stands where the model would need what is not text


def as_context(messages: Sequence[Message]) -> list[Message]:
    return [Context(*message) for message in messages]


def role_of(name: str) -> str:
    role = name.strip().lower()
    return _ROLE_NAMES.get(role, role)


def is_turn(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    names = set(map(field_name, item))
    return not names.isdisjoint(_SPEAKER) and not names.isdisjoint(_SPEECH)


def speaker_of(turn: Fields) -> str:
    return role_of(turn.text(turn.first(*_SPEAKER)))


def read_turn(turn: Fields) -> list[Message]:
    role = speaker_of(turn)
    speech = turn.first(*_SPEECH)
    content = turn[speech]
    if isinstance(content, list):
        parts = content
    elif isinstance(content, dict) and "type" in content:
        parts = [content]
    else:
        parts = [turn.text(speech)]

    texts = []
    kind = Message
    for item in parts:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict) and item.get("type") in ("reasoning", "thinking"):
            turn.open({item["type"]: item})  # never read, and so named in the summary
        else:
            part = turn.open(item, speech)
            name = part.first(*_SPEECH) if part["type"] == "text" else "text"
            if part[name] is None:  # an image, a sound or a tool's part
                return [UNSEEN]
            texts.append(part.text(name))
            if _marked(part):
                kind = Context
    return with_marks(turn, [kind(role, joined(*texts))])


def _marked(fields: Fields) -> bool:
    marks = {name: fields.mark(name) for name in fields.keys() & _MARKS.keys()}  # all count as used
    return any(value is _MARKS[name] for name, value in marks.items())


def with_marks(fields: Fields, messages: list[Message]) -> list[Message]:
    """What a record or a turn says beside its text: not to train on it, or that it has an attachment."""
    if fields.keys().isdisjoint(_MARKS_AND_MEDIA):
        return messages
    if any(filled(fields.get(name)) for name in _MEDIA):
        uses = (at for at, turn in enumerate(messages) if _ATTACHMENT.search(turn.content))
        messages.insert(next(uses, 0), UNSEEN)
    return as_context(messages) if _marked(fields) else messages


def with_tools(record: Fields, messages: list[Message]) -> list[Message]:
    """The model is not shown a list of tools. Unless a call has a turn of its own, any answer may be one."""
    lists = (unfolded(fields.get("tools")) for fields in (record, *record.inner))
    has_tools = any(isinstance(tools, list | dict) and tools for tools in lists)
    has_call = any(turn.role not in ROLES for turn in messages)
    return [UNSEEN, *messages] if has_tools and not has_call else messages


def split_transcript(text: str) -> list[Message]:
    """The turns of "Human: ... Assistant: ...", as BELLE and HH-RLHF write them. Other text has none."""
    if not text.lstrip().startswith("Human:"):
        return []
    _, *parts = _TRANSCRIPT_LABEL.split(text.strip())  # for each label: its two groups, and what follows it
    turns = []
    for at in range(0, len(parts), 3):
        opens_line, ends_text, content = parts[at : at + 3]
        turns.append(Message(role_of(opens_line or ends_text), content.strip()))
    has_answer = any(turn.role == "assistant" for turn in turns)
    return turns if has_answer else []
