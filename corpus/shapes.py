"""The record shapes people bring, recognised by their fields. To add one, add a row to a table below."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from corpus.records import BadRecord, fields_of, undecodable
from tokenizer.chat_format import Message

_Fields = dict[str, Any]

# Each row: the fields that must be present, and how to read them. The first row that fits wins.
_TEXT_SHAPES: list[tuple[set[str], Callable[[_Fields], str]]] = [
    ({"text"}, lambda r: _text(r["text"])),  # C4, FineWeb, minimind
    ({"title", "sections"}, lambda r: _join(r["title"], r.get("summary"), *_sections(r))),  # Baidu Baike
    ({"content"}, lambda r: _join(r.get("title"), r["content"])),  # WuDao
    ({"completion"}, lambda r: _text(r["completion"])),  # wikipedia-cn
    ({"story"}, lambda r: _text(r["story"])),  # TinyStories
]
_CHAT_SHAPES: list[tuple[set[str], Callable[[_Fields], list[Message]]]] = [
    ({"messages"}, lambda r: _turns(r["messages"])),  # OpenAI
    ({"conversations"}, lambda r: _turns(r["conversations"])),  # ShareGPT, minimind
    ({"conversation"}, lambda r: _turns(r["conversation"])),  # Firefly, DISC-Med
    ({"instruction", "output"}, lambda r: _alpaca(r)),  # Alpaca, BELLE
    ({"instruction", "response"}, lambda r: _asked(r, "instruction", "response")),  # Dolly
    ({"prompt", "answer"}, lambda r: _asked(r, "prompt", "answer")),  # baby-llama2-chinese
    ({"prompt", "response"}, lambda r: _asked(r, "prompt", "response")),
    ({"prompt", "completion"}, lambda r: _asked(r, "prompt", "completion")),
    ({"prompt", "output"}, lambda r: _asked(r, "prompt", "output")),
    ({"question", "answer"}, lambda r: _asked(r, "question", "answer")),
    ({"question", "response"}, lambda r: _asked(r, "question", "response")),  # OpenOrca
    ({"input", "target"}, lambda r: _pair(r["input"], r["target"])),
    ({"input", "output"}, lambda r: _pair(r["input"], r["output"])),
    ({"data"}, lambda r: _turns(r["data"])),  # HuatuoGPT
]
_ROLES = {"human": "user", "问": "user", "gpt": "assistant", "答": "assistant", "developer": "system"}

# What a table's header may hold. A chat shape of one field is a list, which no cell is.
CHAT_HEADERS = [names for names, _ in _CHAT_SHAPES if len(names) > 1]
TEXT_HEADERS = [names for names, _ in _TEXT_SHAPES] + CHAT_HEADERS
TEXT_REMEDY = "Name the field that holds the text with --text_field"
CHAT_REMEDY = "Name the fields prompt and answer, or use another shape from docs/data.md"


def to_text(record: _Fields, text_field: str | None) -> str:
    """A record as one document. A conversation becomes its turns, one under the other."""
    if text_field:
        if text_field not in record:
            raise BadRecord(f"no field {text_field!r}", _found(record), TEXT_REMEDY)
        return _text(record[text_field])
    present = set(record)
    readers = [read for names, read in _TEXT_SHAPES if names <= present]
    if "text" not in record and any(
        names <= present and (len(names) > 1 or not readers) for names, _ in _CHAT_SHAPES
    ):
        return _join(*(message.content for message in to_messages(record)))
    texts = {read(record) for read in readers}
    if not texts or len(texts - {""}) > 1:
        raise BadRecord("the text field is unclear", _found(record), TEXT_REMEDY)
    return max(texts)


def to_messages(record: _Fields) -> list[Message]:
    """A record's turns as they stand, with any role. `corpus.conversations` makes them fit to train on."""
    present = set(record)
    fitting = [(names, read) for names, read in _CHAT_SHAPES if names <= present]
    if not fitting:
        raise BadRecord("not a known kind of conversation", _found(record), CHAT_REMEDY)
    # Parquet gives every record every column, so a shape with only nulls gives way to a later one.
    _, read = max(fitting, key=lambda shape: any(record[name] is not None for name in shape[0]))
    system = _text(record.get("system") or record.get("system_prompt"))
    history = [message for pair in _list(record.get("history") or None) for message in _past_pair(pair)]
    return ([Message("system", system)] if system else []) + history + read(record)


def _found(record: _Fields) -> str:
    return f"fields found: {', '.join(record)[:200] or 'none'}"


def _text(value: Any) -> str:
    if isinstance(value, str):
        if undecodable(value):
            raise BadRecord("half of a Unicode character", r"a lone escape from \ud800 to \udfff")
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, int | float | Decimal):
        return str(value).lower()  # true and false as JSON spells them
    raise BadRecord("a field is not text", f"found {str(value)[:40]!r}")


def _list(value: Any) -> list[Any]:
    if value is None or value == "[]":  # an empty list saved in a table
        return []
    if not isinstance(value, list):
        raise BadRecord("a field is not a list", f"found {str(value)[:40]!r}")
    return value


def _join(*values: Any) -> str:
    return "\n".join(filter(None, map(_text, values)))


def _sections(record: _Fields) -> list[str]:
    return [
        _join(part.get("title"), part.get("content")) for part in map(fields_of, _list(record["sections"]))
    ]


def _context(record: _Fields) -> str:
    return _join(record.get("context"), record.get("input"))


def _asked(record: _Fields, prompt: str, answer: str) -> list[Message]:
    """A passage given beside the prompt joins it: the answer may rest on it."""
    context = _context(record)
    return _pair(_join(record[prompt], context) if context else record[prompt], record[answer])


def _pair(prompt: Any, answer: Any) -> list[Message]:
    if isinstance(prompt, list) and isinstance(answer, list):  # each already a list of turns
        return _turns(prompt + answer)
    return [Message("user", _text(prompt)), Message("assistant", _text(answer))]


def _past_pair(pair: Any) -> list[Message]:
    return _pair(*pair) if isinstance(pair, list) and len(pair) == 2 else _turns([pair])


def _alpaca(record: _Fields) -> list[Message]:
    prompt = _join(record["instruction"], _context(record))
    if not (prompt.lstrip().startswith("Human:") and prompt.rstrip().endswith("Assistant:")):
        return _pair(prompt, record["output"])
    # BELLE's multi-turn set: the history lies in the instruction, and ends where the answer starts.
    parts = re.split(r"(?:^|\n) *(Human|Assistant):|(Assistant):$", prompt.strip())
    roles = [_role(first or last) for first, last in zip(parts[1::3], parts[2::3], strict=True)]
    contents = [*parts[3:-1:3], _text(record["output"])]
    return [Message(role, content.strip()) for role, content in zip(roles, contents, strict=True)]


def _role(name: Any) -> str:
    role = _text(name).strip().lower()
    return _ROLES.get(role, role)


def _turns(items: Any) -> list[Message]:
    """Chat shapes differ in their items, whatever the outer field is called."""
    messages = []
    for item in _list(items):
        if isinstance(item, str) and item[:2] in ("问：", "答：", "问:", "答:"):
            messages.append(Message(_role(item[0]), _text(item[2:])))
            continue
        turn = fields_of(item)
        if "human" in turn and "assistant" in turn:
            messages += _pair(turn["human"], turn["assistant"])
        elif turn.get("tool_calls") or turn.get("function_call"):
            messages.append(Message("tool", ""))
        elif "role" in turn and "content" in turn:
            messages.append(_message(turn["role"], turn["content"]))
        elif "from" in turn and "value" in turn:
            messages.append(_message(turn["from"], turn["value"]))
        else:
            raise BadRecord("not a known kind of turn", _found(turn), "Give each turn a role and a content")
    return messages


def _message(role: Any, content: Any) -> Message:
    if not isinstance(content, list):
        return Message(_role(role), _text(content))
    parts = [{"text": part} if isinstance(part, str) else fields_of(part) for part in content]
    if any(part.get("text") is None for part in parts):  # an image, a sound or a tool's part
        return Message("tool", "")
    return Message(_role(role), _join(*(part["text"] for part in parts)))
