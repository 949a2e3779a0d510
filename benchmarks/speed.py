"""Our step, through the code that the scripts run, beside the plain recipe and other trainers."""

import argparse
import functools
import gc
import importlib.util
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import interleaved, peak_bytes
from ours import Ours, RandomRows, default_config
from plain import nanochat, peer, tensors

from corpus.finetuning import load_finetuning
from corpus.rows import IGNORE
from corpus.sample import SAMPLE_CHATS, prepare_sample
from inference.generation import Generator, Sampling
from inference.opening import load_model
from model import HAS_VARLEN, ModelConfig
from runtime.hardware import flops_per_token, target_hardware
from saved_models.weights import save_model
from tokenizer.load import load_tokenizer
from training.devices import GIB, pick_device, pick_dtype
from training.settings import TrainSettings

DEVICE = pick_device()
DTYPE = pick_dtype("auto", DEVICE)


def ours(config, rows, options, compile=False, plan=None, **flags):
    sizes = {"total_batch_size": options.rows, "batch_size": math.ceil(options.rows / options.passes)}
    return Ours(config, rows, plan, compile="on" if compile else "off", **sizes, **flags)


def fitted(model, update, batch, passes):
    """A peer's update, in more passes if it does not fit in memory. Ours finds that out by itself."""
    while DEVICE.type == "cuda" and passes < len(batch[0]):
        try:
            update(*batch, passes=passes)
            update(*batch, passes=passes)  # beside the optimizer's state, which the first has made
            break
        except torch.OutOfMemoryError:
            passes *= 2
            model.zero_grad()
    return functools.partial(update, *batch, passes=passes)


def release():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def race(title, builders, config, options):
    """On a CPU the contestants take turns. A GPU is steadier and smaller, so it holds one at a time."""
    on_gpu = DEVICE.type == "cuda"
    side = 8192 if on_gpu else 4 * config.hidden_size  # of the matrices that measure the ceiling
    tokens = options.rows * options.length

    def product():
        matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
        return lambda: [matrix @ matrix for _ in range(4)]

    builders = builders | {"product": product}
    heats = [[name] for name in builders] if on_gpu else [list(builders)]
    times = {}
    peaks = {}
    for names in heats:
        jobs = {name: builders[name]() for name in names}
        times |= interleaved(jobs, options.repeats, 3 if on_gpu else 1)
        peaks |= {name: peak_bytes(job, DEVICE) for name, job in jobs.items()}
        del jobs
        release()
    ceiling = 8 * side**3 / times.pop("product")[0]
    flops = flops_per_token(config, options.length) * tokens
    hardware = target_hardware(TrainSettings())
    first = next(iter(times))
    print(f"{title}, {options.rows} x {options.length}; matrix products reach {ceiling / 1e9:,.0f} GFLOP/s")
    for name, (seconds, spread) in times.items():
        line = f"  {name:16} {tokens / seconds:9,.0f} tokens/s (spread {spread:3.0%})"
        line += f"  {times[first][0] / seconds:.2f}x {first}  {flops / seconds / ceiling:.0%} of the ceiling"
        line += f"  step peak {peaks[name] / GIB:.2f} GiB beyond weights and optimizer"
        if hardware.gpu:
            line += f"  utilisation (MFU) {flops / seconds / hardware.peak_flops():.0%}"
        print(line, flush=True)


def rivals(config, options, names, compile):
    rows = RandomRows(config.vocab_size, options.length)
    batch = tensors([rows[index] for index in range(options.rows)])

    def build(name):
        if name == "nanochat":
            return fitted(*nanochat(options.nanochat, config, DEVICE, compile), batch, options.passes)
        return fitted(*peer(name, config, DEVICE, DTYPE, compile), batch, options.passes)

    if options.nanochat:
        names = [*names, "nanochat"]
    return {name: functools.partial(build, name) for name in names}


def pretraining(config, options):
    """Like against like: all eager, or all compiled."""
    rows = RandomRows(config.vocab_size, options.length)
    builders = rivals(config, options, ["plain", *options.peers], options.compile)
    for name in ("adamw", "muon"):
        builders[f"ours, {name}"] = functools.partial(
            ours, config, rows, options, options.compile, optimizer=name
        )
    race(f"pretraining, {'compiled' if options.compile else 'eager'}", builders, config, options)


def defaults(config, options):
    """All compiled on a GPU, with --int8 too where torchao is installed."""
    compile = DEVICE.type == "cuda"
    rows = RandomRows(config.vocab_size, options.length)
    builders = rivals(config, options, ["plain"], compile)
    builders["ours"] = functools.partial(ours, config, rows, options, compile)
    if importlib.util.find_spec("torchao") and torch.float16 != DTYPE:
        builders["ours, --int8"] = functools.partial(ours, config, rows, options, compile, int8=True)
    race("pretraining, defaults", builders, config, options)


def packed(config, options):
    """Packed SFT through the mask, and through varlen_attn where it runs. A GPU takes SmolLM2's shape."""
    on_gpu = DEVICE.type == "cuda"
    if on_gpu:
        config = ModelConfig(49152, 576, 1536, 30, 9, 3, 2048, True)
        options = argparse.Namespace(**vars(options) | {"length": 2048, "rows": 16, "passes": 4})
    rows = RandomRows(config.vocab_size, options.length, packed=True)
    builders = {"mask": functools.partial(ours, config, rows, options, on_gpu, {"varlen": False})}
    if HAS_VARLEN and target_hardware(TrainSettings()).runs_flash(config.head_dim):
        builders["varlen_attn"] = functools.partial(ours, config, rows, options, on_gpu)
    race("packed SFT", builders, config, options)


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
    rows = load_finetuning(options.chats, tokenizer, options.length, 0, "utf-8", False).train
    chats = [chat for index in range(len(rows)) for chat in conversations(rows[index])]
    random.Random(0).shuffle(chats)
    # Time goes by shape, and shapes vary: so each is timed at its typical one over the whole set.
    groups = [chats[start : start + 16] for start in range(0, len(chats) - 15, 16)]
    longest = [max(len(inputs) for inputs, _ in group) for group in groups]
    mean = round(np.mean(longest))
    typical = np.abs(np.array(longest) - mean).argmin()
    update = peer("plain", config, DEVICE, DTYPE)[1]
    jobs = {
        f"padded to {options.length}": functools.partial(
            update, *padded(chats[: options.rows], options.length)
        ),
        "padded to the longest of 16": functools.partial(update, *padded(groups[typical], longest[typical])),
        "ours, packed": ours(config, rows, options, optimizer="adamw"),
    }
    when_packed = options.rows * len(chats) / len(rows)
    per_update = dict(zip(jobs, (options.rows, 16, when_packed), strict=True))  # conversations
    times = interleaved(jobs, options.repeats)
    print(f"sft, eager, AdamW: {len(chats):,} conversations in {len(rows):,} rows, longest of 16: {mean}")
    rates = {name: per_update[name] / seconds for name, (seconds, _) in times.items()}
    for name, rate in rates.items():
        print(
            f"  {name:28} {rate:8.2f} conversations/s (spread {times[name][1]:3.0%})",
            f" ours is {rates['ours, packed'] / rate:.2f}x",
        )


def generation(config, options):
    prompt = list(range(10, 42))
    count = 128
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), peer("plain", config, DEVICE, DTYPE)[0], load_tokenizer(prepare_sample()))
        model = load_model(Path(folder), DEVICE, DTYPE)

        def our_answer():
            return list(
                Generator(model, config.vocab_size, Sampling(temperature=0)).generate(prompt, count, [])
            )

        jobs = {"ours": our_answer}
        if "transformers" in options.peers:
            from transformers import AutoModelForCausalLM

            theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
            theirs.generation_config.eos_token_id = None
            ids = torch.tensor([prompt], device=DEVICE)
            jobs["transformers"] = lambda: theirs.generate(ids, max_new_tokens=count, do_sample=False)
        times = interleaved(jobs, 2 * options.repeats - 1)
    print(f"generation, greedy, {count} tokens after {len(prompt)}")
    for name, (seconds, spread) in times.items():
        ratio = f"  {times['transformers'][0] / seconds:.2f}x" if "transformers" in times else ""
        print(f"  {name:13} {count / seconds:8.1f} tokens/s (spread {spread:3.0%}){ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="+", choices=["pretraining", "defaults", "packed", "sft", "generation"]
    )
    parser.add_argument("--preset", default="base" if DEVICE.type == "cuda" else "small")
    parser.add_argument("--vocab_size", type=int, default=64793)
    parser.add_argument("--rows", type=int, default=32 if DEVICE.type == "cuda" else 4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--passes", type=int, default=1, help="of gradient accumulation")
    parser.add_argument("--repeats", type=int, default=5 if DEVICE.type == "cuda" else 3)
    parser.add_argument("--compile", action="store_true")
    installed = [name for name in ("transformers", "litgpt") if importlib.util.find_spec(name)]
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed)
    parser.add_argument("--nanochat", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("--chats", nargs="+", default=[str(SAMPLE_CHATS)])
    parser.add_argument("--tokenizer", type=Path)
    options = parser.parse_args()
    config = default_config(options.preset, options.vocab_size, options.length)
    print(
        f"{options.preset}, vocabulary {options.vocab_size:,}, {DEVICE}, {DTYPE},",
        f"{torch.get_num_threads()} threads",
    )
    for part in options.parts:
        globals()[part](config, options)


if __name__ == "__main__":
    main()
