"""Small model folders for the tests of chat.py, eval.py and export.py, made without a trainer."""

from pathlib import Path

import torch
from scripts import call
from torch.nn.utils.rnn import pad_sequence
from toy_tokenizers import make_tokenizer

from model import Llama, ModelConfig
from saved_models.weights import save_model
from tokenizer.chat_format import Message

QUESTIONS = ["你好 🦙", "hello the llama"]
ANSWERS = ["𠮷野家\n世界", "other models"]


def random_model(vocab_size, context=160, kv_heads=2, tied=True, width=64):
    """Weights large enough that attention, and so the rotary layout, moves the logits."""
    torch.manual_seed(0)
    model = Llama(ModelConfig(vocab_size, width, 96, 2, 4, kv_heads, context, tied))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, *((1, 0.1) if weight.ndim == 1 else (0, 0.15)))
    return model.eval()


def save_taught_model(tokenizer, folder, chats=None, steps=40, spare_rows=4):
    """Learns `chats`, by default QUESTIONS and ANSWERS in turn. Only the rows in play are trained: quick."""
    turns = [
        Message(*m)
        for pair in zip(QUESTIONS, ANSWERS, strict=True)
        for m in zip(["user", "assistant"], pair, strict=True)
    ]
    rows = [list(map(torch.tensor, tokenizer.encode_chat(each))) for each in chats or [turns]]
    ids, trained = (pad_sequence(column, batch_first=True) for column in zip(*rows, strict=True))
    used, ids = ids.unique(return_inverse=True)
    model = random_model(len(used))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids[:, :-1])[trained[:, 1:]], ids[trained]).backward()
        optimizer.step()
    whole = random_model(tokenizer.vocab_size + spare_rows)
    embedding = (whole.lm_head.weight.detach() / 10).index_copy(0, used, model.lm_head.weight.detach())
    whole.load_state_dict(
        model.state_dict() | {"lm_head.weight": embedding, "model.embed_tokens.weight": embedding}
    )
    save_model(Path(folder), whole, tokenizer)


def save_random_model(context=160):
    tokenizer = make_tokenizer("ours")
    model = random_model(tokenizer.vocab_size, context)
    save_model(Path("model"), model, tokenizer)
    return model, tokenizer


def export(*flags, model="model"):
    call("export", "--model", model, *flags)
