"""The sample of what the model writes, which the log shows at each validation."""

import torch

from cli import printable
from corpus.rows import IGNORE, Data
from model import KVCache
from training.devices import any_length_attention, autocast
from training.state import TrainState
from training.step import rehearsing

_SAMPLE_TOKENS = 32


@torch.no_grad()
def sample_text(state: TrainState, data: Data) -> str:
    """The start of a held-out text, or its prompt, and how the model goes on from there."""
    plan, tokenizer = state.plan, state.config.tokenizer
    row = next(iter(data.validation.values()), data.train)[0]
    masked = int((row.targets != IGNORE).argmax())  # all of the prompt but its last token; 0 in plain text
    given = masked + 1 if masked else 8
    prompt = row.inputs.ravel()[:given].tolist()
    written: list[int] = []
    cache = KVCache(state.config.shape, given + _SAMPLE_TOKENS, plan.device, plan.dtype)
    noise = torch.Generator().manual_seed(0)  # its own, so that training's random numbers are untouched
    try:
        with rehearsing(state), autocast(state.model), any_length_attention():
            for _ in range(_SAMPLE_TOKENS):  # never fewer: under FSDP all ranks must make the same passes
                new = torch.tensor([written[-1:] or prompt], device=plan.device)
                logits = state.model(new, cache=cache)
                best, ids = logits[0, -1, : tokenizer.vocab_size].float().nan_to_num().cpu().topk(40)
                odds = ((best - best[0]) / 0.7).softmax(0)
                written.append(int(ids[torch.multinomial(odds, 1, generator=noise)]))
    except Exception as error:  # a fork need not support the KV cache in order to train
        return f"none ({type(error).__name__}: {error})"
    stops = (tokenizer.eos_id, *tokenizer.chat.stop_ids)
    end = next((index for index, token in enumerate(written) if token in stops), None)
    text = "".join(tokenizer.decode_stream(written[:end], after=prompt))
    return printable(f"{tokenizer.decode(prompt).strip()[-60:]} -> {text}").replace("\n", "\\n")
