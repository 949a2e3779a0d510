"""Our step, through the code that the scripts run, beside the plain recipe, transformers and litgpt."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import interleaved, peak_bytes
from plain import PEERS, peer, tensors

from corpus.finetuning import load_finetuning
from corpus.rows import IGNORE, Row
from corpus.sample import SAMPLE_CHATS, prepare_sample
from inference.generation import Generator, Sampling
from model import PRESETS, ModelConfig
from tokenizer.codec import load_tokenizer
from training.batches import Loader
from training.devices import GIB, peak_flops, pick_device, pick_dtype
from training.learner import Blueprint, Plan, build_learner, reset
from training.recipe import Recipe
from training.step import flops_per_token, train_step

LENGTH = 512
DEVICE = pick_device()
DTYPE = pick_dtype("auto", DEVICE)


def ours(config, rows, count, optimizer, compile=False):
    """Returns the learner, and a function that makes its next update."""
    blueprint = Blueprint(config, Recipe(LENGTH, count, 1, optimizer, 3e-4))
    reset(learner := build_learner(blueprint, Plan(DEVICE, DTYPE, count, compile=compile)))
    loader, positions = Loader(rows, count, DEVICE), itertools.count(0, count)
    return learner, lambda: train_step(learner, loader, next(positions), 3e-4)


class RandomRows:
    def __init__(self, vocab):
        self.vocab = vocab

    def __getitem__(self, index):
        ids = np.random.default_rng(index).integers(0, self.vocab, LENGTH + 1)
        return Row(ids[:-1], ids[1:], None)


def pretraining(config, options):
    rows, count = RandomRows(config.vocab_size), options.rows
    batch = tensors([rows[index] for index in range(count)])
    builders = {
        name: lambda name=name: functools.partial(
            peer(name, config, DEVICE, DTYPE, options.compile)[1], *batch
        )
        for name in PEERS
        if name == "plain" or importlib.util.find_spec(name)
    }
    builders["ours, adamw"] = lambda: ours(config, rows, count, "adamw", options.compile)[1]
    learner, default = ours(config, rows, count, "muon", options.compile)
    jobs = {name: build() for name, build in builders.items()} | {"ours, muon": default}
    side = 8192 if DEVICE.type == "cuda" else 4 * config.hidden_size
    matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    times = interleaved(
        jobs | {"product": lambda: [matrix @ matrix for _ in range(4)]},
        options.repeats,
        2 if DEVICE.type == "cuda" else 1,
    )
    ceiling = 8 * side**3 / times.pop("product")[0]
    flops = flops_per_token(learner, count * LENGTH) * count * LENGTH
    mode = "compiled" if options.compile else "eager"
    print(
        f"pretraining, {mode}, {count} rows of {LENGTH}; matrix products reach {ceiling / 1e9:,.0f} GFLOP/s"
    )
    for name, (seconds, spread) in times.items():
        line = f"  {name:13} {count * LENGTH / seconds:9,.0f} tokens/s (spread {spread:3.0%})"
        line += f"  {times['plain'][0] / seconds:.2f}x plain  {flops / seconds / ceiling:.0%} of the ceiling"
        line += f"  step peak {peak_bytes(jobs[name], DEVICE) / GIB:.2f} GiB beyond weights and optimizer"
        print(
            line + (f"  mfu {flops / seconds / peak:.0%}" if (peak := peak_flops(DEVICE)) else ""), flush=True
        )


def conversations(row):
    """A packed row taken apart again."""
    edges = np.flatnonzero(row.positions == 0)[1:]
    parts = zip(np.split(row.inputs, edges), np.split(row.targets, edges), strict=True)
    return [(inputs, targets) for inputs, targets in parts if (targets != IGNORE).any()]


def padded(group, length):
    def pad(array, value):
        return np.pad(array, (0, length - len(array)), constant_values=value)

    return tensors([(pad(inputs, 0), pad(targets, IGNORE)) for inputs, targets in group])


def sft(config, options):
    tokenizer = load_tokenizer(options.tokenizer or prepare_sample())
    rows = load_finetuning(options.chats, tokenizer, LENGTH, 0, "utf-8", False).train
    chats = [chat for index in range(len(rows)) for chat in conversations(rows[index])]
    random.Random(0).shuffle(chats)
    # Time goes by shape, and shapes vary: so each is timed at its typical one over the whole set.
    groups = [chats[start : start + 16] for start in range(0, len(chats) - 15, 16)]
    longest = [max(len(inputs) for inputs, _ in group) for group in groups]
    mean = round(np.mean(longest))
    typical = min(zip(longest, groups, strict=True), key=lambda pair: abs(pair[0] - mean))
    update = peer("plain", config, DEVICE, DTYPE)[1]
    jobs = {
        "padded to 512": functools.partial(update, *padded(chats[: options.rows], LENGTH)),
        "padded to the longest of 16": functools.partial(update, *padded(typical[1], typical[0])),
        "ours, packed": ours(config, rows, options.rows, "adamw")[1],
    }
    per_update = dict(zip(jobs, (options.rows, 16, options.rows * len(chats) / len(rows)), strict=True))
    times = interleaved(jobs, options.repeats)
    print(f"sft, eager, AdamW: {len(chats):,} conversations in {len(rows):,} rows, longest of 16: {mean}")
    rates = {name: per_update[name] / seconds for name, (seconds, _) in times.items()}
    for name, rate in rates.items():
        print(
            f"  {name:28} {rate:8.2f} conversations/s (spread {times[name][1]:3.0%})",
            f" ours is {rates['ours, packed'] / rate:.2f}x",
        )


def generation(config, options):
    from transformers import AutoModelForCausalLM

    from training.weights import load_model, save_model

    prompt, count = list(range(10, 42)), 128
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), peer("plain", config, DEVICE, DTYPE)[0], load_tokenizer(prepare_sample()))
        model = load_model(Path(folder), DEVICE, DTYPE)
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
        theirs.generation_config.eos_token_id = None

        def our_answer():
            return list(
                Generator(model, config.vocab_size, Sampling(0, 0, 1, 1), 0).generate(prompt, count, [])
            )

        ids = torch.tensor([prompt], device=DEVICE)
        jobs = {
            "ours": our_answer,
            "transformers": lambda: theirs.generate(ids, max_new_tokens=count, do_sample=False),
        }
        times = interleaved(jobs, 2 * options.repeats - 1)
    print(f"generation, greedy, {count} tokens after {len(prompt)}")
    for name, (seconds, spread) in times.items():
        print(
            f"  {name:13} {count / seconds:8.1f} tokens/s (spread {spread:3.0%})",
            f" {times['transformers'][0] / seconds:.2f}x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["pretraining", "sft", "generation"])
    parser.add_argument("--preset", default="base" if DEVICE.type == "cuda" else "small")
    parser.add_argument("--vocab_size", type=int, default=64793)
    parser.add_argument("--rows", type=int, default=16 if DEVICE.type == "cuda" else 4)
    parser.add_argument("--repeats", type=int, default=9 if DEVICE.type == "cuda" else 3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--chats", nargs="+", default=[str(SAMPLE_CHATS)])
    parser.add_argument("--tokenizer", type=Path)
    options = parser.parse_args()
    config = ModelConfig(vocab_size=options.vocab_size, **PRESETS[options.preset])
    print(
        f"{options.preset}, vocabulary {options.vocab_size:,}, {DEVICE}, {DTYPE},",
        f"{torch.get_num_threads()} threads",
    )
    for part in options.parts:
        globals()[part](dataclasses.replace(config, max_position_embeddings=LENGTH), options)


if __name__ == "__main__":
    main()
