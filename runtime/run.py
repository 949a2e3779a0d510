"""A run in progress: what a script's loop reads and calls, and how it starts, stops and ends."""

import json
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from cli import STOP_SIGNALS, Stopped, UserError, command, import_extra, on_signals, shell_line
from corpus.rows import Data
from model import Llama
from runtime import checkpoints, nan_guard
from runtime.checkpoints import Progress
from runtime.curves import EARLIER_METRICS, parents_history, read_metrics, series, whole_history
from runtime.fast_paths import check_fast_paths
from runtime.logger import Log
from runtime.memory import in_gib
from runtime.run_folder import RunFolder, hold_folder
from runtime.settings_file import record_of, this_launch
from runtime.state_dicts import OptimizerStates
from runtime.time_budget import Clock
from saved_models.locate import list_checkpoints, step_of
from saved_models.tensors import NonFiniteError
from storage import remove_folder, write_json
from training.batches import Loader
from training.build import train_state
from training.config import Objective, Plan, RunConfig, TrainState
from training.devices import cap_memory, peak_memory
from training.distributed import SharedError, all_reduce, fail_together, on_main, rank, world_size
from training.optimizer import describe_optimizers
from training.step import Update, with_retries
from training.validation import sample, validate, validated_indices

SAVE_SECONDS = 600  # the longest that a run goes without saving
_WORSE_THAN_START = 0.05  # nats, which earn a warning at the end


@contextmanager
def start_run(
    config: RunConfig, plan: Plan, model: Llama, optimizers: list[Optimizer], data: Data, objective: Objective
) -> Iterator["Run"]:
    """Take the run's folder, and load its newest checkpoint. Afterwards write final/, or save on an error."""
    for name in config.settings.report_to:
        import_extra(name, name)
    with fail_together():  # so that a damaged file is found before there is a folder
        for rows in data.validation.values():
            for index in validated_indices(rows, config.recipe.max_seq_len)[rank() :: world_size()]:
                rows[index]
    state = train_state(config, plan, objective, model, optimizers)
    with cap_memory(plan.device), hold_folder(config.settings.out_dir, config.record["kind"]) as folder:
        run = Run(state, data, folder)
        try:
            with on_signals(run.on_signal, "SIGINT", *STOP_SIGNALS):
                run.begin()
                yield run
                run.finish()
        except Exception as error:
            folder.check()  # if the folder is lost, that is the cause
            message = run.after_error(error)
            if isinstance(error, UserError | OSError):
                raise UserError(message) from error
            raise  # a fault in the code, which needs its traceback
        finally:
            run.log.close()
    state.forward = model  # DDP must go before its process group does, or gloo can deadlock at the exit


class Run:
    def __init__(self, state: TrainState, data: Data, folder: RunFolder) -> None:
        self.state, self.model, self.optimizers = state, state.model, state.optimizers
        self.config, self.recipe = state.config, state.config.recipe
        self.data, self.folder = data, folder.path
        self.log = Log(folder)
        self.loader = Loader(data.train, state.plan.device)
        self.progress = Progress()
        self._held = folder
        self._stateful: dict[str, Any] = {"optimizer": OptimizerStates(state.optimizers)}  # by file name
        self._clock = Clock(state.config.started)
        self._saved_step, self._saved_at = -1, 0.0
        self._signal = 0

    @property
    def step(self) -> int:
        """Updates so far, skipped ones included."""
        return self.progress.step

    @property
    def position(self) -> int:
        """The index of the next sequence in the data."""
        return self.progress.position

    @property
    def lr_cut(self) -> float:
        """What to multiply the schedule by: 1, until repeated rollbacks call for less."""
        return self.progress.lr_cut

    def register_state(self, name: str, stateful: Any) -> None:
        """Save, resume and roll back this too, by its `state_dict` and `load_state_dict`."""
        if not name.isidentifier():
            raise UserError(f"register_state: {name!r} names a file, so use only letters, digits and _.")
        stem, device = f"state_{name}", self.state.plan.device
        own = on_main(list_checkpoints, self.folder)[-1]  # a slower rank might look once it has been removed
        self._stateful[stem] = stateful
        if checkpoints.load_state(own, stem, stateful, device):
            return
        if self.step > self.config.first_step:
            self.log.say(f"warning: step {self.step} was saved without {name}, which keeps its present value")
            return
        if self.config.parent:
            checkpoints.load_state(self.config.parent, stem, stateful, device)
        on_main(remove_folder, own)  # the first checkpoint can always be made again
        self._save()

    def log_step(self, update: Update) -> None:
        """Move on to the next step, whether the update was made or skipped, and log it."""
        state, progress, is_first = self.state, self.progress, self._clock.updates == 0
        seconds = self._clock.end_update()
        progress.step = self.model.step = progress.step + 1
        progress.position += self.recipe.total_batch_size
        progress.tokens += state.config.update_tokens
        progress.seconds = self._clock.seconds()
        nan_guard.watch(progress, update, state.objective.loss_unit)
        self._clock.aim(self.recipe, self.progress)
        state.safe_to_save = self.step < self.recipe.max_steps  # the last state must be judged first
        self._held.check()
        while state.events:
            self.log.event(self.step, *state.events.pop(0))
            self._write_record(micro_batch=state.plan.batch_size)
        if update.finite:
            left = (self.recipe.max_steps - self.step) * (self._clock.pace or seconds)
            left = max(0, min(left, (progress.deadline or math.inf) - progress.seconds))
            self.log.update(state, progress, update, seconds, left)
        else:
            figures = f"loss {update.loss:.4g}, gradient norm {update.grad_norm:.4g}"
            self.log.event(self.step, "skip", f"skipped: {figures}; weights unchanged")
            path = self.folder / "nonfinite.json"
            if not on_main(path.exists):
                line = nan_guard.report_nan(path, state, self.data.train, self.step, update.position)
                self.log.say(f"  {line}")
        if is_first:
            whose = "this process" if state.plan.device.type == "cpu" else "tensors"
            self.log.say(f"measured peak: {in_gib(peak_memory(state.plan.device))}, for {whose}")

    def roll_back_if_diverged(self, update: Update) -> bool:
        """After repeated NaN, a lasting loss spike or a dead model, go back to a healthy checkpoint."""
        if cause := nan_guard.find_divergence(self.state, self.data.train, self.progress, update):
            self._roll_back(cause)
        self.state.safe_to_save = True
        return bool(cause)

    def validate_if_due(self) -> None:
        progress = self.progress
        if not self._due(self.config.settings.eval_interval) or progress.validated == self.step:
            return
        if losses := validate(self.state, self.data.validation):
            self.log.say(f"step {self.step}" + "".join(f"  {k} {loss:.4f}" for k, loss in losses.items()))
            self.log.record(self.step, losses)
        if self.step > self.config.first_step:
            self.log.say(f"  sample: {sample(self.state, self.data)}")
            if losses.get("val_loss", math.nan) < (progress.best_val_loss or math.inf):
                progress.best_val_loss, progress.best_step = losses["val_loss"], self.step
        progress.validated = self.step  # only now: a run that an error stops above validates when it resumes

    def save_if_due(self) -> None:
        """At the interval, before the decay, at the best validation, after ten minutes, and on a signal."""
        overdue = self._clock.seconds() > self._saved_at + SAVE_SECONDS
        stopping, overdue = all_reduce(torch.tensor([self._signal, int(overdue)])).tolist()  # on any rank
        scheduled = self._due(self.config.settings.save_interval)
        scheduled |= self.step in (self.progress.best_step, self.recipe.decay_start)
        if saving := scheduled or stopping or overdue:
            nan_guard.judge_checkpoint(self.state, self.data.train, self.progress, scheduled)
            self._save()
        if saving or self.progress.validated == self.step:
            self.log.draw()
        self.progress.stop_seconds = max(self.progress.stop_seconds, self._clock.lap())
        if stopping:
            self._stop()

    # start_run calls the next four.

    def begin(self) -> None:
        state, config = self.state, self.config
        self._open_log()
        if config.lora_rank and config.source:
            config.source = on_main(checkpoints.keep_base, config.source, self.folder)
        for warning in on_main(checkpoints.set_aside_unsound, self.folder, config.record["id"]):
            self.log.say(warning)
        if own := on_main(list_checkpoints, self.folder):
            self._load(own[-1])
        elif config.checkpoint:  # the parent's optimizer state and step carry over, and the guard starts anew
            old = checkpoints.load_checkpoint(config.checkpoint, state, self._stateful)
            self.progress = Progress(old.step, config.record["first_position"], old.tokens, old.seconds)
            self.model.step = self.progress.last_healthy_step = old.step
        progress = self.progress
        if not own and config.settings.hours:
            progress.deadline = progress.seconds + 3600 * config.settings.hours
        logged = [line.get("seconds", 0) for line in read_metrics(self.folder)]
        self._clock.zero -= max([progress.seconds, *logged])  # updates that a kill lost took time too
        if len(config.record["launches"]) > 1:
            self.log.event(self.step, "resume", "resumed", to_step=self.step)

        with_retries(state, lambda: check_fast_paths(state, self.data.train))
        self._clock.lap()
        if not progress.start:
            nan_guard.note_start(state, self.data.train, progress)
        if not own:
            self._save()
        state.safe_to_save, self._saved_at = True, self._clock.seconds()
        self.validate_if_due()
        progress.stop_seconds = max(progress.stop_seconds, self._clock.lap())
        self._clock.aim(self.recipe, self.progress)

    def finish(self) -> None:
        """Write final/, and name the command that comes next."""
        state, progress, final = self.state, self.progress, self.folder / "final"
        loss, damage = nan_guard.examine(state, self.data.train, progress)
        if damage and self.step < self.recipe.max_steps:
            raise UserError(f"the loop ended at step {self.step}, and {damage}.")
        history = on_main(whole_history, self.folder)
        curve = (not self.data.is_sample and series(history, "val_loss")) or series(history, "loss")
        has_fallen = curve and curve[-1][1] < curve[0][1]
        rise = loss - (progress.start or [0, loss])[1]
        if rise > _WORSE_THAN_START * state.objective.loss_unit and not has_fallen:
            self.log.say(
                f"warning: the model ends worse than it began on its own training data, by {rise:.2f}. "
                "Use a lower --learning_rate, or none."
            )
        if progress.lr_cut != 1:
            lr = self.recipe.learning_rate * progress.lr_cut
            self.log.say(f"warning: the run got through only with its peak learning rate lowered to {lr:.2g}")

        state.safe_to_save, step = False, self.step
        overfitted = progress.validated == step and progress.best_step not in (None, step)
        if state.objective.keep_best and overfitted and not self.data.is_sample:
            best = self._healthy_checkpoint(progress.best_step or 0)
            if best and step_of(best) == progress.best_step:
                step = checkpoints.load_checkpoint(best, state, {}).step
                self.log.say(f"final/ is step {step}, with the best val_loss, {progress.best_val_loss:.4f}")
        self._write_record(final_step=step)
        if on_main(final.exists):
            self.log.say(on_main(checkpoints.set_aside, final, "is damaged"))
        checkpoints.save_final(self.folder, state)
        self.log.say(f"finished: {final}")
        self.log.say(f"next: {command(*state.objective.next_command, self.folder)}")

    def on_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number

    def after_error(self, error: Exception) -> str:
        """Save if that is safe, and log the way to go on. Ranks can save only if all met the error."""
        safe = self.state.safe_to_save
        if safe and self._saved_step != self.step and (world_size() == 1 or isinstance(error, SharedError)):
            with suppress(Exception):  # the disk may be the cause
                self.progress.healthy = not self.progress.trouble  # the probe may be the cause too
                self._save()
        message = str(error) if isinstance(error, UserError) else f"{error!r}."
        if isinstance(error, OSError):
            message = f"{error.filename or self.folder}: {error.strerror or error}."
        if safe or not isinstance(error, UserError):  # else, as in a rollback, it brings its own way out
            saved = max(map(step_of, list_checkpoints(self.folder)), default=0)
            message += f" The run is saved at step {saved}." if saved else " No update was saved."
            message += f" Once that is mended, continue with: {self._command('--resume', '--out_dir')}"
        with suppress(OSError):
            (self.log.note if isinstance(error, UserError | OSError) else self.log.say)(f"error: {message}")
        return message

    def _open_log(self) -> None:
        config, plan, earlier = self.config, self.state.plan, self.config.record["launches"]
        launch, diff = this_launch(config, plan)
        config.settings = replace(config.settings, out_dir=self.folder)
        self._write_record(launches=[*earlier, launch], micro_batch=plan.batch_size, diverged=False)
        if diff:
            on_main((self.folder / f"code_{launch['code']}.diff").write_bytes, diff)
        if history := on_main(parents_history, self.folder, record_of(config)):
            on_main((self.folder / EARLIER_METRICS).write_text, "\n".join([*map(json.dumps, history), ""]))
        lines = [f"{launch['time']} {launch['command']}", *self.data.summary, *plan.summary]
        if earlier and (code := earlier[-1].get("code", launch["code"])) != launch["code"]:
            lines.append(f"the code has changed since the last launch, from {code} to {launch['code']}")
        length = f"{'about ' if self.recipe.most_steps else ''}{self.recipe.max_steps:,} steps"
        lines.append(f"run: {self.folder}, {length}, peak learning rate {self.recipe.learning_rate:g}")
        for line in (*lines, *describe_optimizers(self.model, self.optimizers)):
            self.log.say(line)
        self.log.connect(config)

    def _write_record(self, **changes: Any) -> None:
        self.config.record |= changes
        on_main(self._held.check)
        on_main(write_json, self.folder / "settings.json", record_of(self.config))

    def _due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.recipe.max_steps

    def _save(self) -> None:
        self._write_record()  # under --hours the length has changed
        self.progress.seconds = self._clock.seconds()
        try:
            checkpoints.save_checkpoint(self.folder, self.state, self._stateful, self.progress)
            self._saved_step = self.step
        except NonFiniteError as error:  # the next updates will be skipped, and the run rolled back
            self.log.say(f"warning: step {self.step}: {error}")
        self._saved_at = self._clock.seconds()

    def _load(self, checkpoint: Path) -> None:
        self.progress = checkpoints.load_checkpoint(checkpoint, self.state, self._stateful)
        self.progress.tokens = self.progress.tokens or self.step * self.config.update_tokens
        self.model.step = self._saved_step = self.step

    def _healthy_checkpoint(self, up_to: int) -> Path | None:
        on_main(self._held.check)
        return on_main(checkpoints.healthy_checkpoint, self.folder, self.config.record["id"], up_to)

    def _roll_back(self, cause: str) -> None:
        self.state.safe_to_save, failed = False, self.progress
        healthy = self._healthy_checkpoint(failed.last_healthy_step)
        if (verdict := nan_guard.out_of_tries(self.state, failed, cause)) or not healthy:
            self.log.draw()
            self._write_record(diverged=True)
            raise UserError(verdict or f"{cause}, and no healthy checkpoint is left. Start a new run.")
        for folder in on_main(list_checkpoints, self.folder)[::-1]:  # killed midway, the run gets here again
            if step_of(folder) > step_of(healthy):
                on_main(remove_folder, folder)
        self._load(healthy)
        self.progress = nan_guard.after_rollback(self.progress, failed)
        self._clock.aim(self.recipe, self.progress)
        message = f"{cause}; rolled back to step {self.step}, and going on from sequence {self.position:,}"
        if self.lr_cut != failed.lr_cut:
            lr = self.recipe.learning_rate * self.lr_cut
            message += f", with the peak learning rate lowered to {lr:.2g}"
        self.log.event(failed.step, "rollback", message, to_step=self.step)
        self._clock.lap()

    def _stop(self) -> None:
        self.log.say(f"stopped, and saved at step {self._saved_step}.")
        if (branch := self._healthy_checkpoint(self.recipe.decay_start)) and (start := step_of(branch)):
            end = math.ceil(1.25 * start)
            if end - start < self.recipe.max_steps - self.step:  # else finishing is as quick
                wrap_up = f"{self._command('--continue_from')} --max_steps {end}"
                self.log.say(f"To wrap it up from step {start}, with a short decay:\n  {wrap_up}")
        self.log.say(f"Continue with:\n  {self._command('--resume', '--out_dir')}")
        raise Stopped(128 + (self._signal or signal.SIGTERM))

    def _command(self, *flags: str) -> str:
        """This script, as it was launched, with these flags before the run's folder."""
        from_python = type(self.config.settings).__module__ != "__main__"  # sys.argv is then the caller's
        script = f"{self.config.record['kind']}.py" if from_python else sys.argv[0]
        ranks = os.environ.get("LOCAL_WORLD_SIZE", world_size())
        launcher = f"torchrun --nproc_per_node {ranks}" if world_size() > 1 else "python"
        return f"{launcher} {shell_line(script, *flags, self.folder)}"
