"""Talk to a trained model, or let it continue a text."""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from cli import UserError, launch, notice
from inference.generation import Generator, Sampling, continuation, fit_conversation, reply
from inference.opening import open_folder
from tokenizer.chat_format import Message
from tokenizer.codec import Tokenizer
from training.devices import pick_device, pick_dtype
from training.locate import find_model


@dataclass
class Settings:
    """Talk to a trained model, one message a line. /clear forgets the conversation; Ctrl-C ends it."""

    model: str | None = None
    """A run folder, a checkpoint or a Hugging Face name. Default: the newest finished run."""
    prompt: str | None = None
    """Answer this on standard output, then exit."""
    raw: bool = False
    """Continue the text, with no chat template. A model that is only pretrained always does."""
    temperature: float = 0.7
    """0 always takes the likeliest token."""
    top_k: int = 50
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = 1.0
    """Draw from the likeliest tokens that together hold this probability."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that are already in the conversation become less likely."""
    max_new_tokens: int = 256
    """The longest answer."""
    seed: int | None = None
    """Makes the draws repeatable."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps (Apple's GPU)."""
    system: str | None = None
    """A system message, which opens the conversation and is never dropped."""


def main(settings: Settings) -> None:
    _check(settings)
    device = pick_device(settings.device)
    folder = find_model(settings.model)
    model, tokenizer = open_folder(folder, device, pick_dtype("auto", device))
    if not tokenizer.can_chat:
        if settings.system:
            raise UserError(f"{folder} is only pretrained, so it cannot chat. Leave --system out.")
        notice("This model is only pretrained, so it continues your text.")
    sampling = Sampling(settings.temperature, settings.top_k, settings.top_p, settings.repetition_penalty)
    generator = Generator(model, tokenizer.vocab_size, sampling, settings.seed)
    opening = [Message("system", settings.system)] if settings.system else []
    if opening and "system" not in tokenizer.chat.prefix:
        raise UserError(f"{folder}: its chat format has no system message. Leave --system out.")
    history = opening
    limit = settings.max_new_tokens
    for text in _typed_lines() if settings.prompt is None else [settings.prompt]:
        if settings.prompt is None and text.strip() == "/clear":
            history = opening
            notice("(The conversation is forgotten.)")
        elif settings.raw or not tokenizer.can_chat:
            _print(continuation(generator, tokenizer, text, limit))
        else:
            try:
                history = _reply(generator, tokenizer, [*history, Message("user", text)], limit)
            except UserError as error:
                if settings.prompt is not None:
                    raise
                notice(f"error: {error}")  # the conversation so far is kept


def _reply(generator: Generator, tokenizer: Tokenizer, messages: list[Message], limit: int) -> list[Message]:
    """Print the next answer. Returns the conversation that the model still sees, with that answer."""
    messages = fit_conversation(tokenizer, messages, generator.context, limit)
    text = _print(reply(generator, tokenizer, messages, limit))
    if generator.written[-1] not in tokenizer.chat.stop_ids:
        cause = "--max_new_tokens" if len(generator.written) == limit else "the end of the context"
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
            if (line := input("> " if terminal else "").lstrip("\ufeff").rstrip("\r")).strip():
                yield line


def _check(settings: Settings) -> None:
    if not 0 <= settings.temperature < math.inf:
        raise UserError("--temperature must be 0 or more.")
    if settings.top_k < 0:
        raise UserError("--top_k must be 0 or more.")
    if not 0 < settings.top_p <= 1:
        raise UserError("--top_p must be above 0 and at most 1.")
    if not 0 < settings.repetition_penalty < math.inf:
        raise UserError("--repetition_penalty must be above 0.")
    if settings.max_new_tokens < 1:
        raise UserError("--max_new_tokens must be 1 or more.")
    if abs(settings.seed or 0) >= 2**63:
        raise UserError("--seed must fit in 64 bits.")
    for flag, text in (("--prompt", settings.prompt), ("--system", settings.system)):
        if re.search("[\ud800-\udfff]", text or ""):
            raise UserError(f"{flag} must be UTF-8 text.")
    if settings.system and settings.raw:
        raise UserError("--system needs the chat template, so not --raw.")


if __name__ == "__main__":
    launch(main, Settings)
