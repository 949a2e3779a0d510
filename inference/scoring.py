"""A model's losses on text, chats, pairs and questions, and the figures that eval.py makes of them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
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
from tokenizer.chat_format import Message, is_trained
from training.devices import any_length_attention

_Sums = dict[str, float]  # what one record adds to its file's score
_CHUNK = 512  # positions whose logits exist at once
_RECORD_NAMES = {"text": "documents", "chat": "conversations", "pair": "pairs", "choice": "questions"}
_LARGEST_EXPONENT = 700  # math.exp overflows a little above it, and strict JSON has no infinity


class Score(NamedTuple):
    file: EvalFile
    sums: Counter[str]  # over its records
    picks: dict[str, list[int]]  # the choices that the model made


@torch.inference_mode()
def summed_loss(model: Llama, ids: Sequence[int], scored: Sequence[bool], window: int | None = None) -> float:
    """Summed over the ids that `scored` marks, which the first cannot be.

    A text longer than `window`, by default the model's context, is scored in windows that lie end to end,
    so each token counts once. A short last window reaches back to its full length, as lm-eval's does.
    """
    window = window or model.config.max_position_embeddings
    first = next((index for index in range(1, len(ids)) if scored[index]), len(ids))
    total = 0.0
    for start in range(first, len(ids), window):
        end = min(start + window, len(ids))
        begin = max(0, end - window - 1)  # one id more than the window: the last is only a target
        total += _window_loss(model, ids[begin:end], scored[start:end])
    return total


def _window_loss(model: Llama, ids: Sequence[int], scored: Sequence[bool]) -> float:
    """`scored` marks the last of `ids`. Any before them are only context."""
    device = model.lm_head.weight.device
    tokens = torch.tensor(ids, device=device)
    mask = torch.tensor(scored, device=device)
    with any_length_attention():
        # Through the whole model, as in training, since a fork may do more there than in `model.model`.
        hidden = model(tokens[None, :-1], loss=lambda states, _: states)[0]  # (T, C)
    hidden = hidden[-len(mask) :][mask]  # (N, C)
    targets = tokens[-len(mask) :][mask]  # (N,)
    total = 0.0
    for states, expected in zip(hidden.split(_CHUNK), targets.split(_CHUNK), strict=True):
        logits = make_logits(model.lm_head(states)).float()
        loss = F.cross_entropy(logits, expected, reduction="sum")
        if not loss.isfinite():
            raise UserError(NOT_FINITE)
        total += loss.item()
    return total


def score_file(
    model: Llama, tokenizer: Tokenizer, file: EvalFile, window: int | None, advance: Callable[[int], object]
) -> Score:
    """Questions get the model's whole context, and the rest `window`. `advance` is told of the bytes done."""
    score = Score(file, Counter(records=len(file.records)), {})
    if file.kind == "held_out":
        score.sums.update(_held_out_sums(model, tokenizer, file.path, window))
    for record in file.records:
        if file.kind == "text":
            sums = _text_sums(model, tokenizer, record, window)
        elif file.kind == "chat":
            sums = _chat_sums(model, tokenizer, record[0], window)
        elif file.kind == "pair":
            sums = _pair_sums(model, tokenizer, record, window)
        else:
            pick, pick_norm = _likeliest_choices(model, tokenizer, record)
            score.picks.setdefault("picks", []).append(pick)
            score.picks.setdefault("picks_norm", []).append(pick_norm)
            sums = _question_sums(record, pick, pick_norm)
        score.sums.update(sums)
        advance(file.path.stat().st_size // len(file.records))
    return score


def _held_out_sums(model: Llama, tokenizer: Tokenizer, folder: Path, window: int | None) -> _Sums:
    """As validation does in training: the documents end to end, with their end tokens."""
    stream = held_out_tokens(folder, tokenizer)
    ids = stream.read(0, len(stream)).tolist()
    # Decoded one by one, or each document but the first would keep some tokenizers' dummy space.
    documents = groupby(ids, key=lambda token: token in tokenizer.controls)
    text = "".join(tokenizer.decode(list(document)) for _, document in documents)
    return _sums(model, ids, [True] * len(ids), text, window)


def _text_sums(model: Llama, tokenizer: Tokenizer, text: str, window: int | None) -> _Sums:
    ids = [tokenizer.start_id, *tokenizer.encode(text)]
    return _sums(model, ids, [True] * len(ids), text, window)


def _chat_sums(model: Llama, tokenizer: Tokenizer, messages: list[Message], window: int | None) -> _Sums:
    ids, trained = tokenizer.encode_chat(messages)
    answers = [message.content for message in messages if is_trained(message)]
    return _sums(model, ids, trained, "".join(answers), window)


def _pair_sums(model: Llama, tokenizer: Tokenizer, pair: list[list[Message]], window: int | None) -> _Sums:
    """The chosen answer's, and whether it is likelier per token than the rejected one."""
    chosen = _chat_sums(model, tokenizer, pair[0], window)
    rejected = _chat_sums(model, tokenizer, pair[1], window)
    wins = chosen["loss"] / chosen["tokens"] < rejected["loss"] / rejected["tokens"]
    return chosen | {"accuracy": wins, "chance": 0.5}


def _sums(model: Llama, ids: list[int], scored: list[bool], text: str, window: int | None) -> _Sums:
    """`text` is what the scored ids spell."""
    return {
        "loss": summed_loss(model, ids, scored, window),
        "tokens": sum(scored[1:]),
        "bytes": len(text.encode()),
    }


def _likeliest_choices(model: Llama, tokenizer: Tokenizer, question: Question) -> tuple[int, int]:
    """The index of the likeliest choice, and of the likeliest per character."""
    prompt = tokenizer.bos + tokenizer.encode(question.prompt)
    losses = []
    per_character = []
    for choice in question.choices:
        # Encoded with its prompt: alone, a choice would gain some tokenizers' dummy space.
        whole = tokenizer.bos + tokenizer.encode(f"{question.prompt} {choice}")
        ending = whole[len(prompt) :]
        scored = [False] * len(prompt) + [True] * len(ending)
        loss = summed_loss(model, prompt + ending, scored)
        losses.append(loss)
        per_character.append(loss / len(choice))
    return losses.index(min(losses)), per_character.index(min(per_character))


def _question_sums(question: Question, pick: int, pick_norm: int) -> _Sums:
    """By the choices' texts, as two of them may be the same."""
    return {
        "chance": question.choices.count(question.answer) / len(question.choices),
        "accuracy": question.choices[pick] == question.answer,
        "accuracy_norm": question.choices[pick_norm] == question.answer,
    }


def figures(scores: list[Score]) -> dict[str, Any]:
    """Pooled over files of one kind."""
    kind = scores[0].file.kind
    sums: Counter[str] = Counter()
    for score in scores:
        sums.update(score.sums)
    count = sums["records"]
    found: dict[str, Any] = {"kind": kind}
    if count:  # a data folder has tokens, and no records
        found[_RECORD_NAMES[kind]] = count
    for name in ("accuracy", "accuracy_norm"):
        if name in sums:
            found[name] = sums[name] / count
            found[f"{name}_stderr"] = _standard_error(found[name], count)
            found["chance"] = sums["chance"] / count
    if "loss" in sums:
        loss = sums["loss"] / sums["tokens"]
        bits = sums["loss"] / math.log(2)
        found["bytes"] = sums["bytes"]
        found["tokens"] = sums["tokens"]
        found["loss"] = loss
        found["perplexity"] = math.exp(loss) if loss < _LARGEST_EXPONENT else None
        found["bits_per_byte"] = bits / sums["bytes"] if sums["bytes"] else None
    return found


def _standard_error(accuracy: float, count: int) -> float | None:
    if count == 1:
        return None
    return math.sqrt(accuracy * (1 - accuracy) / (count - 1))
