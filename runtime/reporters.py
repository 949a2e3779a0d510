"""--report_to: a copy of the metrics for TensorBoard or wandb."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cli import import_extra
from runtime.settings_file import Record


class Reporter(NamedTuple):
    send: Callable[[int, dict[str, float]], None]  # a step, and its metrics
    close: Callable[[], None]


def _tensorboard(folder: Path, record: Record) -> Reporter:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder / "tensorboard"))

    def send(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return Reporter(send, writer.close)


def _wandb(folder: Path, record: Record) -> Reporter:
    wandb = import_extra("wandb", "wandb")
    # Only metrics and settings leave the machine. The console, for one, shows held-out text.
    private = {"console": "off", "disable_code": True, "disable_git": True, "x_disable_meta": True}
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "crialm"),
        name=folder.name,
        id=record["id"],  # so that a resumed run continues its charts
        resume="allow",
        dir=folder,
        config=record["settings"],
        settings=wandb.Settings(x_save_requirements=False, **private),
    )
    # Our step is a metric of its own: it goes back in a rollback, and wandb's may only rise.
    run.define_metric("*", step_metric="step")

    def send(step: int, metrics: dict[str, float]) -> None:
        run.log({"step": step, **metrics})

    return Reporter(send, run.finish)


REPORTERS = {"tensorboard": _tensorboard, "wandb": _wandb}
