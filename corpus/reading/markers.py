"""Other models' control tokens, such as </s>, where exported data still holds them as text."""

import re
from collections import Counter

from corpus.reading.records import BadRecord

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
_ANSWER_OPENS = re.compile(
    r"\[/INST\]|<[|｜][Aa]ssistant[|｜]>|(?:im_start\||start_of_turn|header_id\|)>(?:assistant|model)\b"
)
_BETWEEN_DOCUMENTS = re.compile(r"(?<=</s>)\s*(?=<s>)|(?<=<\|im_end\|>)\s*(?=<\|im_start\|>)")


def split_documents(text: str) -> list[str]:
    """Older minimind records hold several documents, each between two markers."""
    wrapped = text.startswith(("<s>", "<|im_start|>")) and not _ANSWER_OPENS.search(text)
    return _BETWEEN_DOCUMENTS.split(text) if wrapped else [text]


def without_markers(text: str, counts: Counter[str], at_start: bool = True, at_end: bool = True) -> str:
    """The model would learn to spell out a marker at the edge of a text. Inside a sentence, one is text."""
    start = _after_markers(text, 0) if at_start else 0
    end = _before_markers(text, start) if at_end else len(text)
    if start and _ANSWER_OPENS.search(text, start, end):
        remedy = "Split it into its turns: the model's own chat template is applied for you"
        raise BadRecord("a whole rendered chat in one field", f"found {text[:40]!r}", remedy)
    if end - start < len(text):
        counts["markers such as </s> removed"] += 1
    return text[start:end]


def _after_markers(text: str, start: int) -> int:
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
