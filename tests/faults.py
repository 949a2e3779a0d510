"""Faults for the real scripts, tied to places in the data so that a resumed run meets them again.

In a test: `with inject(nan_output=[3]): ...`, where 3 is the fourth batch of 4 rows.
As a program, also under torchrun: python faults.py '{"kill": [5]}' pretrain --max_steps 9 ...
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import model
from training import batches, memory, step  # noqa: F401  the memory plan keeps the real apply_update


@contextmanager
def inject(only_rank=None, rows=4, **where):
    batch = None
    get, attend, update = batches.Loader.get, model.Attention.forward, step.apply_update

    def due(fault):
        return batch in where.get(fault, ()) and only_rank in (None, int(os.environ.get("RANK", 0)))

    def run_out_of_memory(fault):
        if due(fault):
            where[fault].remove(batch)
            raise torch.OutOfMemoryError("injected")

    def faulty_get(self, position, size):
        nonlocal batch
        batch = position // rows
        for name, number in (
            ("kill", signal.SIGKILL),
            ("sigterm", signal.SIGTERM),
            ("sigint", signal.SIGINT),
        ):
            if due(name):
                os.kill(os.getpid(), number)
        return get(self, position, size)

    def faulty_attention(self, *args):
        out = attend(self, *args)
        if self.layer == 0 and out.requires_grad:  # last in the backward pass: the rest has gradients by then
            out.register_hook(lambda grad: run_out_of_memory("oom_backward"))
        if self.layer == 1 and self.training:
            run_out_of_memory("oom_forward")
            if due("nan_gradient") and out.requires_grad:
                out.register_hook(lambda grad: grad * torch.nan)
            if due("huge_gradient") and out.requires_grad:
                out.register_hook(lambda grad: grad * 1e30)
            if due("nan_once"):
                where["nan_once"].remove(batch)
                out = out * torch.nan
            if due("nan_output"):
                out = out * torch.nan
        return out

    def faulty_update(learner, *args):
        update(learner, *args)
        for fault, factor in (("blow_up", 300), ("nan_weights", torch.nan)):
            if due(fault):
                with torch.no_grad():
                    for weight in learner.trained.values():
                        weight.mul_(factor)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(batches.Loader, "get", faulty_get))
        stack.enter_context(mock.patch.object(model.Attention, "forward", faulty_attention))
        stack.enter_context(mock.patch.object(step, "apply_update", faulty_update))
        yield


def command(faults, *args):
    return [sys.executable, __file__, json.dumps(faults), *map(str, args)]


if __name__ == "__main__":
    from scripts import call

    with inject(**json.loads(sys.argv[1])), mock.patch("training.log.draw_curves"):
        call(*sys.argv[2:])
