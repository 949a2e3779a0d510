"""How llama.cpp and Ollama must chat with a model, to give it the ids that chat.py gives it."""

from tokenizer.base import Tokenizer
from tokenizer.chat_format import ChatFormat


def exported_format(tokenizer: Tokenizer) -> ChatFormat:
    """For a model that is only pretrained, the messages are one text to continue."""
    if tokenizer.can_chat:
        return tokenizer.chat
    return ChatFormat(
        prefix={"system": tokenizer.bos, "user": [], "assistant": []},
        suffix={"system": [], "user": [], "assistant": []},
        stop_ids=[tokenizer.eos_id],
        start=tokenizer.bos,
    )


def adds_space(tokenizer: Tokenizer) -> bool:
    """Whether a text gets SentencePiece's dummy space."""
    return tokenizer.decode(tokenizer.encode("a") * 2) == "a a"


def answers_are_spaced(tokenizer: Tokenizer) -> bool:
    """Whether llama.cpp shows a space before each answer, which a client then sends back."""
    return tokenizer.can_chat and (tokenizer.chat.lead == " " or adds_space(tokenizer))


def runtime_adds_bos(tokenizer: Tokenizer) -> bool:
    """llama.cpp would add it to chats too, so it must not where the chat format opens without one."""
    chat = exported_format(tokenizer)
    opening = chat.start + chat.prefix["user"]
    return tokenizer.add_bos and opening[:1] == [tokenizer.bos_id]
