"""A run's folder while it trains: the lock, the log, saving, rolling back and stopping."""

import fcntl
import itertools
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from cli import UserError, command, import_extra
from corpus.rows import Data
from storage import write_json
from tokenizer.codec import Tokenizer
from training.checkpoints import restore, save_checkpoint, save_final
from training.devices import peak_flops
from training.distributed import add_up, on_main, rank, world_size
from training.explain import explain
from training.guard import Progress, after_rollback, out_of_tries
from training.learner import Learner
from training.locate import RUNS
from training.log import Log
from training.record import write_record
from training.settings import TrainSettings
from training.step import StepResult, flops_per_token
from training.weights import NonFiniteError

_SAVE_SECONDS = 600
_DRAW_SECONDS = 30


def _lock(folder: Path) -> IO[str]:
    """Held until the file is closed. The system does that when the process ends, however it ends."""
    file = (folder / ".lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"{folder} is in use by a live run. Stop it, or choose another --out_dir.") from None
    return file


def refuse_if_live(folder: Path | None) -> None:
    """Before the slow part of starting up."""
    if folder and (folder / "settings.json").exists() and not (folder / "final").exists():
        on_main(lambda: _lock(folder).close())


def _make_folder(folder: Path | None, kind: str) -> Path:
    if folder is None:
        for attempt in itertools.count(1):
            folder = RUNS / kind / (time.strftime("%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt > 1 else ""))
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                return folder
    assert folder is not None
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "settings.json").exists():
        for name in ("final", "checkpoints", "train.log", "metrics.jsonl", "loss.png", "config.json"):
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name} but is not a run of ours. Choose another --out_dir.")
    return folder


def _continue_command(folder: Path) -> str:
    launcher = "python"
    if world_size() > 1:
        launcher = f"torchrun --nproc_per_node {os.environ.get('LOCAL_WORLD_SIZE', world_size())}"
    return f"{launcher} {shlex.join([sys.argv[0], '--resume', '--out_dir', str(folder)])}"


class Run:
    """What a loop calls on once it has decided to log, save or roll back."""

    def __init__(
        self, folder: Path, settings: TrainSettings, record: dict[str, Any], data: Data, tokenizer: Tokenizer
    ) -> None:
        self.folder, self.log = folder, Log(folder)
        self._settings, self._record, self.data, self._tokenizer = settings, record, data, tokenizer
        self._signal = 0
        self._saved_at = self._drawn_at = self._timed_from = time.monotonic()
        self._saved_step = 0
        self._timed_updates, self._logged_any = 0, False

    def restore(self, learner: Learner) -> Progress:
        on_main(lambda: write_record(self.folder, self._record, learner.plan))
        progress = restore(self.folder, learner, self.log.say)
        if len(self._record["launches"]) > 1:
            self.log.event(progress.step, "resume", "resumed", to_step=progress.step)
        self._saved_step, self._timed_from = progress.step, time.monotonic()
        return progress

    def log_update(self, learner: Learner, progress: Progress, result: StepResult) -> None:
        """Log any event, and the update's figures if they are due."""
        step, recipe = progress.step, learner.blueprint.recipe
        for event, message in result.retries:
            self.log.event(step, event, message)
            if event == "out_of_memory":
                write_record(self.folder, self._record, learner.plan)
        if result.skipped:
            message = (
                f"skipped: loss {result.loss:.4g}, gradient norm {result.grad_norm:.4g}; weights unchanged"
            )
            self.log.event(step, "skip", message)
            if not progress.explained:
                self._explain(learner, progress, result)
            return
        self._timed_updates += 1
        if self._logged_any and step % self._settings.log_interval and step < recipe.max_steps:
            return
        seconds = time.monotonic() - self._timed_from
        speed = self._timed_updates * recipe.total_batch_size * recipe.max_seq_len / seconds
        metrics = {
            "loss": result.loss,
            "lr": result.rate,
            "grad_norm": result.grad_norm,
            "tokens_per_second": speed,
        }
        line = f"step {step}/{recipe.max_steps}  loss {result.loss:.4f}  lr {result.rate:.2e}"
        line += f"  grad_norm {result.grad_norm:.2f}  {speed:,.0f} tokens/s"
        if (peak := peak_flops(learner.plan.device)) and learner.plan.dtype != torch.float32:
            metrics["mfu"] = speed * flops_per_token(learner, result.targets) / (peak * world_size())
            line += f"  mfu {metrics['mfu']:.0%}"
        self.log.say(line)
        self.log.record(step, metrics)
        if time.monotonic() - self._drawn_at > _DRAW_SECONDS:
            self.log.draw()
            self._drawn_at = time.monotonic()
        self._timed_updates, self._logged_any, self._timed_from = 0, True, time.monotonic()

    def _explain(self, learner: Learner, progress: Progress, result: StepResult) -> None:
        report = explain(learner, self.data.train, self._tokenizer, progress.step, result.position)
        path = self.folder / "nonfinite.json"
        on_main(lambda: write_json(path, report))
        if report["module"] is None:
            self.log.say(f"  replaying the batch showed no module at fault; see {path}")
        else:
            self.log.say(
                f"  first non-finite value: the {report['non_finite']} of {report['module']}; see {path}"
            )
        progress.explained = True

    def log_validation(self, progress: Progress, losses: dict[str, float]) -> None:
        if not losses:
            return
        self.log.say(
            f"step {progress.step}  " + "  ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
        )
        self.log.record(progress.step, losses)
        if losses["val_loss"] < (progress.best_val_loss or float("inf")):
            progress.best_val_loss, progress.best_step = losses["val_loss"], progress.step
        self.log.draw()
        self._timed_updates, self._timed_from = 0, time.monotonic()

    def roll_back(self, learner: Learner, failed: Progress, cause: str) -> Progress:
        if verdict := out_of_tries(failed, cause, learner):
            self.log.draw()
            on_main(lambda: write_record(self.folder, self._record | {"diverged": True}, learner.plan))
            raise UserError(verdict)
        progress = after_rollback(restore(self.folder, learner, self.log.say, up_to=failed.anchor), failed)
        message = f"{cause}; rolled back to step {progress.step}, passing over rows {failed.calm_position:,}"
        message += f" to {failed.position - 1:,}"
        if progress.rate_factor != failed.rate_factor:
            rate = learner.blueprint.recipe.learning_rate * progress.rate_factor
            message += f", with the peak learning rate lowered to {rate:.2g}"
        self.log.event(failed.step, "rollback", message, to_step=progress.step)
        self._saved_step = progress.step
        return progress

    def save(self, learner: Learner, progress: Progress, may_roll_back_to: bool = False) -> None:
        if may_roll_back_to and progress.candidate is None:
            progress.candidate = progress.step
        try:
            save_checkpoint(self.folder, learner, self._tokenizer, progress)
            self._saved_step = progress.step
        except NonFiniteError as error:  # the next updates will be skipped, and the run rolled back
            self.log.say(f"warning: step {progress.step}: {error}")
        self._saved_at = time.monotonic()

    def save_if_needed(self, learner: Learner, progress: Progress) -> None:
        """Save the best model so far, after ten minutes, and on a signal, which also ends the run."""
        overdue = time.monotonic() - self._saved_at > _SAVE_SECONDS
        signals, overdue = add_up(torch.tensor([self._signal > 0, overdue], dtype=torch.int32)).tolist()
        if (signals or overdue or progress.best_step == progress.step) and self._saved_step != progress.step:
            self.save(learner, progress)
        if signals:
            self.log.say(f"stopped, and saved at step {self._saved_step}. Continue with:")
            self.log.say(f"  {_continue_command(self.folder)}")
            self.log.draw()
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def finish(self, learner: Learner, next_script: str, model_flag: str) -> None:
        self.log.draw()
        save_final(self.folder, learner, self._tokenizer)
        self.log.say(f"finished: {self.folder / 'final'}")
        self.log.say(f"next: {command(next_script, model_flag, self.folder)}")

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number


def already_finished(settings: TrainSettings) -> bool:
    folder = settings.out_dir
    if not (folder and (folder / "settings.json").exists() and (folder / "final").exists()):
        return False
    if rank() == 0:
        print(
            f"{folder} is finished, and was left as it is. To train further, pass --init_from {folder} "
            "with another --out_dir."
        )
    return True


@contextmanager
def open_run(
    settings: TrainSettings, record: dict[str, Any], data: Data, tokenizer: Tokenizer, lines: list[str]
) -> Iterator[Run]:
    """Take the run's folder, and start its log with `lines`."""
    for name in settings.report_to:
        import_extra(name, name)
    folder = on_main(lambda: _make_folder(settings.out_dir, record["kind"]))
    run = Run(folder, settings, record, data, tokenizer)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(_lock(folder))

        on_main(claim)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, run._on_signal))
        stack.callback(run.log.close)
        try:
            on_main(lambda: write_json(folder / "settings.json", record))
            launch, decided = record["launches"][-1], record["settings"]
            for line in (f"{launch['time']} {launch['command']}", *data.summary, *lines):
                run.log.say(line)
            run.log.say(
                f"run: {folder}, {decided['max_steps']:,} steps, peak rate {decided['learning_rate']:g}"
            )
            run.log.connect(settings.report_to)
            yield run
        except OSError as error:
            raise UserError(
                f"{folder}: {error}. The checkpoints so far are safe. Free some disk space if it is full, "
                f"then continue with: {_continue_command(folder)}"
            ) from error
        except UserError as error:
            with suppress(OSError):
                run.log.note(f"error: {error}")
            raise
