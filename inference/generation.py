"""Sampling over a KV cache that outlives each answer: tokens, a chat's reply, a text's continuation."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from os.path import commonprefix

import torch

from cli import Flags, UserError, flag, notice
from model import KVCache, Llama
from tokenizer.base import Tokenizer
from tokenizer.chat_format import Message
from training.cache_check import cache_agrees
from training.devices import any_length_attention

NOT_FINITE = "the model's output is not finite. Try --device cpu, or an earlier checkpoint."
_FIRST_CHECK = 512  # tokens, up to which the cache is checked before the first is generated


@dataclass(frozen=True, kw_only=True)
class Sampling(Flags):
    temperature: float = flag(default=0.7, least=0, most=10**9)
    """0 always takes the likeliest token."""
    top_k: int = flag(default=50, least=0, most=10**9)
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = flag(default=1.0, most=1)
    """Draw from the likeliest tokens that together hold this probability."""
    min_p: float = flag(default=0.0, least=0, most=1)
    """Leave out the tokens that have less than this share of the likeliest one's probability."""
    repetition_penalty: float = flag(default=1.0, most=10**9)
    """Above 1, tokens that are already in the conversation become less likely."""
    max_new_tokens: int = flag(default=256, most=10**9)
    """The longest answer."""
    seed: int | None = flag(least=1 - 2**63, most=2**63 - 1)
    """Makes the draws repeatable."""


class Generator:
    def __init__(self, model: Llama, vocab_size: int, sampling: Sampling) -> None:
        """`vocab_size` is the tokenizer's: a model may have more embeddings, which spell nothing."""
        weight = model.lm_head.weight
        self.context: int = model.config.max_position_embeddings
        self.sampling = sampling
        self._model = model
        self._vocab_size = vocab_size
        self._device = weight.device
        if weight.device.type == "cpu":  # one token's products are faster over matrices stored by column
            for matrix in model.parameters():
                if matrix.ndim == 2:
                    matrix.data = matrix.data.T.contiguous().T
        self._cache: KVCache | None = KVCache(model.config, self.context, weight.device, weight.dtype)
        self._checked_length = 0  # up to which the cache is known to give what model(x) does
        self.ids: list[int] = []  # the latest prompt and what followed; the cache holds the first of them
        self._random = torch.Generator(weight.device)
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)

    @torch.inference_mode()
    def generate(
        self, prompt: list[int], count: int, stop_ids: Collection[int], first_ids: Sequence[int] = ()
    ) -> Iterator[int]:
        """Up to `count` tokens, the stop id included. Past the context, the older half is forgotten.

        The first token is one of `first_ids`, if any are given.
        """
        prompt = prompt[-self.context :]
        if self._cache:  # a chat's earlier turns are still in it. The last token is run, for its logits.
            cached = self.ids[: self._cache.length]
            self._cache.length = len(commonprefix([cached, prompt[:-1]]))
        self.ids = prompt
        seen = torch.zeros(self._vocab_size, dtype=torch.bool, device=self._device)
        seen[prompt] = True
        for step in range(count):
            if len(self.ids) > self.context:
                self.ids = self.ids[-self.context // 2 :]
                if self._cache:
                    self._cache.length = 0
            logits = self._run_model()[0, -1, : self._vocab_size].float()
            if first_ids and step == 0:
                allowed = torch.tensor(first_ids, device=self._device)
                forbidden = torch.full_like(logits, -torch.inf)
                logits = forbidden.index_copy(0, allowed, logits[allowed])
            token = self._pick(logits, seen)
            seen[token] = True
            self.ids.append(token)
            yield token
            if token in stop_ids:
                return

    def _run_model(self) -> torch.Tensor:
        """Logits that end with those of the next token: over the cache, or else from the whole text."""
        if self._cache and len(self.ids) > self._checked_length:
            # Only a little ahead of the text: most never come near the end of a long context.
            self._checked_length = min(self.context, max(_FIRST_CHECK, 2 * len(self.ids)))
            if not cache_agrees(self._model.config, self._checked_length, self._model.step, self._device):
                self._give_up_the_cache("differs from model(x)")
        with any_length_attention():
            if self._cache:
                new = torch.tensor([self.ids[self._cache.length :]], device=self._device)
                try:
                    return self._model(new, cache=self._cache)  # (1, 1, V)
                except RuntimeError as error:  # as a fork may in 16 bits, which the check does not try
                    self._give_up_the_cache(f"raises {error!r:.200}")
            return self._model(torch.tensor([self.ids], device=self._device))

    def _give_up_the_cache(self, fault: str) -> None:
        self._cache = None
        notice(f"(The KV cache {fault}, so each token is computed from the whole text, which is slower.)")

    def _pick(self, logits: torch.Tensor, seen: torch.Tensor) -> int:
        sampling = self.sampling
        if (penalty := sampling.repetition_penalty) != 1:
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(seen, lowered, logits)
        best, token = logits.max(0)
        if not best.isfinite():
            raise UserError(NOT_FINITE)
        if sampling.temperature == 0:
            return int(token)
        if sampling.top_k or sampling.top_p < 1:
            count = min(sampling.top_k or len(logits), len(logits))
            logits, ids = logits.topk(count)  # likeliest first
        else:
            ids = torch.arange(len(logits), device=logits.device)
        odds = ((logits - best) / max(sampling.temperature, 1e-30)).softmax(0)  # smaller ones are 0 in fp32
        if sampling.top_p < 1:
            held_by_likelier = odds.cumsum(0)[:-1]
            odds[1:] *= held_by_likelier < sampling.top_p
        if sampling.min_p:
            odds *= odds >= sampling.min_p * odds.max()
        return int(ids[torch.multinomial(odds, 1, generator=self._random)])


def fit_conversation(tokenizer: Tokenizer, messages: list[Message], context: int, free: int) -> list[Message]:
    """Drops the oldest turns until `free` tokens, or a quarter of the context, are left for the answer."""
    system = messages[:1] if messages[0].role == "system" else []
    turns = messages[len(system) :]
    room = context - min(free, context // 4)
    while True:
        length = len(tokenizer.encode_chat(system + turns, ask=True)[0])
        if length <= room or len(turns) <= 1:
            break
        turns = turns[2:] or turns[-1:]  # the question always stays
    if length >= context:
        what = "this message, with --system," if system else "this message"
        raise UserError(f"{what} takes {length:,} tokens and the context holds {context:,}. Shorten it.")
    if dropped := len(messages) - len(system + turns):
        notice(f"(The context is full: dropped the oldest {dropped} messages.)")
    return system + turns


def reply(generator: Generator, tokenizer: Tokenizer, messages: list[Message]) -> Iterator[str]:
    """The next answer, as it is written. `messages` must fit the context."""
    prompt = tokenizer.encode_chat(messages, ask=True)[0]
    limit = min(generator.sampling.max_new_tokens, generator.context - len(prompt))
    tokens = generator.generate(prompt, limit, tokenizer.chat.stop_ids)
    for index, chunk in enumerate(tokenizer.decode_stream(tokens)):
        yield chunk if index else chunk.removeprefix(tokenizer.chat.lead)


def continuation(generator: Generator, tokenizer: Tokenizer, text: str) -> Iterator[str]:
    """What follows `text`, which may end in the middle of a token.

    So its last token is taken back, and the model writes one that starts with that text (token healing).
    """
    prompt = tokenizer.encode(text)
    if len(prompt) > generator.context:
        notice(f"(The model sees only the last {generator.context:,} of this text's {len(prompt):,} tokens.)")
    known = len(tokenizer.decode(prompt))  # characters
    first_ids = _tokens_that_start_like_the_last(tokenizer, prompt) if prompt else []
    limit = generator.sampling.max_new_tokens + bool(prompt)  # the token taken back is not a new one
    prompt = prompt[:-1]
    if tokenizer.add_bos or not prompt:
        prompt.insert(0, tokenizer.start_id)
    tokens = generator.generate(prompt, limit, [tokenizer.eos_id], first_ids)
    for chunk in tokenizer.decode_stream(chain(prompt, tokens)):
        yield chunk[known:]
        known = max(0, known - len(chunk))


def _tokens_that_start_like_the_last(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    # Decoded after the tokens before it, which may hold the first bytes of its character.
    *before, last = ids[-4:]
    ending = tokenizer.decode([*before, last])
    if ending.endswith("\ufffd"):  # any broken character would look the same
        return [last]
    tokens = (token for token in range(tokenizer.vocab_size) if token not in tokenizer.controls)
    alike = [token for token in tokens if tokenizer.decode([*before, token]).startswith(ending)]
    return alike or [last]
