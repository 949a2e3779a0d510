"""The objective's sums over held-out data, and a sample of what the model writes."""

from collections import Counter
from functools import partial

import torch

from cli import printable
from corpus.rows import IGNORE, Data, Rows
from model import KVCache
from training.batches import MicroBatches, to_device
from training.config import TrainState
from training.devices import any_length_attention, autocast
from training.distributed import all_reduce
from training.step import rehearsing, with_retries

_VALIDATION_TOKENS = 2**17  # of each source
_SAMPLE_TOKENS = 32


def validated_indices(rows: Rows, length: int) -> range:
    return range(min(len(rows), max(1, _VALIDATION_TOKENS // length)))


@torch.no_grad()
def evaluate_rows(state: TrainState, rows: Rows, indices: range) -> tuple[dict[str, float], int]:
    """The sums that the objective gives these sequences, over all ranks, and what to divide them by."""
    sums: Counter[str] = Counter()
    count = 0
    with rehearsing(state):
        for batch in MicroBatches(rows, indices, state.plan.batch_size):
            terms = state.objective.evaluate(state.model, to_device(batch, state.plan.device))
            sums.update({name: term.item() for name, term in terms.items()})
            count += batch.denominator
    count, *totals = all_reduce(torch.tensor([count, *sums.values()], dtype=torch.float64)).tolist()
    return dict(zip(sums, totals, strict=True)), int(count)


def validate(state: TrainState, sources: dict[str, Rows]) -> dict[str, float]:
    """`val_loss` and any other terms over all held-out sources and, if there are several, each one's loss."""
    totals: Counter[str] = Counter()
    total_count, by_source = 0, {}
    for name, rows in sources.items():
        indices = validated_indices(rows, state.config.recipe.max_seq_len)
        sums, count = with_retries(state, partial(evaluate_rows, state, rows, indices))
        if count:
            totals.update(sums)
            total_count += count
            by_source[f"val_loss/{name}"] = sums["loss"] / count
    losses = {f"val_{name}": total / total_count for name, total in totals.items()}
    return losses | by_source if len(by_source) > 1 else losses


@torch.no_grad()
def sample(state: TrainState, data: Data) -> str:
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
