"""Jinja chat templates, as in transformers and llama.cpp: written from a chat format, and read into one."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from os.path import commonprefix
from typing import Any

import jinja2.ext
import jinja2.sandbox

from tokenizer.chat_format import ChatFormat, Message, Parts

_CONTENT = (  # a message's content is a string, or a list of parts, which training too joins by lines
    "{% set content %}{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}{{ '' if loop.first else '\\n' }}"
    "{{ part['text'] if part['text'] is string else raise_exception('This model reads only text') }}"
    "{% endfor %}{% endif %}{% endset %}"
)
_NO_SYSTEM = "{% if messages[0]['role'] != 'system' %}"
_SYSTEM, _USER, _ANSWER = Message("system", "Qsys"), Message("user", "Qask"), Message("assistant", "Qsay")
_TRIAL = [Message(role, f" {n} 甲\nb \n") for n, role in enumerate(["user", "assistant"] * 3)]


def spell(parts: Parts, controls: dict[int, str]) -> str:
    return "".join(part if isinstance(part, str) else controls[part] for part in parts)


def write_template(chat: ChatFormat, controls: dict[int, str], spaced_answers: bool = False) -> str:
    """`spaced_answers` is for a runtime that keeps the space before an answer, and hands it back as text."""

    def emit(parts: Parts) -> str:
        return "{{ " + _quote(text) + " }}" if (text := spell(parts, controls)) else ""

    template = _NO_SYSTEM + emit(chat.start) + "{% endif %}" if chat.start else ""
    template += "{% for message in messages %}" + _CONTENT
    for index, (role, prefix) in enumerate(chat.prefix.items()):
        content = "content | trim" if chat.trim else "content"
        if spaced_answers and role == "assistant" and not chat.trim:
            content = "content[1:] if content.startswith(' ') else content"
        template += "{% " + ("elif" if index else "if") + " message['role'] == " + _quote(role) + " %}"
        template += emit([*prefix, chat.lead] if role == "assistant" else prefix)
        template += "{{ " + content + " }}" + emit(chat.suffix[role])
    template += "{% else %}{{ raise_exception('This model has no role ' + message['role']) }}{% endif %}"
    ask = emit(chat.prefix["assistant"])
    return template + "{% endfor %}{% if add_generation_prompt %}" + ask + "{% endif %}"


def with_default_system(template: str, text: str) -> str:
    """`template`, after a statement that supplies a system message. An earlier such statement is replaced."""
    before = _NO_SYSTEM + "{% set messages = [{'role': 'system', 'content': "
    after = "}] + messages %}{% endif %}{{ '' }}"  # a newline straight after a block would be dropped
    earlier = "^" + re.escape(before) + r'"([^"\\]|\\.)*"' + re.escape(after)
    return before + _quote(text) + after + re.sub(earlier, "", template)


def _quote(text: str) -> str:
    """A string literal, with only the escapes that llama.cpp's Jinja knows too."""
    return '"' + text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})) + '"'


class _GenerationTag(jinja2.ext.Extension):
    """transformers' own tag, which only marks the answer."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@cache
def _compile(source: str) -> jinja2.Template:
    extensions = [jinja2.ext.loopcontrols, _GenerationTag]
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "extensions": extensions}
    return jinja2.sandbox.ImmutableSandboxedEnvironment(**options).from_string(source)


class Template:
    """Rendered as transformers renders it, in Jinja's sandbox. Whatever fails is a ValueError."""

    def __init__(self, source: str, controls: dict[int, str], config: dict[str, Any]) -> None:
        self._source, self._controls = source, controls
        self._names = {key: name for key, name in config.items() if key.endswith("_token") and name}

    def _render(self, messages: Sequence[Message], ask: bool = False) -> str:
        turns = [message._asdict() for message in messages]
        try:
            return _compile(self._source).render(
                self._names, messages=turns, add_generation_prompt=ask, tools=None, documents=None
            )
        except Exception as error:  # a stranger's template can raise anything
            raise ValueError(error) from error

    def check(self, chat: ChatFormat, messages: Sequence[Message]) -> None:
        ask = messages[-1].role == "user"
        ours = spell([part for part, _ in chat.parts(messages, ask)], self._controls)
        if ours != (theirs := self._render(messages, ask)):
            at = len(commonprefix([ours, theirs]))
            near = slice(max(0, at - 20), at + 20)
            raise ValueError(f"it writes {theirs[near]!r} in place of {ours[near]!r}")

    def chat_format(self, stop_ids: list[int]) -> ChatFormat:
        """Found by rendering made-up conversations. What each adds to the last is a prefix or a suffix."""
        render, ids = self._render, {piece: index for index, piece in self._controls.items()}
        control = re.compile("(" + "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) + ")")

        def parts(text: str) -> Parts:
            return [ids.get(part, part) for part in control.split(text) if part]

        def checked(chat: ChatFormat, opening: list[Message]) -> ChatFormat:
            for count in range(1, len(_TRIAL) + 1):
                self.check(chat, opening + _TRIAL[:count])
            return chat

        asked, prompt, answered = render([_USER]), render([_USER], True), render([_USER, _ANSWER])
        opening, _, after_user = asked.rpartition(_USER.content)
        lead, _, after_answer = answered.removeprefix(prompt).partition(_ANSWER.content)
        before_user = render([_USER, _ANSWER, _USER]).removeprefix(answered).partition(_USER.content)[0]
        ends = [part for part in parts(after_answer) if isinstance(part, int)]
        if not ends or control.search(lead):
            raise ValueError("an answer is not plain text followed by a control token")
        chat = ChatFormat(
            prefix={"user": parts(before_user), "assistant": parts(prompt.removeprefix(asked))},
            suffix={"user": parts(after_user), "assistant": parts(after_answer)},
            stop_ids=list(dict.fromkeys([ends[0], *stop_ids])),
            start=parts(opening.removesuffix(before_user)),
            lead=lead,
            trim=render([Message("user", f" {_USER.content} ")]) == asked,
        )
        checked(chat, [])
        with suppress(ValueError):  # some templates forbid a system message, or fold it into the user's
            before, _, after = render([_SYSTEM, _USER]).partition(_SYSTEM.content)
            after = after.removesuffix(before_user + _USER.content + after_user)
            prefix, suffix = {"system": parts(before)} | chat.prefix, {"system": parts(after)} | chat.suffix
            chat = checked(replace(chat, prefix=prefix, suffix=suffix), [Message("system", " be\nbrief ")])
        is_ours = write_template(chat, self._controls) == self._source
        return chat if is_ours else replace(chat, template=self._source)
