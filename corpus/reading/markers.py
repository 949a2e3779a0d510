"""Other models' control tokens, such as </s>, where exported data still holds them as text."""

import re
from collections import Counter

from corpus.reading.records import BadRecord, quoted

_USUAL_MARKERS = [
    r"<(?:\|im_start\||start_of_turn)>(?:system|user|assistant|model)(?:\n|\Z)",  # these name a role
    r"<\|start_header_id\|>\w+<\|end_header_id\|>",
    r"<[|｜][^\s<>|｜]{1,40}[|｜]>",  # ChatML, LLaMA 3, Phi, Zephyr, GPT-2, DeepSeek
    r"</?s>|\[/?INST\]|<</?SYS>>",  # LLaMA 2, Mistral
    r"<(?:bos|eos|pad|start_of_turn|end_of_turn)>",  # Gemma
    r"\[gMASK\]|<(?:sop|eop|eoh|eoa|eom|reserved_\d+)>",  # ChatGLM, InternLM, MOSS, Baichuan
]
MARKER = re.compile("|".join(_USUAL_MARKERS))
_FIRST_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})\s*")
_LAST_MARKER = re.compile(rf"\s*(?:{MARKER.pattern})\s*\Z")
_ANSWER_MARKER = re.compile(
    r"\[/INST\]|<[|｜][Aa]ssistant[|｜]>"
    r"|<(?:\|im_start\||start_of_turn|\|start_header_id\|)>(?:assistant|model)\b"
)

_DOCUMENT_ENDS = [
    rf"(?:{MARKER.pattern})\s*\n",  # any marker that ends a line
    r"<\|endoftext\|>(?:\s*\n)?",  # this one anywhere
    r"</s>(?=\s*<s>)|<\|im_end\|>(?=\s*<\|im_start\|>)",  # older minimind wraps each document in two
]
# The look-ahead lets the search pass quickly over all other characters.
_DOCUMENT_END = re.compile(rf"(?=[<\[])(?:{'|'.join(_DOCUMENT_ENDS)})")

# A rendered chat names its speakers with markers, or in words.
_SOME_MARKERS = rf"(?:\s*(?:{MARKER.pattern})){{0,4}}?\s*"
_THEN_ANSWER_MARKER = re.compile(rf"{_SOME_MARKERS}(?:{_ANSWER_MARKER.pattern}|<\|(?:MOSS|bot|model)\|>)")
_THEN_ANSWER_LABEL = re.compile(
    rf"{_SOME_MARKERS}#* *(?i:assistant|ai|bot|gpt|chatgpt|response|answer|a|助手|回答|答) *[:：]"
)
_PROMPT_LABEL = re.compile(r"(?im)(?:^|>)[# ]*(?:human|user|instruction|question|q|用户|问题|问) *[:：]")
_USER_SPEAKS = re.compile(r"(?im)^[# ]*(?:human|user) *:")


def find_ending(text: str, start: int, stop: int) -> re.Match[str] | None:
    """The marker that ends the document which begins at `start`, if there is one before `stop`."""
    if text.find("<", start, stop) < 0 and text.find("[", start, stop) < 0:
        return None  # as for most texts, and far quicker than the search
    for ending in _DOCUMENT_END.finditer(text, start, stop):
        before = start, ending.start()
        closes_html = ending[0].startswith("</s>") and text.rfind("<s>", *before) > text.rfind(
            "</s>", *before
        )
        if not closes_html:
            return ending
    return None


def cuts_a_chat(text: str, start: int, ending: re.Match[str]) -> bool:
    """Whether `ending` would part the prompt that begins at `start` from its answer."""
    if _THEN_ANSWER_MARKER.match(text, ending.start()):
        return True
    is_before_answer = _THEN_ANSWER_LABEL.match(text, ending.start())
    return bool(is_before_answer and _PROMPT_LABEL.search(text[start : ending.start()]))


def _is_between_exchanges(text: str, start: int, ending: re.Match[str]) -> bool:
    """Within one record, these are of one chat. In a text file, each may as well be a chat of its own."""
    if ending[0].startswith("<|endoftext|>"):
        return False
    after = after_markers(text, ending.end())
    user_speaks_next = _USER_SPEAKS.match(text[after : after + 20])
    return bool(user_speaks_next and _USER_SPEAKS.search(text[start : ending.start()]))


def rendered_chat(text: str) -> BadRecord:
    remedy = "Split it into its turns, to which the model's own template is applied, or remove its markers"
    return BadRecord("a whole rendered chat in one field", quoted(text), remedy)


def split_documents(text: str) -> list[str]:
    """Each keeps the markers at its edges, which `without_markers` then removes and counts."""
    documents = []
    begin = 0
    start = after_markers(text, begin)
    stop = _before_markers(text, start)
    while ending := find_ending(text, start, stop):
        if cuts_a_chat(text, start, ending) or _is_between_exchanges(text, start, ending):
            raise rendered_chat(text[begin:])
        documents.append(text[begin : ending.end()].rstrip())
        begin = ending.end()
        start = after_markers(text, begin)
    return [*documents, text[begin:]]


def without_markers(text: str, counts: Counter[str], at_start: bool = True, at_end: bool = True) -> str:
    """The model would learn to spell out a marker at the edge of a text. Inside a sentence, one is text."""
    start = after_markers(text, 0) if at_start else 0
    end = _before_markers(text, start) if at_end else len(text)
    if start and _ANSWER_MARKER.search(text, start, end):
        raise rendered_chat(text)
    if end - start < len(text):
        counts["markers such as </s> removed"] += 1
    return text[start:end]


def after_markers(text: str, start: int) -> int:
    while found := _FIRST_MARKER.match(text, start):
        start = found.end()
    return start


def _before_markers(text: str, start: int) -> int:
    """Where the markers at the end of `text[start:]` begin."""
    end = len(text)
    if not text.rstrip().endswith((">", "]", ">assistant", ">model")):  # spares most texts the search
        return end
    while found := _LAST_MARKER.search(text, max(start, end - 200), end):
        opened = text.count("<s>", start, end) if "</s>" in found[0] else 0
        if opened and opened >= text.count("</s>", start, end):
            break  # it closes HTML's <s>
        end = found.start()
    return end
