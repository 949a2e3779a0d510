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

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import dpo
import model
import pretrain
import sft
from training import batches, step


@contextmanager
def inject(only_rank=None, rows=4, **where):
    batch = None
    get, attend, update = batches.Loader.get, model.Attention.forward, step.optimizer_step

    def due(fault):
        return batch in where.get(fault, ()) and only_rank in (None, int(os.environ.get("RANK", 0)))

    def run_out_of_memory(fault):
        if due(fault):
            where[fault].remove(batch)
            raise torch.OutOfMemoryError("injected")

    def faulty_get(self, indices, size):
        nonlocal batch
        batch = indices.start // rows
        for name, number in (
            ("kill", signal.SIGKILL),
            ("sigterm", signal.SIGTERM),
            ("sigint", signal.SIGINT),
            ("sighup", signal.SIGHUP),
        ):
            if due(name):
                os.kill(os.getpid(), number)
        if due("exception"):
            raise ZeroDivisionError("injected")
        if due("unreadable"):
            raise FileNotFoundError(2, "No such file or directory", "train_00000.bin")
        return get(self, indices, size)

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

    def faulty_update(optimizers, rate):
        update(optimizers, rate)
        for fault, factor in (("blow_up", 300), ("nan_weights", torch.nan), ("zero_weights", 0)):
            if due(fault):
                with torch.no_grad():
                    for weight in (
                        w for one in optimizers for group in one.param_groups for w in group["params"]
                    ):
                        weight.mul_(factor)
        if due("zero_weights"):  # momentum would revive them
            for tensor in (t for one in optimizers for state in one.state.values() for t in state.values()):
                tensor.zero_()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(batches.Loader, "get", faulty_get))
        stack.enter_context(mock.patch.object(model.Attention, "forward", faulty_attention))
        for script in (pretrain, sft, dpo):
            stack.enter_context(mock.patch.object(script, "optimizer_step", faulty_update))
        yield


def interrupt(toy, kind, out, *flags, batch=6, **options):
    """A toy run, stopped by SIGTERM after this batch."""
    with inject(sigterm=[batch]), pytest.raises(SystemExit) as stop:
        toy.train(kind, out, *flags, **options)
    assert stop.value.code == 143
    return Path(out)


def command(faults, *args):
    return [sys.executable, __file__, json.dumps(faults), *map(str, args)]


def run(faults, *args):
    from scripts import call

    with inject(**faults), mock.patch("runtime.logger.draw_curves"):
        call(*args)


if __name__ == "__main__":
    run(json.loads(sys.argv[1]), *sys.argv[2:])
