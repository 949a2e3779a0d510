"""A race to a validation loss: our defaults against nanochat and against AdamW.

The budget is what the rival's first size takes for 20 tokens a weight of its layers: in training FLOPs, which
carry over to any machine, or in seconds or tokens. The rival is run at each size and learning rate for that
budget, and its best loss is the goal. Ours is run at each size for shares of it. All decay their learning
rate, so only where a run ends counts, and our cost to the goal is interpolated between two runs. All read the
same sequences. Speeds are measured side by side beforehand, and a run's seconds are its tokens at that speed.
"""

import argparse
import functools
import itertools
import json
import math
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from measure import interleaved
from ours import Ours, default_config
from plain import nanochat, tensors

import data_process
from corpus.pretraining import load_pretraining
from corpus.rows import DATA_VERSION, IGNORE
from runtime.hardware import flops_per_token
from tokenizer.load import load_tokenizer
from training.devices import autocast, pick_device
from training.recipe import layer_parameters

DEVICE = pick_device()


class Contestant:
    """One trainer at one size, such as "96x3" for hidden size by layers."""

    def __init__(self, name, size, options):
        self.name, self.size, self.options = name, size, options
        tokenizer = load_tokenizer(options.data_dir)
        self.data = load_pretraining(
            [options.data_dir], (), tokenizer, options.length, options.seed, DATA_VERSION
        )
        dim, layers = map(int, size.split("x"))
        flags = {"dim": dim, "n_layers": layers, "n_heads": dim // options.head_dim, "tie_embeddings": "off"}
        self.shape = default_config("tiny", tokenizer.vocab_size, options.length, **flags)
        self.seconds = math.nan  # of an update, once it has been timed
        self.losses = {}  # of the runs so far

    def cost(self, unit):
        """Of an update."""
        tokens = self.options.rows * self.options.length
        shape = self.shape
        if self.name == "nanochat":  # two matrices of 4 times the hidden size, in place of SwiGLU's three
            shape = replace(shape, intermediate_size=8 * shape.hidden_size / 3)
        flops = tokens * flops_per_token(shape, self.options.length)
        return {"flops": flops, "seconds": self.seconds, "tokens": tokens}[unit]

    def start(self, steps, scale=1.0):
        """A new model, and a function that makes its next update. `scale` multiplies its learning rates."""
        options, rows = self.options, self.data.train
        if self.name == "nanochat":
            torch.manual_seed(options.seed)
            model, update = nanochat(options.nanochat, self.shape, DEVICE, not options.eager, steps, scale)
            batches = (range(step * options.rows, (step + 1) * options.rows) for step in range(steps))
            return model, lambda: update(*tensors([rows[index] for index in next(batches)]))
        flags = {"max_steps": steps, "total_batch_size": options.rows, "batch_size": options.rows}
        flags |= {"seed": options.seed, "compile": "off" if options.eager else "on"}
        run = Ours(self.shape, rows, optimizer="adamw" if self.name == "AdamW" else "muon", **flags)
        run.lr_cut = scale
        return run.model, run

    def race(self, budget, unit, scale=1.0):
        steps = round(budget / self.cost(unit))
        if (steps, scale) in self.losses:  # the same run, under another unit
            return self.losses[steps, scale]
        model, update = self.start(steps, scale)
        for _ in range(steps):
            update()
        loss = self.losses[steps, scale] = self.validate(model)
        parameters = sum(weight.numel() for weight in model.parameters())
        tokens, flops, seconds = (steps * self.cost(unit) for unit in ("tokens", "flops", "seconds"))
        work = f"{tokens:,} tokens, {flops:.3g} FLOPs, {seconds:.1f} s; {parameters:,} parameters"
        print(f"{self.name} {self.size}, learning rates x{scale:g}: {loss:.4f} after {work}", flush=True)
        return loss

    @torch.no_grad()
    def validate(self, model):
        (rows,) = self.data.validation.values()
        inputs, targets = (part.to(DEVICE) for part in tensors([rows[n] for n in range(min(len(rows), 512))]))
        with torch.compiler.set_stance("force_eager"), autocast(model):
            total = sum(
                F.cross_entropy(
                    model(x).flatten(0, 1).float(), y.flatten(), ignore_index=IGNORE, reduction="sum"
                )
                for x, y in zip(inputs.split(8), targets.split(8), strict=True)
            )
        return total.item() / (targets != IGNORE).sum().item()


def python_source(folder, megabytes, vocab_size):
    """Any machine has this text: that of Python's library and the installed packages."""
    roots, size = {Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parents[1]}, 0
    with (folder / "text.jsonl").open("w", encoding="utf-8") as file:
        for source in sorted(path for root in roots for path in root.rglob("*.py") if path.is_file()):
            if size < megabytes * 1e6:
                size += file.write(json.dumps({"text": source.read_text("utf-8", "replace")[:20_000]}) + "\n")
    data_process.main(
        data_process.Settings((str(folder / "text.jsonl"),), out_dir=folder / "tokens", vocab_size=vocab_size)
    )
    return folder / "tokens"


def main(options):
    torch._dynamo.config.recompile_limit = 64  # each size is another compilation of the same code
    names = ["nanochat"] * bool(options.nanochat) + ["AdamW"] * bool(options.adamw)
    rivals = {name: [Contestant(name, size, options) for size in options.sizes] for name in names}
    ours = [Contestant("ours", size, options) for size in options.our_sizes or options.sizes]
    everyone = [*itertools.chain(*rivals.values()), *ours]
    jobs = {one: one.start(10_000)[1] for one in everyone}
    for one, (seconds, spread) in interleaved(jobs, repeats=30, warm_up=3).items():
        one.seconds = seconds
        print(
            f"{one.name} {one.size}: {one.cost('tokens') / seconds:,.0f} tokens/s (spread {spread:.0%})",
            flush=True,
        )
    del jobs

    first = everyone[0]
    updates = round((options.tokens or 20 * layer_parameters(first.shape)) / first.cost("tokens"))
    shares = sorted(options.shares)
    for unit in options.equal:
        print(f"at equal {unit}:", flush=True)
        budget = updates * first.cost(unit)
        losses = [min(one.race(share * budget, unit) for one in ours) for share in shares]
        for name, contestants in rivals.items():
            scales = options.scales if name == "nanochat" else options.adamw
            goal = min(one.race(budget, unit, scale) for one in contestants for scale in scales)
            share = math.exp(np.interp(-goal, -np.array(losses), np.log(shares)))
            bound = "over " if goal > losses[0] else "under " if goal < losses[-1] else ""
            print(f"to {name}'s {goal:.4f}, ours is sooner by {bound}{1 / share:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    numbers = functools.partial(parser.add_argument, type=float, nargs="*")
    parser.add_argument("data_dir", type=Path, nargs="?", help="Python's own source if left out")
    parser.add_argument("--nanochat", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("--sizes", nargs="+", default=["96x3", "128x3"], help="hidden size x layers")
    parser.add_argument("--our_sizes", nargs="+", help="where they are not the rivals'")
    parser.add_argument("--equal", nargs="+", choices=["flops", "seconds", "tokens"], default=["seconds"])
    numbers("--scales", default=[0.5, 1.0, 2.0], help="of nanochat's learning rates")
    numbers("--adamw", default=[], help="scales of AdamW's learning rate, to race that too")
    numbers("--shares", default=[0.65, 1.0], help="of the budget, for ours")
    parser.add_argument("--tokens", type=float, help="for the budget, in place of 20 a weight")
    for name, default in {"rows": 16, "length": 256, "head_dim": 32, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--source", type=float, nargs=2, default=[200, 8192], help="its MB and vocabulary")
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.data_dir = options.data_dir or python_source(
            Path(scratch), options.source[0], int(options.source[1])
        )
        main(options)
