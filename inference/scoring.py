"""A model's losses on text, chats, pairs and questions, and the figures that eval.py makes of them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from cli import UserError
from corpus.pretraining import held_out_tokens
from inference.eval_data import EvalFile
from inference.generation import NOT_FINITE
from inference.questions import Question
from model import Llama, make_logits
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Context, Message
from training.devices import any_length_attention

_CHUNK = 512  # positions whose logits exist at once
_RECORDS = {"text": "documents", "chat": "conversations", "pair": "pairs", "choice": "questions"}


class Score(NamedTuple):
    file: EvalFile
    sums: Counter[str]  # over its records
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
            loss = F.cross_entropy(make_logits(model.lm_head(states)).float(), expected, reduction="sum")
            if not loss.isfinite():
                raise UserError(NOT_FINITE)
            total += loss.item()
    return total


def score_file(model: Llama, tokenizer: Tokenizer, file: EvalFile, advance: Callable[[int], object]) -> Score:
    """`advance` is told of the bytes that are done."""
    score = Score(file, Counter(records=len(file.records)), {})
    if file.kind == "held_out":  # as validation does in training: the documents end to end, with end tokens
        stream = held_out_tokens(file.path, tokenizer)
        ids = stream.read(0, len(stream)).tolist()
        documents = groupby(ids, tokenizer.controls.__contains__)
        text = "".join(tokenizer.decode(list(document)) for _, document in documents)
        score.sums.update(_sums(model, ids, [True] * len(ids), text))
    for record in file.records:
        if file.kind == "text":
            ids = [tokenizer.start_id, *tokenizer.encode(record)]
            score.sums.update(_sums(model, ids, [True] * len(ids), record))
        elif file.kind == "choice":
            _score_question(model, tokenizer, record, score)
        else:
            chosen, *others = (_chat_sums(model, tokenizer, messages) for messages in record)
            score.sums.update(chosen)
            for rejected in others:
                wins = chosen["loss"] / chosen["tokens"] < rejected["loss"] / rejected["tokens"]
                score.sums.update({"accuracy": wins, "chance": 0.5})
        advance(file.path.stat().st_size // len(file.records))
    return score


def _sums(model: Llama, ids: list[int], scored: list[bool], text: str) -> dict[str, float]:
    return {"loss": summed_loss(model, ids, scored), "tokens": sum(scored[1:]), "bytes": len(text.encode())}


def _chat_sums(model: Llama, tokenizer: Tokenizer, messages: list[Message]) -> dict[str, float]:
    answers = [m.content for m in messages if m.role == "assistant" and not isinstance(m, Context)]
    return _sums(model, *tokenizer.encode_chat(messages), "".join(answers))


def _score_question(model: Llama, tokenizer: Tokenizer, question: Question, score: Score) -> None:
    prompt = tokenizer.bos + tokenizer.encode(question.prompt)
    losses = []
    for choice in question.choices:
        # Encoded with its prompt: alone, a choice would gain some tokenizers' dummy space.
        ids = (tokenizer.bos + tokenizer.encode(f"{question.prompt} {choice}"))[len(prompt) :]
        losses.append(summed_loss(model, prompt + ids, [False] * len(prompt) + [True] * len(ids)))
    per_character = [loss / len(choice) for loss, choice in zip(losses, question.choices, strict=True)]
    score.sums.update({"chance": question.choices.count(question.answer) / len(losses)})
    for suffix, costs in (("", losses), ("_norm", per_character)):
        pick = costs.index(min(costs))
        score.picks.setdefault(f"picks{suffix}", []).append(pick)
        score.sums[f"accuracy{suffix}"] += question.choices[pick] == question.answer


def figures(scores: list[Score]) -> dict[str, Any]:
    """Pooled over files of one kind."""
    kind = scores[0].file.kind
    sums = {name: sum(score.sums[name] for score in scores) for name in scores[0].sums}
    count = sums["records"]
    found: dict[str, Any] = {"kind": kind} | ({_RECORDS[kind]: count} if count else {})
    for name in filter(sums.__contains__, ["accuracy", "accuracy_norm"]):
        found[name] = share = sums[name] / count
        found[f"{name}_stderr"] = math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
        found["chance"] = sums["chance"] / count
    if "loss" in sums:
        loss = sums["loss"] / sums["tokens"]
        found |= {"bytes": sums["bytes"], "tokens": sums["tokens"], "loss": loss}
        found["perplexity"] = math.exp(loss) if loss < 700 else None  # strict JSON has no infinity
        found["bits_per_byte"] = sums["loss"] / math.log(2) / sums["bytes"] if sums["bytes"] else None
    return found
