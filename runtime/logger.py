"""What a run says: its progress bar, train.log, metrics.jsonl, and a copy for TensorBoard or wandb."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cli import import_extra, printable
from runtime.checkpoints import Progress
from runtime.curves import draw_curves
from runtime.run_folder import RunFolder
from training.config import RunConfig, TrainState
from training.distributed import rank
from training.hardware import flops_per_token, target_hardware
from training.settings import as_json
from training.step import Update

_Metrics = dict[str, Any]
_Reporter = tuple[Callable[[int, _Metrics], None], Callable[[], None]]  # send, close


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def _tensorboard(folder: Path, config: RunConfig) -> _Reporter:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder / "tensorboard"))

    def send(step: int, metrics: _Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return send, writer.close


def _wandb(folder: Path, config: RunConfig) -> _Reporter:
    wandb = import_extra("wandb", "wandb")
    # Only metrics and settings leave the machine. The console, for one, shows held-out text.
    private = {"console": "off", "disable_code": True, "disable_git": True, "x_disable_meta": True}
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "crialm"),
        name=folder.name,
        id=config.record["id"],  # so that a resumed run continues its charts
        resume="allow",
        dir=folder,
        config=as_json(config.settings) | as_json(config.recipe),
        settings=wandb.Settings(x_save_requirements=False, **private),
    )
    run.define_metric("*", step_metric="step")  # ours goes back in a rollback, and wandb's own may not
    return lambda step, metrics: run.log({"step": step, **metrics}), run.finish


_REPORTERS = {"tensorboard": _tensorboard, "wandb": _wandb}


def _append(path: Path, line: str) -> None:
    with path.open("a+b") as file:
        if file.tell() and file.seek(-1, os.SEEK_END) is not None and file.read() != b"\n":
            line = "\n" + line  # a kill tore the last line: leave it a line of its own
        file.write(line.encode(errors="backslashreplace") + b"\n")


class _Means:
    """Of the loss and any other terms over some updates, by their targets."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.targets, self.tokens, self.seconds = 0, 0, 0.0

    def add(self, update: Update, tokens: int, seconds: float) -> dict[str, float]:
        for name, value in ({"loss": update.loss} | update.terms).items():
            self.sums[name] += value * update.targets
        self.targets += update.targets
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        return {name: total / max(1, self.targets) for name, total in self.sums.items()}


class Log:
    """Only rank 0 writes, and its files only ever grow."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._reporters: dict[str, _Reporter] = {}
        self._bar: tqdm | None = None
        self._recent = _Means()  # of the updates since the last line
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
        metrics = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}  # a fork's tensors
        # Strict JSON has no NaN.
        strict = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        _append(self._folder.path / "metrics.jsonl", json.dumps({"step": step, **strict}, ensure_ascii=False))
        numbers = {name: value for name, value in strict.items() if isinstance(value, int | float)}
        for name, (send, _) in list(self._reporters.items()):
            with self._optional(name):
                send(step, numbers)

    def event(self, step: int, event: str, message: str, **more: Any) -> None:
        self.say(f"step {step}: {message}")
        self.record(step, {"event": event, "message": message, **more})
        if "to_step" in more:  # the updates since the last line have been undone
            self._recent = _Means()

    def update(self, state: TrainState, at: Progress, update: Update, seconds: float, left: float) -> None:
        """A line gives the mean of the updates since the last line."""
        config, step, last, recent = state.config, at.step, state.config.recipe.max_steps, self._recent
        means = recent.add(update, config.update_tokens, seconds)
        speed = recent.tokens / recent.seconds
        if rank() == 0 and sys.stdout.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| {n}/{total}{postfix}"
                self._bar = tqdm(file=sys.stdout, bar_format=layout, dynamic_ncols=True, total=last)
            self._bar.total = last
            self._bar.postfix = f"loss {means['loss']:.4f}, {speed:,.0f} tokens/s, {duration(left)} left"
            self._bar.update(step - self._bar.n)
        if self._has_shown_an_update and step % config.settings.log_interval and step < last:
            return

        group = state.optimizers[0].param_groups[0]
        metrics = means | {"lr": float(group["lr"] / group["factor"]), "grad_norm": update.grad_norm}
        metrics |= {"tokens_per_second": speed, "tokens": at.tokens}
        metrics |= {"seconds": round(at.seconds, 3), "seconds_left": round(left, 3)}
        line = f"step {step}/{last}" + "".join(f"  {name} {mean:.4f}" for name, mean in means.items())
        line += f"  lr {metrics['lr']:.2e}  grad_norm {update.grad_norm:.2f}  {speed:,.0f} tokens/s"
        if (hardware := target_hardware(config.settings)).gpu and state.plan.dtype != torch.float32:
            scored = recent.targets / recent.tokens
            flops = flops_per_token(config.shape, config.recipe.max_seq_len, bool(config.lora_rank), scored)
            metrics["mfu"] = speed * flops / hardware.peak_flops()
            line += f"  mfu {metrics['mfu']:.0%}"
        (self.say if self._bar is None else self.note)(f"{line}  {duration(left)} left")
        self.record(step, metrics)
        self._has_shown_an_update, self._recent = True, _Means()

    def connect(self, config: RunConfig) -> None:
        for name in config.settings.report_to if rank() == 0 else ():
            with self._optional(name):
                self._reporters[name] = _REPORTERS[name](self._folder.path, config)

    def draw(self) -> None:
        if rank() == 0 and (self._folder.path / "metrics.jsonl").exists():
            self._folder.check()
            with self._optional("loss.png"):
                draw_curves(self._folder.path)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        for name, (_, close) in list(self._reporters.items()):
            with self._optional(name):
                close()

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever goes wrong in a logger, the run goes on
            self._reporters.pop(name, None)
            self.say(f"warning: {name} failed ({error}); training goes on without it")
