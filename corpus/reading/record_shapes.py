"""The record shapes that people bring, recognised by their fields. To add one, add to a table below."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle, product
from typing import Any

from corpus.reading.records import BadRecord, Fields, UnknownShape, as_list, as_text, filled, joined, unfolded
from tokenizer.chat_format import Context, Message

# The fields that must be present, and how to read them.
_TEXT_SHAPES: list[tuple[set[str], Callable[[Fields], str]]] = [
    ({"text"}, lambda r: as_text(r["text"])),  # C4, FineWeb, minimind
    ({"title", "sections"}, lambda r: joined(r["title"], r["summary"], *_sections(r))),  # Baidu Baike
    ({"content"}, lambda r: joined(r["title"], r["content"])),  # WuDao
    ({"completion"}, lambda r: as_text(r["completion"])),  # wikipedia-cn
    ({"story"}, lambda r: as_text(r["story"])),  # TinyStories
]
_TEXT_FIELDS = [names for names, _ in _TEXT_SHAPES]
_CHINESE_TEXT = ("文本", "正文", "内容")

# A conversation is a list of turns, or a prompt and an answer. The first that fits wins.
_LISTS = ("messages", "conversations", "conversation")  # OpenAI, ShareGPT, Firefly, xtuner
_PAIRS = [
    *product(["instruction"], ["output", "response"]),  # Alpaca, BELLE, Dolly
    *product(["prompt"], ["answer", "response", "completion", "output"]),  # baby-llama2-chinese, TRL
    *product(["question"], ["answer", "response"]),  # OpenOrca
    *product(["input"], ["target", "output"]),
]
# Failing those, any of these prompts with any of these answers, and then the rarer lists.
_PROMPTS = ["prompt", "question", "query", "instruction", "input", "inputs", "problem", "human", "user"]
_PROMPTS += ["问题", "問題", "提问", "问", "指令", "输入"]
_ANSWERS = ["output", "response", "completion", "target", "targets", "solution", "answer", "assistant", "bot"]
_ANSWERS += ["答案", "回答", "回复", "答", "输出"]
_RARE_LISTS = ("data", "dialog", "dialogue", "contents")  # UltraChat, HuatuoGPT, Gemini
_PREFERENCES = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "chosen_messages": "rejected_messages",
    "preferred_output": "non_preferred_output",  # OpenAI
}
# Beside one of these, the record's own answer is the chosen one (swift). A bare "rejected" may be a flag.
_REJECTED_ANSWERS = ("rejected_response", "rejected_messages", "response_rejected")
_CHAT_SHAPES: list[tuple[str, ...]] = [
    *zip(_LISTS),
    *_PAIRS,
    *product(_PROMPTS, _ANSWERS),
    ("q", "a"),
    *zip(_RARE_LISTS),
]
_CHAT_FIELDS = {name for names in _CHAT_SHAPES for name in names}
LIST_COLUMNS = {*_LISTS, *_RARE_LISTS, "instances"}

# What a table's header may hold.
CHAT_HEADERS = [set(names) for names in (*_CHAT_SHAPES, *_PREFERENCES.items(), ["instances"])]
TEXT_HEADERS = _TEXT_FIELDS + [{name} for name in _CHINESE_TEXT] + CHAT_HEADERS
TEXT_REMEDY = "Name the field that holds the text with --text_field"
CHAT_REMEDY = "Name the prompt's and the answer's field with --prompt_field and --answer_field"
CHAT_REMEDY += " (a whole chat in one field must first be split into its turns)"
PAIR_REMEDY = "Rename the answers' fields to chosen and rejected, and name the prompt's with --prompt_field"


def to_texts(record: Fields, text_field: str | None) -> list[str]:
    """The text of a record's one document or, if it is a conversation, of each turn."""
    if text_field:
        if text_field not in record:
            raise UnknownShape(f"no field {text_field!r}", record.found())
        value = record[text_field]
        return [joined(*value) if isinstance(value, list) else as_text(value)]
    readers = [read for names, read in _TEXT_SHAPES if names <= record.keys()]
    if "text" not in record:
        shape = _shape(record)
        if shape in _PAIRS or (not readers and (shape or chosen_field(record))):
            return [message.content for message in to_messages(record)]
    texts = {read(record) for read in readers}
    if not readers:
        texts = {joined(record["标题"], record[name]) for name in _CHINESE_TEXT if name in record}
    if not texts or len(texts - {""}) > 1:
        raise UnknownShape("the text field is unclear", record.found())
    return [max(texts)]  # the one that is not empty


def to_messages(record: Fields, prompt: str | None = None, answer: str | None = None) -> list[Message]:
    """A record's turns as they stand, with any role. `corpus.reading.cleaning` makes them fit to train on."""
    for name in (prompt, answer):
        if name and name not in record:
            raise UnknownShape(f"no field {name!r}", record.found())
    answer = answer or chosen_field(record)
    preference = answer in _PREFERENCES or answer in _PREFERENCES.values()
    shape = _named_shape(record, prompt, answer, preference) if prompt or answer else _shape(record)
    if not shape:
        raise UnknownShape("not a known kind of conversation", record.found())

    if len(shape) == 1:
        messages = _turns(record, record[shape[0]], exchanges=shape != ("data",))
    else:
        messages = _exchange(record, shape[0], shape[1], alone=bool(prompt), preference=preference)
    if "history" not in shape:
        messages = _turns(record, record["history"]) + messages
    if system := as_text(record["system"] or record["system_prompt"]):
        messages.insert(0, Message("system", system))
    if preference:
        messages = _last_answer_only(messages)
    elif "label" in record and _labelled_bad(record):
        messages = as_context(messages)
    return with_marks(record, messages)


def to_pair(record: Fields, prompt_field: str | None) -> Iterator[list[Message]]:
    """A preference record's chosen conversation, and then its rejected one."""
    chosen = chosen_field(record)
    rejected = _PREFERENCES[chosen] if chosen else record.first(*_REJECTED_ANSWERS)
    if not rejected:
        answers = unfolded(record.get(record.first(*_ANSWERS, "answers", "responses", "completions")))
        if isinstance(answers, list) and len(answers) > 1:
            remedy = "Put the better answer in a field named chosen, and the worse in one named rejected"
            raise BadRecord("several answers in one list, and no name says which is better", remedy=remedy)
        raise UnknownShape("not a preference pair", record.found())
    for answer in (chosen, rejected):
        yield _last_answer_only(to_messages(record, prompt_field, answer))


def _last_answer_only(messages: list[Message]) -> list[Message]:
    """A preference judges the last answer, so those before it are not trained on."""
    start = max((at for at, (role, _) in enumerate(messages) if role == "user"), default=0)
    return as_context(messages[:start]) + messages[start:]


def _named_shape(record: Fields, prompt: str | None, answer: str, preference: bool) -> tuple[str, ...]:
    """The fields to read, where the prompt's or the answer's is given."""
    prompt = prompt or record.first(*(name for name in (*_LISTS, *_PROMPTS, "q") if name != answer))
    if preference:  # the prompt may be absent: its answers can be whole conversations
        return prompt or record.first("context"), answer
    answer = answer or record.first(*(name for name in (*_ANSWERS, "a") if name != prompt))
    if prompt and answer:
        return prompt, answer
    return (prompt,) if isinstance(unfolded(record.get(prompt)), list) else ()


@lru_cache(1024)
def _fitting(present: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [names for names in _CHAT_SHAPES if set(names).issubset(present)]


def _shape(record: Fields) -> tuple[str, ...]:
    fitting = _fitting(tuple(filter(_CHAT_FIELDS.__contains__, record)))
    # Parquet and tables give every record every column, so a shape with only nulls gives way to a later one.
    for names in fitting:
        if record.get(names[0]) not in (None, "") or record.get(names[-1]) not in (None, ""):
            return names
    return fitting[0] if fitting else ()


def chosen_field(record: Fields) -> str:
    """The field with the better answer, if this is a preference record."""
    for name, other in _PREFERENCES.items():
        if name in record and other in record and (filled(record.get(name)) or not _shape(record)):
            return name
    return ""


def _labelled_bad(record: Fields) -> bool:
    """KTO's label. Outside KTO's own shapes, a label of 0 is the number of a class."""
    label = record.get("label")
    if str(label).strip().lower() in ("true", "false") or record.first("completion", *_LISTS):
        return record.mark("label") is False
    if label == 0:
        record["label"] = "0"  # as text, it is named in the summary
    return False


def instances(record: Fields) -> list[Fields]:
    """Self-Instruct keeps several examples under one instruction. Each is a record."""
    if "instances" not in record:
        return [record]
    if _shape(record) or any(names <= record.keys() for names in _TEXT_FIELDS):
        return [record]
    shared = {name: value for name, value in record.items() if name != "instances"}
    return [Fields(shared | Fields(instance)) for instance in as_list(record["instances"]) or [{}]]


def _sections(record: Fields) -> list[str]:
    return [joined(part["title"], part["content"]) for part in map(record.open, as_list(record["sections"]))]


def _listed_turns(record: Fields, value: Any, parse_text: bool) -> list[Any]:
    """The turns in a field that may as well hold plain text. With `parse_text`, a string may spell them."""
    value = unfolded(value) if parse_text else value
    if isinstance(value, dict):  # one turn, or OpenAI's {"messages": [...]}
        value = record.open(value)["messages"] if "messages" in value else [value]
    return value if isinstance(value, list) and any(map(is_turn, value)) else []


def _exchange(record: Fields, prompt: str, answer: str, alone: bool, preference: bool) -> list[Message]:
    """A prompt, which is text or turns, and its answer. Answers within a prompt are not trained on."""
    asked = _listed_turns(record, record.get(prompt), parse_text=alone or preference or prompt == "prompt")
    prompt_is_turns = bool(asked) or prompt in _LISTS
    reply = _turns(record, _listed_turns(record, record[answer], parse_text=prompt_is_turns or preference))
    if not reply:
        text = as_text(record[answer])
        reply = (split_transcript(text) if preference else []) or [Message("assistant", text)]
    if preference and reply[0].role in ("system", "user"):  # it repeats the prompt
        return reply
    if not prompt:
        raise UnknownShape("no prompt", record.found())
    value = record[prompt]
    if prompt_is_turns:
        before = _turns(record, asked or value)
        if prompt in _LISTS and before and before[-1].role == "assistant":  # the record's own last answer
            before.pop()
        return as_context(before) + reply
    text = as_text(value) if alone else _prompt_text(record, prompt, answer)
    before = split_transcript(text)
    if not before or before.pop() != ("assistant", ""):  # a transcript ends in "Assistant:"
        return [Message("user", text), *reply]
    if prompt != "instruction":  # BELLE's earlier answers are as good as its last
        before = as_context(before)
    return before + [turn._replace(content=turn.content.strip()) for turn in reply]


def _prompt_text(record: Fields, prompt: str, answer: str) -> str:
    """An instruction, a question or a passage beside the prompt joins it: the answer may rest on it."""
    passage_fields = [name for name in ("context", "input", "输入") if name != answer]
    passage = joined(*(record[name] for name in passage_fields))
    asked = "" if prompt in passage_fields else record[prompt]
    own = joined(asked, passage)

    def beside(*names: str) -> str:
        name = record.first(*names)
        if prompt in names or name == answer or not isinstance(record.get(name), str):
            return ""
        text = record[name]
        # A field called "prompt" is often a filled template, which holds the others anywhere in a line.
        repeated = text in own if prompt == "prompt" else f"\n{text}\n" in f"\n{own}\n"
        return "" if repeated else text

    return joined(beside("instruction", "指令"), asked, beside("question", "query"), passage)


def _turns(record: Fields, value: Any, exchanges: bool = True) -> list[Message]:
    """Chat shapes differ in their items, whatever the outer field is called."""
    items = as_list(value)
    if all(isinstance(item, str) for item in items):
        if all(item[:2] in ("问：", "答：", "问:", "答:") for item in items):  # HuatuoGPT
            return [Message(role_of(item[0]), as_text(item[2:])) for item in items]
        return list(map(Message, cycle(("user", "assistant")), map(as_text, items)))  # UltraChat
    messages = []
    for item in items:
        if isinstance(item, list | tuple) and len(item) == 2:
            item = {"human": item[0], "assistant": item[1]}
        turn = record.open(item)
        if filled(turn.get("tool_calls")) or filled(turn.get("function_call")):
            messages.append(UNSEEN)
        elif is_turn(turn):
            messages += read_turn(turn)
        # Under a name as loose as "data", pairs may as well be unrelated records.
        elif len(shape := _shape(turn)) == 2 and (exchanges or shape[0] == "human"):
            messages += to_messages(turn)
        else:
            raise BadRecord("not a known kind of turn", turn.found(), "Give each turn a role and a content")
    return messages


_SPEAKER = ("role", "from", "speaker")
_SPEECH = ("content", "value", "text", "parts")
_ROLES = {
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
_MARKS |= {name.replace("_", gap): value for name, value in _MARKS.items() for gap in (" ", "-", "")}
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_MARKS_AND_MEDIA = {*_MARKS, *_MEDIA}
UNSEEN = Message("tool", "")  # stands where the model would need what is not text


def as_context(messages: Sequence[Message]) -> list[Message]:
    return [Context(*message) for message in messages]


def role_of(name: Any) -> str:
    role = as_text(name).strip().lower()
    return _ROLES.get(role, role)


def is_turn(item: Any) -> bool:
    names = {str(name).strip().lower() for name in item} if isinstance(item, dict) else set()
    return not names.isdisjoint(_SPEAKER) and not names.isdisjoint(_SPEECH)


def read_turn(turn: Fields) -> list[Message]:
    speaker, content = turn[turn.first(*_SPEAKER)], turn[turn.first(*_SPEECH)]
    if isinstance(content, dict) and "type" in content:
        content = [content]
    texts = []
    kind = Message
    for item in content if isinstance(content, list) else [as_text(content)]:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict) and item.get("type") in ("reasoning", "thinking"):
            turn.open({item["type"]: item})  # never read, and so named in the summary
        else:
            part = turn.open(item)
            name = part.first(*_SPEECH) if part["type"] == "text" else "text"
            if part[name] is None:  # an image, a sound or a tool's part
                return [UNSEEN]
            texts.append(part[name])
            kind = Context if _marked(part) else kind
    return with_marks(turn, [kind(role_of(speaker), joined(*texts))])


def _marked(fields: Fields) -> bool:
    marks = {name: fields.mark(name) for name in fields.keys() & _MARKS.keys()}  # all count as used
    return any(value is _MARKS[name] for name, value in marks.items())


def with_marks(fields: Fields, messages: list[Message]) -> list[Message]:
    """What a record or a turn says beside its text: not to train on it, or that it has an attachment."""
    if fields.keys().isdisjoint(_MARKS_AND_MEDIA):
        return messages
    if any(filled(fields.get(name)) for name in _MEDIA):
        uses = (at for at, (_, text) in enumerate(messages) if re.search("<(image|audio|video)>", text))
        messages.insert(next(uses, 0), UNSEEN)
    return as_context(messages) if _marked(fields) else messages


def with_tools(record: Fields, messages: list[Message]) -> list[Message]:
    """The model is not shown a list of tools. Unless a call has a turn of its own, any answer may be one."""
    lists = (unfolded(fields.get("tools")) for fields in (record, *record.inner))
    has_tools = any(isinstance(tools, list | dict) and tools for tools in lists)
    has_call = any(role not in ("system", "user", "assistant") for role, _ in messages)
    return [UNSEEN, *messages] if has_tools and not has_call else messages


def split_transcript(text: str) -> list[Message]:
    """The turns of "Human: ... Assistant: ...", as BELLE and HH-RLHF write them. Other text has none."""
    if not text.lstrip().startswith("Human:"):
        return []
    parts = re.split(r"(?:^|\n) *(Human|Assistant):|(Assistant):$", text.strip())
    roles = [role_of(first or last) for first, last in zip(parts[1::3], parts[2::3], strict=True)]
    turns = [Message(role, content.strip()) for role, content in zip(roles, parts[3::3], strict=True)]
    return turns if "assistant" in roles else []
