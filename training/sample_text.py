"""The sample of what the model writes, which the log shows at each validation."""

import torch

from cli import printable
from corpus.rows import IGNORE, Data
from model import KVCache
from training.cache_check import cache_agrees
from training.devices import any_length_attention, autocast
from training.state import TrainState
from training.step import rehearsing

_SAMPLE_TOKENS = 32
_TOP_K = 40
_TEMPERATURE = 0.7


@torch.no_grad()
def sample_text(state: TrainState, data: Data) -> str:
    """The start of a held-out text, or its prompt, and how the model goes on from there."""
    tokenizer = state.config.tokenizer
    row = next(iter(data.validation.values()), data.train)[0]
    masked = int((row.targets != IGNORE).argmax())  # all of the prompt but its last token; 0 in plain text
    prompt_length = masked + 1 if masked else 8
    prompt = row.inputs.ravel()[:prompt_length].tolist()
    try:
        with rehearsing(state), autocast(state.model), any_length_attention():
            written = _write(state, prompt)
    except Exception as error:  # a sample is not worth a run: a fork may take only some lengths
        return f"none ({type(error).__name__}: {error})"
    stops = (tokenizer.eos_id, *tokenizer.chat.stop_ids)
    end = next((index for index, token in enumerate(written) if token in stops), None)
    text = "".join(tokenizer.decode_stream(written[:end], after=prompt))
    return printable(f"{tokenizer.decode(prompt).strip()[-60:]} -> {text}").replace("\n", "\\n")


def _write(state: TrainState, prompt: list[int]) -> list[int]:
    model = state.model
    device = state.plan.device
    capacity = len(prompt) + _SAMPLE_TOKENS
    cache = None
    if cache_agrees(model.config, capacity, model.step):
        cache = KVCache(model.config, capacity, device, state.plan.dtype)
    noise = torch.Generator().manual_seed(0)  # its own, so that training's random numbers are untouched
    ids = list(prompt)
    for _ in range(_SAMPLE_TOKENS):  # never fewer: under FSDP all ranks must make the same passes
        new = ids[cache.length :] if cache else ids
        logits = model(torch.tensor([new], device=device), cache=cache)
        logits = logits[0, -1, : state.config.tokenizer.vocab_size]
        best, tokens = logits.float().nan_to_num().cpu().topk(_TOP_K)
        odds = ((best - best[0]) / _TEMPERATURE).softmax(0)
        ids.append(int(tokens[torch.multinomial(odds, 1, generator=noise)]))
    return ids[len(prompt) :]
