"""The default step, compiled and in mixed precision, against full logits in fp32. Fails if they differ."""

import argparse
import gc
import re
import sys
import time
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from measure import ROOT  # noqa: F401  puts the checkout on the path
from ours import Ours, RandomRows, default_config

from corpus.rows import IGNORE
from runtime.fast_paths import check_fast_paths
from training.devices import pick_device, pick_dtype
from training.step import accumulate_gradients

DEVICE = pick_device()
DTYPE = pick_dtype("auto", DEVICE)
COUNT = 5  # sequences, so that the loss has a whole chunk and a partial one


def gradients(model, scale=1.0):
    found = {name: weight.grad.cpu() / scale for name, weight in model.named_parameters()}
    model.zero_grad()
    return found


def plain_gradients(run, rows, dtype):
    """Of the next update: eager, each conversation alone, with no mask and no TF32."""
    batch = [rows[run.position + index] for index in range(COUNT)]
    count = sum(int((row.targets != IGNORE).sum()) for row in batch)
    total = 0.0
    torch.set_float32_matmul_precision("highest")
    for row in batch:
        starts = [] if row.positions is None else np.flatnonzero(row.positions == 0)[1:].tolist()
        all_inputs = torch.from_numpy(row.inputs).to(DEVICE).tensor_split(starts)
        all_targets = torch.from_numpy(row.targets).to(DEVICE).tensor_split(starts)
        for inputs, targets in zip(all_inputs, all_targets, strict=True):
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32),
            ):
                logits = run.model(inputs[None])[0].float()
            loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum") / count
            (loss * run.state.loss_scale).backward()
            total += loss.item()
    return total, gradients(run.model, run.state.loss_scale)


def errors(found, exact):
    """Relative, by weight."""
    return {name: ((found[name] - grad).norm() / grad.norm()).item() for name, grad in exact.items()}


def faults(config, rows):
    run = Ours(config, rows, total_batch_size=COUNT, batch_size=COUNT, compile="on")
    stats = torch._dynamo.utils.counters["stats"]
    check_fast_paths(run.state, rows)  # which compiles what the updates then use
    graphs = stats["unique_graphs"]
    run()
    start = time.perf_counter()
    check_fast_paths(run.state, rows)
    print(f"  the start-up check takes {time.perf_counter() - start:.2f} s")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        update = accumulate_gradients(run, run.script.forward_backward)
    found = gradients(run.model)
    recompiled = stats["unique_graphs"] - graphs
    attention = sorted(
        event.key for event in profile.key_averages() if re.search("_scaled_dot_product|varlen", event.key)
    )
    loss, exact = plain_gradients(run, rows, torch.float32)
    rounded = exact if torch.float32 == DTYPE else plain_gradients(run, rows, DTYPE)[1]
    ours = errors(found, exact)
    plain = errors(rounded, exact)
    print(f"  loss {update.loss:.4f}, and {loss:.4f} in fp32; attention: {', '.join(attention)}")
    print(
        f"  worst gradient: off by {max(ours.values()):.2%}, and {max(plain.values()):.2%} by autocast alone"
    )

    if run.state.loss_kernel is None:
        yield "it ran without torch.compile"
    yield from (message for kind, message in run.state.events if kind != "loss_scale")
    if recompiled:
        yield "it was compiled again after the start-up check"
    if not attention or any("math" in name for name in attention):  # compiled, math attention leaves no name
        yield "attention ran on the math kernel"
    if not abs(update.loss - loss) < 0.01:
        yield "the loss differs"
    if wrong := [name for name in exact if not ours[name] < 2 * plain[name] + 0.01]:
        yield f"{len(wrong)} gradients differ, such as that of {wrong[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="base")
    parser.add_argument("--vocab_size", type=int, default=64793)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--backend", help="torch.compile's, in place of Inductor")
    options = parser.parse_args()
    torch.compiler.set_stance(force_backend=options.backend)
    config = default_config(options.preset, options.vocab_size, options.length)
    failed = False
    grouped = replace(config, num_hidden_layers=2, num_key_value_heads=2)
    cases = {"pretraining": (config, False), "grouped heads": (grouped, False), "packed SFT": (grouped, True)}
    for name, (shape, packed) in cases.items():
        print(f"{name}, vocabulary {shape.vocab_size:,}, {DTYPE}", flush=True)
        for fault in faults(shape, RandomRows(shape.vocab_size, options.length, packed)):
            failed = True
            print(f"  FAILED: {fault}", flush=True)
        torch.compiler.reset()
        gc.collect()
    sys.exit(failed)


if __name__ == "__main__":
    main()
