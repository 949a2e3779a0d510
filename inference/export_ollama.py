"""The Modelfile with which Ollama runs a GGUF file."""

import re

from cli import UserError
from inference.exported_chat import answers_are_spaced, exported_format, runtime_adds_bos
from inference.sampling import exported_sampling
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Parts
from tokenizer.chat_template import spell

_CONTENT = "{{ .Content }}"
_UNSPACED_CONTENT = (
    '{{ if eq (printf "%.1s" .Content) " " }}{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}'
)
_REFUSAL = '{{ index .Role "This model has no such role" }}'  # fails, and shows the text


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int) -> str:
    # A Modelfile has no escapes, and Ollama drops what is not printable. The GGUF holds the stop ids too.
    if not gguf_name.isprintable():
        raise UserError(f"Ollama cannot read the name {gguf_name!r}. Choose another --out.")
    stops = [tokenizer.controls[token] for token in exported_format(tokenizer).stop_ids]
    sampling = exported_sampling(tokenizer)
    lines = [
        f"FROM {_quote('./' + gguf_name)}",
        f"TEMPLATE {_quote(_go_template(tokenizer))}",
        *(f"PARAMETER stop {_quote(stop)}" for stop in stops if stop.isprintable()),
        f"PARAMETER num_ctx {context}",
        *(f"PARAMETER {name.replace('repetition', 'repeat')} {value}" for name, value in sampling.items()),
        f"PARAMETER repeat_last_n {context}",  # as in chat.py, the penalty is on the whole conversation
    ]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer) -> str:
    """Ollama before 0.30 ignores the GGUF's Jinja, and needs a template in Go's language."""
    chat = exported_format(tokenizer)
    template = "{{ range $index, $_ := .Messages }}"
    for index, role in enumerate(chat.prefix):
        keyword = "else if" if index else "if"
        template += "{{ " + keyword + " eq .Role " + _go_string(role) + " }}" + _go_message(tokenizer, role)
    template += "{{ else }}" + _REFUSAL + "{{ end }}"
    template += "{{ end }}"
    return template + _emit(chat.prefix["assistant"], tokenizer)


def _go_message(tokenizer: Tokenizer, role: str) -> str:
    chat = exported_format(tokenizer)
    prefix = chat.prefix[role]
    if_first = prefix if role == "system" else chat.start + prefix  # where it opens the conversation
    if runtime_adds_bos(tokenizer) and if_first[:1] == [tokenizer.bos_id]:
        if_first = if_first[1:]
    before = _emit(prefix, tokenizer)
    if if_first != prefix:
        before = "{{ if $index }}" + before + "{{ else }}" + _emit(if_first, tokenizer) + "{{ end }}"
    content = _CONTENT
    if role == "assistant":
        before += _emit([chat.lead], tokenizer)
        if answers_are_spaced(tokenizer):
            content = _UNSPACED_CONTENT
    return before + content + _emit(chat.suffix[role], tokenizer)


def _emit(parts: Parts, tokenizer: Tokenizer) -> str:
    text = spell(parts, tokenizer.controls)
    return "{{ " + _go_string(text) + " }}" if text else ""


def _go_string(text: str) -> str:
    """A string literal in printable ASCII, so that it comes through a Modelfile unchanged."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\x%02x" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _quote(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'
