"""The loss of tokens, choices and files, in nats, without ever holding a whole window's logits."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cli import UserError
from corpus.examples import encode_marked
from corpus.pretraining import held_out_tokens
from corpus.reader import Reader
from corpus.records import Context
from inference.questions import Question, read_questions
from model import Llama
from tokenizer.codec import Tokenizer
from training.devices import any_length_attention

__all__ = ["summed_loss"]
_CHUNK = 512  # positions whose logits exist at once


class Score(NamedTuple):
    sums: Counter[str]  # over a file's records
    picks: dict[str, list[int]]  # the choices that the model made


@torch.inference_mode()
def summed_loss(model: Llama, ids: Sequence[int], scored: Sequence[bool]) -> float:
    """Summed over the ids that `scored` marks, which the first cannot be.

    A text longer than the context is scored in windows that lie end to end, so each token counts once.
    A short last window reaches back for a full context, as lm-eval's does.
    """
    context = model.config.max_position_embeddings
    device = model.lm_head.weight.device
    total = 0.0
    first = next((index for index in range(1, len(ids)) if scored[index]), len(ids))
    for start in range(first, len(ids), context):
        end = min(start + context, len(ids))
        window = torch.tensor(ids[max(0, end - context - 1) : end], device=device)
        count = end - start  # the window's last positions are new, and any before them only context
        wanted = torch.tensor(scored[start:end], device=device)
        with any_length_attention():
            hidden = model.model(window[None, :-1])[0, -count:][wanted]  # (N, C)
        targets = window[-count:][wanted]  # (N,)
        for states, expected in zip(hidden.split(_CHUNK), targets.split(_CHUNK), strict=True):
            loss = F.cross_entropy(model.lm_head(states).float(), expected, reduction="sum")
            if not loss.isfinite():
                raise UserError(
                    "the model's output is not finite. Try --device cpu, or an earlier checkpoint."
                )
            total += loss.item()
    return total


def choice_losses(model: Llama, tokenizer: Tokenizer, question: Question) -> list[float]:
    """The loss of each choice's text after the question's prompt."""
    start = [tokenizer.start_id] if tokenizer.add_bos else []
    prompt = start + tokenizer.encode(question.prompt)
    losses = []
    for choice in question.choices:
        # Encoded with its prompt: alone, a choice would gain some tokenizers' dummy space.
        ids = (start + tokenizer.encode(f"{question.prompt} {choice}"))[len(prompt) :]
        losses.append(summed_loss(model, prompt + ids, [False] * len(prompt) + [True] * len(ids)))
    return losses


def score_file(
    model: Llama,
    tokenizer: Tokenizer,
    reader: Reader,
    path: Path,
    kind: str,
    advance: Callable[[int], object],
) -> Score:
    """`advance` is told of the bytes that are done."""
    score = Score(Counter(), {})
    if kind != "choice":
        reader.on_progress = advance
        for ids, scored, size in _sequences(
            tokenizer, reader, path, kind, model.config.max_position_embeddings
        ):
            loss = summed_loss(model, ids, scored)
            score.sums.update({"loss": loss, "tokens": sum(scored[1:]), "bytes": size, "records": 1})
        return score
    questions = list(read_questions(reader, path))
    for question in questions:
        losses = choice_losses(model, tokenizer, question)
        per_character = [loss / len(choice) for loss, choice in zip(losses, question.choices, strict=True)]
        score.sums.update({"chance": 1 / len(losses), "records": 1})
        for suffix, costs in (("", losses), ("_norm", per_character)):
            pick = costs.index(min(costs))
            score.picks.setdefault(f"picks{suffix}", []).append(pick)
            score.sums[f"accuracy{suffix}"] += pick == question.answer
        advance(path.stat().st_size // len(questions))
    return score


def _sequences(
    tokenizer: Tokenizer, reader: Reader, path: Path, kind: str, context: int
) -> Iterator[tuple[list[int], list[bool], int]]:
    """Token ids, which of them are scored, and the bytes of the text that is scored."""
    if kind == "text":
        for _, text in reader.documents(path):
            ids = [tokenizer.start_id, *tokenizer.encode(text)]
            yield ids, [True] * len(ids), len(text.encode())
    elif kind == "chat":
        for _, messages in reader.conversations(path):
            answers = [m.content for m in messages if m.role == "assistant" and not isinstance(m, Context)]
            yield *encode_marked(tokenizer, messages), len("".join(answers).encode())
    else:  # as validation does in training: the documents end to end, with their end tokens
        stream = held_out_tokens(path, tokenizer)
        block = 64 * context
        starts = range(0, len(stream), block)
        every_id = (token for start in starts for token in stream.read(start, start + block).tolist())
        documents = groupby(every_id, tokenizer.controls.__contains__)
        size = sum(len(tokenizer.decode(list(ids)).encode()) for _, ids in documents)
        for start in range(0, len(stream) - 1, block):
            ids = stream.read(start, start + block + 1).tolist()
            yield ids, [True] * len(ids), size if start == 0 else 0
