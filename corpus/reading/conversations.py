"""From a record to its conversation, or to a preference pair's two."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from corpus.reading import record_shapes as shapes
from corpus.reading.records import BadRecord, Fields, UnknownShape, as_list, as_text, filled, joined, unfolded
from corpus.reading.turns import (
    UNSEEN,
    as_context,
    is_turn,
    read_turn,
    role_of,
    speaker_of,
    split_transcript,
    with_marks,
)
from corpus.revisions import LATEST, Rules
from tokenizer.chat_format import Message


def to_messages(
    record: Fields, prompt: str | None = None, answer: str | None = None, rules: Rules = LATEST
) -> list[Message]:
    """A record's turns as they stand, with any role. `corpus.reading.cleaning` makes them fit to train on.

    `prompt` and `answer` name the fields to read, where those are not left to be recognised.
    """
    for name in (prompt, answer):
        if name and name not in record:
            raise UnknownShape(f"no field {name!r}", record.found())
    # Beside fields that the user has named, a history in words is one more field that is not used.
    ignores_history = rules.mixes_layouts and (prompt or answer) and _is_prose(record.get("history"))
    answer = answer or shapes.chosen_field(record)
    shape = shapes.named_shape(record, prompt, answer) if prompt or answer else shapes.chat_shape(record)
    if not shape:
        if name := _list_of_answers(record):
            raise _alternatives(name)
        raise UnknownShape("not a known kind of conversation", record.found())
    if rules.refuses_misreads:
        _refuse_misread(record, shape)

    preference = answer in shapes.PREFERENCE_FIELDS
    if len(shape) == 1:
        messages = _turns(record, record[shape[0]], shape[0], exchanges=shape != ("data",))
    else:
        messages = _exchange(record, *shape, prompt_is_named=bool(prompt), preference=preference)
    if "history" not in shape and not ignores_history:
        messages = _turns(record, record["history"], "history") + messages
    if system := record.text("system" if record["system"] else "system_prompt"):
        messages.insert(0, Message("system", system))
    if preference:
        messages = _last_answer_only(messages)
    elif "label" in record and _labelled_bad(record):
        messages = as_context(messages)
    return with_marks(record, messages)


def to_pair(record: Fields, prompt_field: str | None, rules: Rules = LATEST) -> Iterator[list[Message]]:
    """A preference record's chosen conversation, and then its rejected one."""
    chosen = shapes.chosen_field(record)
    rejected = shapes.PREFERENCES[chosen] if chosen else record.first(*shapes.REJECTED_ANSWERS)
    if not rejected:
        if name := _list_of_answers(record):
            cause = "several answers in one list, and no name says which is better"
            remedy = "Put the better answer in a field named chosen, and the worse in one named rejected"
            raise BadRecord(cause, f"in {name!r}", remedy)
        raise UnknownShape("not a preference pair", record.found())
    for answer in (chosen, rejected):
        yield _last_answer_only(to_messages(record, prompt_field, answer, rules))


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and not value.lstrip().startswith("[")


def _list_of_answers(record: Fields) -> str:
    """The field that holds several answers, if there is one."""
    name = record.first(*shapes.ANSWER_LISTS)
    answers = unfolded(record.get(name))
    return name if isinstance(answers, list) and len(answers) > 1 else ""


def _alternatives(field: str) -> BadRecord:
    return BadRecord("a list of alternative replies", f"in {field!r}", "Keep one reply to each prompt")


def _refuse_misread(record: Fields, shape: tuple[str, ...]) -> None:
    """Lists that could be read, but whose items do not follow one another."""
    name = shape[-1]
    items = unfolded(record.get(name))
    if not isinstance(items, list) or len(items) < 2:
        return
    if all(is_turn(item) and speaker_of(Fields(item)) == "assistant" for item in items):
        raise _alternatives(name)
    is_whole_conversation = len(shape) == 1
    if is_whole_conversation and name not in shapes.EXCHANGE_LISTS and all(map(_could_be_a_record, items)):
        raise BadRecord(
            "a list of exchanges that may be unrelated",
            f"in {name!r}",
            "Make each a record or, if they are one chat, rename the field to conversation",
        )


def _could_be_a_record(item: Any) -> bool:
    """A prompt with its answer, under other names than the "human" of Firefly's conversations."""
    if isinstance(item, dict):
        return not is_turn(item) and "human" not in Fields(item) and bool(shapes.chat_shape(Fields(item)))
    return isinstance(item, list | tuple)


def _last_answer_only(messages: list[Message]) -> list[Message]:
    """A preference judges the last answer, so those before it are not trained on."""
    start = max(user_turns(messages), default=0)
    return as_context(messages[:start]) + messages[start:]


def user_turns(messages: list[Message]) -> list[int]:
    return [at for at, turn in enumerate(messages) if turn.role == "user"]


def _labelled_bad(record: Fields) -> bool:
    """KTO's label. Outside KTO's own shapes, a label of 0 is the number of a class."""
    label = record.get("label")
    is_boolean = str(label).strip().lower() in ("true", "false")
    if is_boolean or record.first("completion", *shapes.LISTS):
        return record.mark("label") is False
    if label == 0:
        record["label"] = "0"  # as text, it is named in the summary
    return False


def _exchange(
    record: Fields, prompt: str, answer: str, *, prompt_is_named: bool, preference: bool
) -> list[Message]:
    """A prompt, which is text or turns, and its answer. Answers within a prompt are not trained on."""
    may_spell_turns = prompt_is_named or preference or prompt == "prompt"
    prompt_turns = _listed_turns(record, record.get(prompt), parse_text=may_spell_turns)
    prompt_is_turns = bool(prompt_turns) or prompt in shapes.LISTS
    reply = _reply(record, answer, parse_text=prompt_is_turns or preference, preference=preference)
    if preference and reply[0].role in ("system", "user"):  # it repeats the prompt
        return reply
    if not prompt:
        raise UnknownShape("no prompt", record.found())

    value = record[prompt]
    if prompt_is_turns:
        before = _turns(record, prompt_turns or value, prompt)
        if prompt in shapes.LISTS and before and before[-1].role == "assistant":
            before.pop()  # the record's own last answer, whose place `reply` takes
        return as_context(before) + reply

    text = record.text(prompt) if prompt_is_named else _prompt_text(record, prompt, answer)
    transcript = split_transcript(text)
    if transcript[-1:] != [("assistant", "")]:  # a transcript ends in "Assistant:"
        return [Message("user", text), *reply]
    before = transcript[:-1]
    if prompt != "instruction":  # BELLE's earlier answers are as good as its last
        before = as_context(before)
    return before + [turn._replace(content=turn.content.strip()) for turn in reply]


def _reply(record: Fields, answer: str, parse_text: bool, preference: bool) -> list[Message]:
    """The answer's field holds turns, a preference's whole transcript, or else the answer's text."""
    if turns := _turns(record, _listed_turns(record, record[answer], parse_text), answer):
        return turns
    text = record.text(answer)
    if preference and (transcript := split_transcript(text)):
        return transcript
    return [Message("assistant", text)]


def _listed_turns(record: Fields, value: Any, parse_text: bool) -> list[Any]:
    """The turns in a field that may as well hold plain text. With `parse_text`, a string may spell them."""
    if parse_text:
        value = unfolded(value)
    if isinstance(value, dict):  # one turn, or OpenAI's {"messages": [...]}
        value = record.open(value)["messages"] if "messages" in value else [value]
    if isinstance(value, list) and any(map(is_turn, value)):
        return value
    return []


def _prompt_text(record: Fields, prompt: str, answer: str) -> str:
    """An instruction, a question or a passage beside the prompt joins it: the answer may rest on it."""
    passage_fields = [name for name in ("context", "input", "输入") if name != answer]
    passage = joined(*map(record.text, passage_fields))
    asked = "" if prompt in passage_fields else record.text(prompt)
    asked_so_far = joined(asked, passage)

    def beside(*names: str) -> str:
        name = record.first(*names)
        if prompt in names or name == answer or not isinstance(record.get(name), str):
            return ""
        text = record[name]
        # A field called "prompt" is often a filled template, which holds the others anywhere in a line.
        if prompt == "prompt" and text in asked_so_far:
            return ""
        return "" if f"\n{text}\n" in f"\n{asked_so_far}\n" else text

    instruction = beside("instruction", "指令")
    question = beside("question", "query")
    return joined(instruction, asked, question, passage)


def _turns(record: Fields, value: Any, field: str, exchanges: bool = True) -> list[Message]:
    """Chat shapes differ in their items, whatever the outer field is called."""
    items = as_list(value, field)
    if all(isinstance(item, str) for item in items):
        if all(item[:2] in ("问：", "答：", "问:", "答:") for item in items):  # HuatuoGPT
            return [Message(role_of(item[0]), as_text(item[2:])) for item in items]
        roles = cycle(("user", "assistant"))  # UltraChat
        return [Message(next(roles), as_text(item)) for item in items]
    messages = []
    for item in items:
        if isinstance(item, list | tuple) and len(item) == 2:
            item = {"human": item[0], "assistant": item[1]}
        turn = record.open(item, field)
        if filled(turn.get("tool_calls")) or filled(turn.get("function_call")):
            messages.append(UNSEEN)
        elif is_turn(turn):
            messages += read_turn(turn)
        elif _is_exchange(turn, any_names=exchanges):
            messages += to_messages(turn)
        else:
            detail = f"in {field!r}, {turn.found()}"
            raise BadRecord("not a known kind of turn", detail, "Give each turn a role and a content")
    return messages


def _is_exchange(item: Fields, any_names: bool) -> bool:
    """A prompt with its answer. Under a name as loose as "data", such pairs may be unrelated records."""
    shape = shapes.chat_shape(item)
    return len(shape) == 2 and (any_names or shape[0] == "human")
