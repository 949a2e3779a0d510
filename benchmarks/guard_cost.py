"""What the guard costs: its share of a step, and the validation loss lost to one poisoned batch.

python benchmarks/guard_cost.py "pretrain --data_dir D --max_steps 200"
"""

import collections
import sys
import time
from contextlib import ExitStack
from unittest import mock

import torch
from sweep import summary, trial

from training import step


def timed(stack, seconds, target):
    patch = mock.patch(target)
    function = patch.get_original()[0]

    def wrapper(*args, **options):
        start = time.perf_counter()
        result = function(*args, **options)
        seconds[target] += time.perf_counter() - start
        return result

    stack.enter_context(mock.patch(target, wrapper))


def main(command):
    script, seconds = command.split()[0], collections.Counter()
    # The norm is the finite check. Clipping needs it anyway, but it is counted against the guard.
    parts = [f"{script}.advance", f"{script}.find_divergence", "torch.nn.utils.get_total_norm"]
    with ExitStack() as stack:
        for target in (f"{script}.train_step", *parts):
            timed(stack, seconds, target)
        healthy = trial(command)
    shares = {part: seconds[part] / seconds[f"{script}.train_step"] for part in parts}
    print(f"guard: {sum(shares.values()):.2%} of the steps' time", {k: f"{v:.2%}" for k, v in shares.items()})

    calls, real, middle = collections.Counter(), step.forward_backward, healthy[-1]["step"] // 2

    def poisoned(learner, *args):
        calls.update(["all"])
        return real(learner, *args) * (torch.nan if calls["all"] == middle else 1)

    with mock.patch.object(step, "forward_backward", poisoned):
        hurt = trial(command)
    print(f"healthy: {summary(healthy)}\none poisoned batch: {summary(hurt)}")
    print(f"cost: {hurt[-1]['val_loss'] / healthy[-1]['val_loss'] - 1:+.2%}")


if __name__ == "__main__":
    main(sys.argv[1])
