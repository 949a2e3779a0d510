"""Wall time to a validation loss: pretrain.py's defaults against the plain recipe, at each of several rates.

Both sides decay their rate to the end of a run, so only where a run ends counts. Ours is run at several
lengths, and its time to a loss is that of the shortest run that ends at or below it. Times cover the updates,
data loading included, and leave out start-up and validation on both sides.
"""

import argparse
import math
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from measure import ROOT  # noqa: F401  puts the checkout on the path
from plain import peer, tensors
from sweep import trial

import pretrain
from corpus.pretraining import load_pretraining
from corpus.rows import IGNORE
from model import PRESETS, ModelConfig
from training.devices import pick_device, pick_dtype

LENGTH = 256


@torch.no_grad()
def validation_loss(model, rows, device):
    total = count = 0
    for index in range(min(len(rows), 2**17 // LENGTH)):  # the rows that pretrain.py scores
        inputs, targets = (part.to(device) for part in tensors([rows[index]]))
        total += F.cross_entropy(model(inputs)[0], targets[0], ignore_index=IGNORE, reduction="sum").item()
        count += (targets != IGNORE).sum().item()
    return total / count


def plain_run(options, rate):
    """Warm-up over 5% of the run, then a cosine down to a tenth."""
    data, tokenizer = load_pretraining([options.data_dir], None, None, LENGTH, options.seed)
    torch.manual_seed(options.seed)
    device, steps, count = pick_device(), options.steps, options.rows
    config = ModelConfig(vocab_size=tokenizer.vocab_size, **PRESETS["tiny"])
    model, update = peer("plain", config, device, pick_dtype(options.dtype, device))
    seconds, points, warm_up = 0.0, [], steps // 20
    for step in range(steps):
        start = time.perf_counter()
        cosine = 0.55 + 0.45 * math.cos(math.pi * max(0, step - warm_up) / (steps - warm_up))
        batch = tensors([data.train[step * count + row] for row in range(count)])
        update(*batch, rate * min((step + 1) / warm_up, cosine))
        seconds += time.perf_counter() - start
        if (step + 1) % (steps // 4) == 0:
            points.append((seconds, validation_loss(model, *data.validation.values(), device)))
    return points


def our_run(options, share):
    """With no flag but the amount of text: `share` of what the plain recipe reads."""
    rows = len(load_pretraining([options.data_dir], None, None, LENGTH, 0)[0].train)
    seconds, step = [], pretrain.train_step

    def timed(*args):
        start = time.perf_counter()
        result = step(*args)
        seconds.append(time.perf_counter() - start)
        return result

    epochs = share * options.steps * options.rows / rows
    flags = f"--epochs {epochs} --seed {options.seed} --dtype {options.dtype}"
    with mock.patch.object(pretrain, "train_step", timed):
        loss = trial(f"pretrain --data_dir {options.data_dir} --preset tiny {flags}")[-1]["val_loss"]
    return sum(seconds), loss


def draw(plain, ours, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axis = figure.subplots()
    for rate, points in plain.items():
        axis.plot(*zip(*points, strict=True), ".-", label=f"plain recipe, AdamW at {rate:g}")
    axis.plot(*zip(*ours, strict=True), "k*", markersize=11, label="ours, the end of one run each")
    axis.set(xlabel="seconds of training", ylabel="validation loss", xlim=(0, None))
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 1e-3, 2e-3, 4e-3])
    parser.add_argument("--shares", type=float, nargs="*", default=[0.06, 0.09, 0.12, 0.2, 0.27, 0.35])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    ours, plain = [], {}
    for share in options.shares:
        ours.append(our_run(options, share))
        print(f"ours, {share:g} of the text: {ours[-1][1]:.4f} in {ours[-1][0]:.1f} s", flush=True)
    for rate in options.rates:
        plain[rate] = plain_run(options, rate)
        seconds, loss = plain[rate][-1]
        reached = [our_seconds for our_seconds, our_loss in ours if our_loss <= loss]
        verdict = (
            f"ours gets there {seconds / min(reached):.2f}x sooner" if reached else "no run of ours got there"
        )
        print(f"plain at {rate:g}: {loss:.4f} in {seconds:.1f} s; {verdict}", flush=True)
    if options.plot:
        draw(plain, ours, options.plot)


if __name__ == "__main__":
    main()
