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
# Made-up messages, whose contents can be found in what a template renders.
_SYSTEM = Message("system", "Qsys")
_USER = Message("user", "Qask")
_ANSWER = Message("assistant", "Qsay")
_TRIAL = [Message(role, f" {n} 甲\nb \n") for n, role in enumerate(["user", "assistant"] * 3)]


def spell(parts: Parts, controls: dict[int, str]) -> str:
    return "".join(part if isinstance(part, str) else controls[part] for part in parts)


def write_template(chat: ChatFormat, controls: dict[int, str], spaced_answers: bool = False) -> str:
    """`spaced_answers` is for a runtime that keeps the space before an answer, and hands it back as text."""

    def emit(parts: Parts) -> str:
        text = spell(parts, controls)
        return "{{ " + _quote(text) + " }}" if text else ""

    template = ""
    if chat.start:
        template += _NO_SYSTEM + emit(chat.start) + "{% endif %}"
    template += "{% for message in messages %}" + _CONTENT
    for index, (role, prefix) in enumerate(chat.prefix.items()):
        if chat.trim:
            content = "content | trim"
        elif spaced_answers and role == "assistant":
            content = "content[1:] if content.startswith(' ') else content"
        else:
            content = "content"
        keyword = "elif" if index else "if"
        template += "{% " + keyword + " message['role'] == " + _quote(role) + " %}"
        template += emit([*prefix, chat.lead] if role == "assistant" else prefix)
        template += "{{ " + content + " }}" + emit(chat.suffix[role])
    template += "{% else %}{{ raise_exception('This model has no role ' + message['role']) }}{% endif %}"
    template += "{% endfor %}"
    template += "{% if add_generation_prompt %}" + emit(chat.prefix["assistant"]) + "{% endif %}"
    return template


def with_default_system(template: str, text: str) -> str:
    """`template`, after a statement that supplies a system message. An earlier such statement is replaced."""
    before = _NO_SYSTEM + "{% set messages = [{'role': 'system', 'content': "
    after = "}] + messages %}{% endif %}{{ '' }}"  # a newline straight after a block would be dropped
    earlier = "^" + re.escape(before) + r'"([^"\\]|\\.)*"' + re.escape(after)
    return before + _quote(text) + after + re.sub(earlier, "", template)


def _quote(text: str) -> str:
    """A string literal, with only the escapes that llama.cpp's Jinja knows too."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
    return '"' + text.translate(escapes) + '"'


class _GenerationTag(jinja2.ext.Extension):
    """transformers' own tag, which only marks the answer."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    return environment.from_string(source)


class Template:
    """Rendered as transformers renders it, in Jinja's sandbox. Whatever fails is a ValueError."""

    def __init__(self, source: str, controls: dict[int, str], config: dict[str, Any]) -> None:
        self._source = source
        self._controls = controls
        # Such as bos_token, which a template may use.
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
        """Raise unless `chat` writes this conversation as the template does."""
        ask = messages[-1].role == "user"
        parts = [part for part, _ in chat.parts(messages, ask)]
        ours = spell(parts, self._controls)
        theirs = self._render(messages, ask)
        if ours != theirs:
            at = len(commonprefix([ours, theirs]))
            near = slice(max(0, at - 20), at + 20)
            raise ValueError(f"it writes {theirs[near]!r} in place of {ours[near]!r}")

    def chat_format(self, stop_ids: list[int]) -> ChatFormat:
        """Found by rendering made-up conversations. What each adds to the last is a prefix or a suffix."""
        chat = self._without_system(stop_ids)
        self._check_trial(chat, opening=[])
        with suppress(ValueError):  # some templates forbid a system message, or fold it into the user's
            with_system = self._with_system(chat)
            self._check_trial(with_system, opening=[Message("system", " be\nbrief ")])
            chat = with_system
        is_ours = write_template(chat, self._controls) == self._source
        return chat if is_ours else replace(chat, template=self._source)

    def _without_system(self, stop_ids: list[int]) -> ChatFormat:
        asked = self._render([_USER])
        prompt = self._render([_USER], ask=True)
        answered = self._render([_USER, _ANSWER])
        asked_again = self._render([_USER, _ANSWER, _USER])
        asked_with_spaces = self._render([Message("user", f" {_USER.content} ")])

        opening, _, after_user = asked.rpartition(_USER.content)
        before_answer = prompt.removeprefix(asked)
        lead, _, after_answer = answered.removeprefix(prompt).partition(_ANSWER.content)
        before_user, _, _ = asked_again.removeprefix(answered).partition(_USER.content)
        end_ids = self._control_ids(after_answer)
        if not end_ids or self._control_ids(lead):
            raise ValueError("an answer is not plain text followed by a control token")
        return ChatFormat(
            prefix={"user": self._split(before_user), "assistant": self._split(before_answer)},
            suffix={"user": self._split(after_user), "assistant": self._split(after_answer)},
            stop_ids=list(dict.fromkeys([end_ids[0], *stop_ids])),
            start=self._split(opening.removesuffix(before_user)),
            lead=lead,
            trim=asked_with_spaces == asked,
        )

    def _with_system(self, chat: ChatFormat) -> ChatFormat:
        user_parts = [*chat.prefix["user"], _USER.content, *chat.suffix["user"]]
        before, _, after = self._render([_SYSTEM, _USER]).partition(_SYSTEM.content)
        after = after.removesuffix(spell(user_parts, self._controls))
        prefix = {"system": self._split(before)} | chat.prefix
        suffix = {"system": self._split(after)} | chat.suffix
        return replace(chat, prefix=prefix, suffix=suffix)

    def _check_trial(self, chat: ChatFormat, opening: list[Message]) -> None:
        for count in range(1, len(_TRIAL) + 1):
            self.check(chat, opening + _TRIAL[:count])

    def _split(self, text: str) -> Parts:
        """Into plain text and control ids: the reverse of `spell`."""
        ids = {piece: index for index, piece in self._controls.items()}
        longest_first = sorted(ids, key=len, reverse=True)
        control = "|".join(map(re.escape, longest_first))
        return [ids.get(part, part) for part in re.split(f"({control})", text) if part]

    def _control_ids(self, text: str) -> list[int]:
        return [part for part in self._split(text) if isinstance(part, int)]
