"""What a run says: its progress bar, train.log and metrics.jsonl."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cli import printable
from runtime.curves import draw_curves
from runtime.hardware import flops_per_token, target_hardware
from runtime.progress import Progress
from runtime.reporters import REPORTERS, Reporter
from runtime.run_folder import RunFolder
from runtime.settings_file import Record
from training.distributed import rank
from training.state import TrainState
from training.step import Update

_Metrics = dict[str, Any]


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def _append(path: Path, line: str) -> None:
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # a kill tore the last line: leave it a line of its own
                line = "\n" + line
        file.write(line.encode(errors="backslashreplace") + b"\n")


def _strict_json(value: Any) -> Any:
    """A fork may log a tensor, and strict JSON has no NaN."""
    if hasattr(value, "item"):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _figures(values: dict[str, float]) -> str:
    return "".join(f"  {name} {value:.4f}" for name, value in values.items())


class _Updates:
    """Sums over some updates."""

    def __init__(self) -> None:
        self.terms: dict[str, float] = defaultdict(float)  # the loss and any others, times their targets
        self.targets = 0
        self.tokens = 0
        self.seconds = 0.0

    def add(self, update: Update, tokens: int, seconds: float) -> None:
        for name, value in {"loss": update.loss, **update.terms}.items():
            self.terms[name] += value * update.targets
        self.targets += update.targets
        self.tokens += tokens
        self.seconds += seconds

    def means(self) -> dict[str, float]:
        return {name: total / max(1, self.targets) for name, total in self.terms.items()}

    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def _mfu(state: TrainState, updates: _Updates) -> float | None:
    """Model FLOPs utilisation, on a GPU whose peak we know."""
    config = state.config
    hardware = target_hardware(config.settings)
    if not hardware.gpu or state.plan.dtype == torch.float32:
        return None
    scored = updates.targets / updates.tokens
    flops = flops_per_token(config.shape, config.recipe.max_seq_len, bool(config.lora_rank), scored)
    return updates.tokens_per_second() * flops / hardware.peak_flops()


class Log:
    """Only rank 0 writes, and its files only ever grow."""

    def __init__(self, folder: RunFolder) -> None:
        self.max_steps: int | None = None  # to show, once the run's length is known
        self._folder = folder
        self._reporters: dict[str, Reporter] = {}
        self._bar: tqdm | None = None
        self._recent = _Updates()  # of the updates since the last line
        self._has_shown_an_update = False

    def say(self, line: str) -> None:
        if rank() == 0:
            with suppress(OSError):  # a closed terminal or pipe must not end the run
                tqdm.write(printable(line))  # above the progress bar, if there is one
        self.note(line)

    def note(self, line: str) -> None:
        """For train.log alone."""
        if rank() == 0:
            self._folder.check()
            _append(self._folder.path / "train.log", printable(line))

    def record(self, step: int, metrics: _Metrics) -> None:
        if rank() > 0:
            return
        self._folder.check()
        metrics = {name: _strict_json(value) for name, value in metrics.items()}
        _append(
            self._folder.path / "metrics.jsonl", json.dumps({"step": step, **metrics}, ensure_ascii=False)
        )
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for name, reporter in list(self._reporters.items()):  # a copy, as one that fails is removed
            with self._optional(name):
                reporter.send(step, numbers)

    def validation(self, step: int, losses: dict[str, float]) -> None:
        self.say(f"step {step}{_figures(losses)}")
        self.record(step, losses)

    def event(self, step: int, event: str, message: str, **more: Any) -> None:
        self.say(f"step {step}: {message}")
        self.record(step, {"event": event, "message": message, **more})
        if "to_step" in more:  # the updates since the last line have been undone
            self._recent = _Updates()

    def update(self, state: TrainState, at: Progress, update: Update, seconds: float, left: float) -> None:
        """Move the bar and, every --log_interval, write a line: the mean of the updates since the last."""
        recipe = state.recipe
        self._recent.add(update, recipe.update_tokens, seconds)
        if self.max_steps and rank() == 0 and sys.stdout.isatty():
            self._move_bar(at.step, self.max_steps, left)
        is_due = at.step % state.config.settings.log_interval == 0 or at.step >= recipe.max_steps
        if self._has_shown_an_update and not is_due:
            return

        means = self._recent.means()
        speed = self._recent.tokens_per_second()
        group = state.optimizers[0].param_groups[0]
        lr = float(group["lr"] / group["factor"])  # what the script's schedule gave, whichever that is
        metrics = means | {
            "lr": lr,
            "grad_norm": update.grad_norm,
            "tokens_per_second": speed,
            "tokens": at.tokens,
            "seconds": round(at.seconds, 3),
            "seconds_left": round(left, 3),
        }
        line = f"step {at.step}/{self.max_steps or '?'}{_figures(means)}"
        line += f"  lr {lr:.2e}  grad_norm {update.grad_norm:.2f}  {speed:,.0f} tokens/s"
        if mfu := _mfu(state, self._recent):
            metrics["mfu"] = mfu
            line += f"  mfu {mfu:.0%}"
        line += f"  {duration(left)} left"
        if self._bar is None:
            self.say(line)
        else:
            self.note(line)
        self.record(at.step, metrics)
        self._has_shown_an_update = True
        self._recent = _Updates()

    def _move_bar(self, step: int, max_steps: int, left: float) -> None:
        if self._bar is None:
            layout = "{percentage:3.0f}%|{bar}| {n}/{total}{postfix}"
            self._bar = tqdm(file=sys.stdout, bar_format=layout, dynamic_ncols=True, total=max_steps)
        loss = self._recent.means()["loss"]
        speed = self._recent.tokens_per_second()
        self._bar.total = max_steps
        self._bar.postfix = f"loss {loss:.4f}, {speed:,.0f} tokens/s, {duration(left)} left"
        self._bar.update(step - self._bar.n)

    def connect(self, record: Record) -> None:
        if rank() > 0:
            return
        for name in record["settings"]["report_to"]:
            with self._optional(name):
                self._reporters[name] = REPORTERS[name](self._folder.path, record)

    def draw(self) -> None:
        if rank() == 0 and (self._folder.path / "metrics.jsonl").exists():
            self._folder.check()
            with self._optional("loss.png"):
                draw_curves(self._folder.path)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        for name, reporter in list(self._reporters.items()):
            with self._optional(name):
                reporter.close()

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever goes wrong in a logger, the run goes on
            self._reporters.pop(name, None)
            self.say(f"warning: {name} failed ({error}); training goes on without it")
