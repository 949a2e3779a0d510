"""Talk to a trained model, or let it continue a text."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from cli import UserError, launch, notice
from inference.generation import Generator, Sampling, continuation, fit_conversation, reply
from inference.opening import open_model
from inference.sampling import choose_sampling
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message


@dataclass(frozen=True)
class Settings(Sampling):
    """Talk to a trained model, one message a line. /clear forgets the conversation; Ctrl-C ends it.

    Sampling values in the model's generation_config.json take the place of the defaults below.
    """

    model: str | None = None
    """A run folder, a checkpoint or a Hugging Face name. Default: the newest finished run."""
    prompt: str | None = None
    """Answer this on standard output, then exit. With -, all of standard input is the message."""
    raw: bool = False
    """Continue the text, with no chat template. A model that is only pretrained always does."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps (Apple's GPU)."""
    system: str | None = None
    """A system message, which opens the conversation and is never dropped."""


def main(settings: Settings) -> None:
    _check_flags(settings)
    prompt = _piped_message() if settings.prompt == "-" else settings.prompt
    model, tokenizer = open_model(settings.model, settings.device)
    opening = _opening(settings.system, tokenizer)
    if not tokenizer.can_chat:
        notice("This model is only pretrained, so it continues your text.")
    raw = settings.raw or not tokenizer.can_chat
    generator = Generator(model, tokenizer.vocab_size, choose_sampling(settings, tokenizer))
    if prompt is None:
        _converse(generator, tokenizer, opening, raw)
    elif raw:
        _print(continuation(generator, tokenizer, prompt))
    else:
        _reply(generator, tokenizer, [*opening, Message("user", prompt)])


def _check_flags(settings: Settings) -> None:
    for flag, text in (("--prompt", settings.prompt), ("--system", settings.system)):
        if re.search("[\ud800-\udfff]", text or ""):  # how Python holds bytes that it could not decode
            raise UserError(f"{flag} must be UTF-8 text.")
    if settings.system and settings.raw:
        raise UserError("--system needs the chat template, so not --raw.")


def _piped_message() -> str:
    """Without what saving it as a file has added: a BOM, Windows' line ends, and the end of the last line."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError("--prompt -: standard input is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise UserError("--prompt -: standard input is empty. Pipe a message in.")
    return text.replace("\r\n", "\n").rstrip("\n")


def _opening(system: str | None, tokenizer: Tokenizer) -> list[Message]:
    """What a new conversation holds."""
    if not system:
        return []
    if not tokenizer.can_chat:
        raise UserError("this model is only pretrained. Leave --system out.")
    if "system" not in tokenizer.chat.prefix:
        raise UserError("this model has no system message in its chat format. Leave --system out.")
    return [Message("system", system)]


def _converse(generator: Generator, tokenizer: Tokenizer, opening: list[Message], raw: bool) -> None:
    history = opening
    for text in _typed_lines():
        if text.strip() == "/clear":
            history = opening
            notice("(The conversation is forgotten.)")
        elif raw:
            _print(continuation(generator, tokenizer, text))
        else:
            try:
                history = _reply(generator, tokenizer, [*history, Message("user", text)])
            except UserError as error:
                notice(f"error: {error}")  # the conversation so far is kept


def _reply(generator: Generator, tokenizer: Tokenizer, messages: list[Message]) -> list[Message]:
    """Print the next answer. Returns the conversation that the model still sees, with that answer."""
    messages = fit_conversation(tokenizer, messages, generator.context, generator.sampling.max_new_tokens)
    text = _print(reply(generator, tokenizer, messages))
    if generator.ids[-1] not in tokenizer.chat.stop_ids:
        cause = "--max_new_tokens" if len(generator.ids) < generator.context else "the end of the context"
        notice(f"(Cut off by {cause}.)")
    return [*messages, Message("assistant", text)]


def _print(chunks: Iterable[str]) -> str:
    text = ""
    for chunk in chunks:
        print(chunk, end="", flush=True)
        text += chunk
    print(flush=True)
    return text


def _typed_lines() -> Iterator[str]:
    terminal = sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):  # absent on Windows
            import readline  # noqa: F401  with it, backspace erases a whole Chinese character
        notice("Type a message and press Enter. /clear forgets the conversation; Ctrl-C ends the chat.")
    with suppress(EOFError):
        while True:
            line = input("> " if terminal else "")
            line = line.lstrip("\ufeff").rstrip("\r")  # a file from Windows may have a BOM, and CRLF
            if line.strip():
                yield line


if __name__ == "__main__":
    launch(main, Settings)
