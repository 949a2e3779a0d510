"""The record shapes that people bring, recognised by their fields. To add one, add to a table below."""

from collections.abc import Callable
from functools import lru_cache
from itertools import product

from corpus.reading.records import Fields, as_list, filled, joined, unfolded


def _baike_text(record: Fields) -> str:
    texts = [record.text("title"), record.text("summary")]
    for item in as_list(record["sections"], "sections"):
        section = record.open(item, "sections")
        texts += [section.text("title"), section.text("content")]
    return joined(*texts)


# The fields that must be present, and how to read them.
TEXT_SHAPES: list[tuple[set[str], Callable[[Fields], str]]] = [
    ({"text"}, lambda r: r.text("text")),  # C4, FineWeb, minimind
    ({"title", "sections"}, _baike_text),  # Baidu Baike
    ({"content"}, lambda r: joined(r.text("title"), r.text("content"))),  # WuDao
    ({"completion"}, lambda r: r.text("completion")),  # wikipedia-cn
    ({"story"}, lambda r: r.text("story")),  # TinyStories
]
_TEXT_FIELDS = [names for names, _ in TEXT_SHAPES]
CHINESE_TEXT = ("文本", "正文", "内容")

# A conversation is a list of turns, or a prompt and an answer. The first that fits wins.
LISTS = ("messages", "conversations", "conversation")  # OpenAI, ShareGPT, Firefly, xtuner
PAIRS = [
    *product(["instruction"], ["output", "response"]),  # Alpaca, BELLE, Dolly
    *product(["prompt"], ["answer", "response", "completion", "output"]),  # baby-llama2-chinese, TRL
    *product(["question"], ["answer", "response"]),  # OpenOrca
    *product(["input"], ["target", "output"]),
]
# Failing those, any of these prompts with any of these answers, and then the rarer lists.
_PROMPTS = ["prompt", "question", "query", "instruction", "input", "inputs", "problem", "human", "user"]
_PROMPTS += ["问题", "問題", "提问", "问", "指令", "输入"]
ANSWERS = ["output", "response", "completion", "target", "targets", "solution", "answer", "assistant", "bot"]
ANSWERS += ["答案", "回答", "回复", "答", "输出"]
_RARE_LISTS = ("data", "dialog", "dialogue", "contents")  # UltraChat, HuatuoGPT, Gemini
EXCHANGE_LISTS = (*LISTS, "dialog", "dialogue", "history")  # their names say that they are one conversation
PREFERENCES = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "response_chosen": "response_rejected",
    "chosen_messages": "rejected_messages",
    "preferred_output": "non_preferred_output",  # OpenAI
}
# Beside one of these, the record's own answer is the chosen one (swift). A bare "rejected" may be a flag.
REJECTED_ANSWERS = ("rejected_response", "rejected_messages", "response_rejected")
PREFERENCE_FIELDS = {*PREFERENCES, *PREFERENCES.values()}
# A shape is the fields to read: a list of turns, or a prompt and an answer.
_CHAT_SHAPES: list[tuple[str, ...]] = [
    *zip(LISTS),
    *PAIRS,
    *product(_PROMPTS, ANSWERS),
    ("q", "a"),
    *zip(_RARE_LISTS),
]
_CHAT_FIELDS = {name for names in _CHAT_SHAPES for name in names}
ANSWER_LISTS = (*ANSWERS, "answers", "responses", "completions", "replies")  # may hold alternatives
LIST_COLUMNS = {*LISTS, *_RARE_LISTS, "instances"}

# What a table's header may hold.
CHAT_HEADERS = [set(names) for names in (*_CHAT_SHAPES, *PREFERENCES.items(), ["instances"])]
TEXT_HEADERS = _TEXT_FIELDS + [{name} for name in CHINESE_TEXT] + CHAT_HEADERS


def chat_shape(record: Fields) -> tuple[str, ...]:
    """The fields that hold the record's conversation, or none."""
    present = tuple(name for name in record if name in _CHAT_FIELDS)
    fitting = _fitting(present)
    # Parquet and tables give every record every column, so a shape with only nulls gives way to a later one.
    for shape in fitting:
        if any(record.get(name) not in (None, "") for name in shape):
            return shape
    return fitting[0] if fitting else ()


@lru_cache(1024)
def _fitting(present: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [names for names in _CHAT_SHAPES if set(names).issubset(present)]


def named_shape(record: Fields, prompt: str | None, answer: str) -> tuple[str, ...]:
    """The fields to read, where the prompt's or the answer's is given."""
    prompt = prompt or _first_but(record, [*LISTS, *_PROMPTS, "q"], answer)
    if answer in PREFERENCE_FIELDS:  # the prompt may be absent: its answers can be whole conversations
        return prompt or record.first("context"), answer
    answer = answer or _first_but(record, [*ANSWERS, "a"], prompt)
    if prompt and answer:
        return prompt, answer
    holds_turns = isinstance(unfolded(record.get(prompt)), list)
    return (prompt,) if holds_turns else ()


def _first_but(record: Fields, names: list[str], taken: str) -> str:
    return record.first(*(name for name in names if name != taken))


def chosen_field(record: Fields) -> str:
    """The field with the better answer, if this is a preference record."""
    for chosen, rejected in PREFERENCES.items():
        has_both = chosen in record and rejected in record
        # In a table of mixed records, these two columns are empty beside an ordinary conversation.
        if has_both and (filled(record.get(chosen)) or not chat_shape(record)):
            return chosen
    return ""


def instances(record: Fields) -> list[Fields]:
    """Self-Instruct keeps several examples under one instruction. Each is a record."""
    if "instances" not in record:
        return [record]
    if chat_shape(record) or any(names <= record.keys() for names in _TEXT_FIELDS):
        return [record]
    shared = {name: value for name, value in record.items() if name != "instances"}
    examples = as_list(record["instances"], "instances") or [{}]
    return [Fields(shared | Fields(example, "instances")) for example in examples]
