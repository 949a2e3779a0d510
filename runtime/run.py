"""A run in progress: what a script's loop reads and calls, and how it starts, stops and ends."""

import json
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from cli import STOP_SIGNALS, Stopped, UserError, command, import_extra, on_signals, shell_line
from corpus.languages import trained_languages
from corpus.rows import Data
from model import Llama
from runtime import checkpoints, nan_guard
from runtime.curves import EARLIER_METRICS, parents_history, read_metrics
from runtime.fast_paths import check_fast_paths
from runtime.final_model import load_best_weights, warnings_at_the_end
from runtime.intervals import choose_intervals
from runtime.launches import this_launch
from runtime.logger import Log, duration
from runtime.memory import in_gib
from runtime.nan_report import report_nan
from runtime.progress import Progress, current_recipe
from runtime.run_config import RunConfig, passes_over_the_data
from runtime.run_folder import RunFolder, new_folder, remove_run
from runtime.settings_file import Record
from runtime.state_dicts import OptimizerStates
from runtime.time_budget import Clock
from saved_models.checksums import is_damaged
from saved_models.locate import list_checkpoints, step_of
from saved_models.tensors import NonFiniteError
from storage import FORMAT_VERSION, as_json, remove_folder, write_json
from training.batches import Loader
from training.build import train_state
from training.config import Objective, Plan
from training.devices import cap_memory, peak_memory
from training.distributed import SharedError, all_gather, all_reduce, fail_together, on_main, rank, world_size
from training.lora import parameter_count
from training.optimizer import describe_optimizers
from training.recipe import Recipe
from training.sample_text import sample_text
from training.state import TrainState
from training.step import Update, with_retries
from training.validation import validate, validated_indices

_LEAST_FOR_TRAINING = 0.2  # of --hours, that start-up must leave
SAVE_SECONDS = 600  # the longest that a run goes without saving


@contextmanager
def start_run(
    config: RunConfig, plan: Plan, model: Llama, optimizers: list[Optimizer], data: Data, objective: Objective
) -> Iterator["Run"]:
    """Load the run's newest checkpoint, if it has one. Afterwards write final/, or save on an error."""
    for name in config.settings.report_to:
        import_extra(name, name)
    _read_held_out(data, config.recipe)
    state = train_state(config, plan, objective, model, optimizers)
    folder = config.folder or RunFolder(on_main(new_folder, config.record["kind"]))
    with cap_memory(plan.device):
        run = Run(config, state, data, folder)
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


def _read_held_out(data: Data, recipe: Recipe) -> None:
    """Reading checks the tokens, so a damaged file is found before the run has written anything."""
    with fail_together():
        for rows in data.validation.values():
            for index in validated_indices(rows, recipe.max_seq_len)[rank() :: world_size()]:
                rows[index]


class Run:
    def __init__(self, config: RunConfig, state: TrainState, data: Data, folder: RunFolder) -> None:
        self.config = config
        self.state = state
        self.model = state.model
        self.optimizers = state.optimizers
        self.data = data
        self.loader = Loader(data.train, state.plan.device)
        self.folder = folder.path
        self.log = Log(folder)
        self.progress = Progress()
        self._owned_folder = folder
        self._record = dict(config.record)
        self._intervals = choose_intervals(config, data)
        self._stateful: dict[str, Any] = {"optimizer": OptimizerStates(state.optimizers)}  # by file name
        self._clock = Clock(config.started)
        self._saved_step = -1
        self._saved_at = 0.0  # by the clock
        self._signal = 0  # the number of one that has asked the run to stop

    @property
    def step(self) -> int:
        """Updates so far, skipped ones included."""
        return self.progress.step

    @property
    def position(self) -> int:
        """The index of the next sequence in the data."""
        return self.progress.position

    @property
    def recipe(self) -> Recipe:
        """The config's. Under --hours, its length follows the clock."""
        return self.state.recipe

    @property
    def lr_cut(self) -> float:
        """What to multiply the schedule by: 1, until repeated rollbacks call for less."""
        return self.progress.lr_cut

    # What a script's loop calls.

    def register_state(self, name: str, stateful: Any) -> None:
        """Save, resume and roll back this too, by its `state_dict` and `load_state_dict`."""
        if not name.isidentifier():
            raise UserError(f"register_state: {name!r} names a file, so use only letters, digits and _.")
        stem = f"state_{name}"
        device = self.state.plan.device
        newest = on_main(list_checkpoints, self.folder)[-1]  # a slower rank might look after it is removed
        self._stateful[stem] = stateful
        if checkpoints.load_state(newest, stem, stateful, device):
            return
        if self.step > self.config.first_step:
            self.log.say(f"warning: step {self.step} was saved without {name}, which keeps its present value")
            return
        if self.config.parent:
            checkpoints.load_state(self.config.parent, stem, stateful, device)
        # The first checkpoint is made again, so that a rollback to it restores this state too.
        on_main(remove_folder, newest)
        self._save()

    def log_step(self, update: Update) -> None:
        """Move on to the next step, whether the update was made or skipped, and log it."""
        seconds = self._clock.end_update()
        self._advance(update)
        self._log_events()
        self._log_update(update, seconds)

    def roll_back_if_diverged(self, update: Update) -> bool:
        """After repeated NaN, a lasting loss spike or a dead model, go back to a healthy checkpoint."""
        cause = nan_guard.find_divergence(self.state, self.data.train, self.progress, update)
        if cause:
            self._roll_back(cause)
        self.state.safe_to_save = True
        return bool(cause)

    def validate_if_due(self) -> None:
        progress = self.progress
        if not self._is_due(self._intervals.eval_interval) or progress.validated == self.step:
            return
        losses = validate(self.state, self.data.validation, self._record["validation_weights"])
        if losses:
            self.log.validation(self.step, losses)
        if self.step > self.config.first_step:
            self.log.say(f"  sample: {sample_text(self.state, self.data)}")
        if losses.get("val_loss", math.nan) < (progress.best_val_loss or math.inf):
            progress.best_val_loss = losses["val_loss"]
            progress.best_step = self.step
        progress.validated = self.step  # only now: a run that an error stops above validates when it resumes

    def save_if_due(self) -> None:
        """At the interval, before the decay, at the best validation, after ten minutes, and on a signal."""
        is_overdue = self._clock.seconds() > self._saved_at + SAVE_SECONDS
        # Summed over the ranks: if any one of them must save, all do.
        must_stop, is_overdue = all_reduce(torch.tensor([self._signal, int(is_overdue)])).tolist()
        is_milestone = self.step in (self.progress.best_step, self.recipe.decay_start)
        is_scheduled = is_milestone or self._is_due(self._intervals.save_interval)
        must_save = is_scheduled or must_stop or is_overdue
        if must_save:
            nan_guard.judge_checkpoint(self.state, self.data.train, self.progress, is_scheduled)
            self._save()
        has_validated = self.progress.validated == self.step
        if must_save or has_validated:
            self.log.draw()
        self._clock.end_stop(self.progress, was_whole=must_save and has_validated)
        if must_stop:
            self._stop()

    # What start_run calls.

    def begin(self) -> None:
        config = self.config
        self._record_launch()
        if config.lora_rank and config.source:
            on_main(checkpoints.keep_base, config.source, self.folder)
        for warning in on_main(checkpoints.set_aside_damaged, self.folder):
            self.log.say(warning)
        saved = on_main(list_checkpoints, self.folder)
        if saved:
            self._load(saved[-1])
        elif config.checkpoint:
            self._load_parent(config.checkpoint)
        has_trained = self._start_clock()
        if config.record["launches"]:
            self.log.event(self.step, "resume", "resumed", to_step=self.step)

        with_retries(self.state, lambda: check_fast_paths(self.state, self.data.train))
        self._log_events()
        self._clock.lap()
        if not self.progress.start:
            self.progress.start = nan_guard.first_probe(self.state, self.data.train, self.progress)
        if not saved:
            self._save()  # so that there is always a checkpoint to roll back to
        self.state.safe_to_save = True
        self._saved_at = self._clock.seconds()
        self.validate_if_due()
        self._clock.end_stop(self.progress, was_whole=not saved)
        if config.settings.hours and not has_trained:
            self._require_time_left()
        self._follow_clock()

    def finish(self) -> None:
        """Write final/, and name the command that comes next."""
        loss, damage = nan_guard.examine(self.state, self.data.train, self.progress)
        if damage and self.step < self.recipe.max_steps:  # a fork's loop has ended early, unchecked
            raise UserError(f"the loop ended at step {self.step}, and {damage}.")
        for line in warnings_at_the_end(self.folder, self.state, self.data, self.progress, loss):
            self.log.say(line)

        self.state.safe_to_save = False  # the weights may now be an earlier step's
        step, lines = load_best_weights(self.folder, self._record["id"], self.state, self.data, self.progress)
        for line in lines:
            self.log.say(line)
        self._write_record(final_step=step)
        final = self.folder / "final"
        if on_main(is_damaged, final):
            self.log.say(on_main(checkpoints.set_aside, final))
        elif on_main(final.exists):
            resume = self._command("--resume", "--out_dir")
            raise UserError(f"{final} has appeared, and is not this run's. Move it away, then run: {resume}")
        checkpoints.save_final(self.folder, self.state)
        self.log.say(f"finished: {final}")
        self.log.say(f"next: {command(*self.state.objective.next_command, self.folder)}")

    def on_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number

    def after_error(self, error: Exception) -> str:
        """Save if that is safe, and log the way to go on. Returns that message."""
        is_safe = self.state.safe_to_save
        all_ranks_are_here = world_size() == 1 or isinstance(error, SharedError)  # saving takes them all
        if is_safe and all_ranks_are_here and self._saved_step != self.step:
            with suppress(Exception):  # the disk may be the cause
                # Judged by the latest losses alone: a test of the model might meet the same error.
                self.progress.healthy = self.progress.strikes == 0
                self._save()

        if isinstance(error, OSError):
            message = f"{error.filename or self.folder}: {error.strerror or error}."
        else:
            message = str(error) if isinstance(error, UserError) else f"{error!r}."
        brings_its_own_way_out = isinstance(error, UserError) and not is_safe  # as in a rollback
        if not (self.folder / "settings.json").exists():  # nothing is logged, or the folder would not be free
            return (
                message if brings_its_own_way_out else f"{message} Once that is mended, repeat the command."
            )
        if not brings_its_own_way_out:
            saved = max(map(step_of, list_checkpoints(self.folder)), default=0)
            message += f" The run is saved at step {saved}." if saved else " No update was saved."
            message += f" Once that is mended, continue with: {self._command('--resume', '--out_dir')}"
        with suppress(OSError):
            if isinstance(error, UserError | OSError):  # `launch` prints these
                self.log.note(f"error: {message}")
            else:
                self.log.say(f"error: {message}")
        return message

    # Steps.

    def _advance(self, update: Update) -> None:
        progress = self.progress
        progress.step += 1
        progress.position += self.recipe.total_batch_size
        progress.tokens += self.recipe.update_tokens
        progress.seconds = self._clock.seconds()
        self.model.step = progress.step
        nan_guard.watch(progress, update, self.state.objective.loss_unit)
        self._follow_clock()
        self.state.safe_to_save = self.step < self.recipe.max_steps  # the last state must be judged first
        self._owned_folder.check()

    def _follow_clock(self) -> None:
        self._clock.set_length(self.recipe, self.progress, self.config.first_step)
        self.state.recipe = current_recipe(self.recipe, self.progress)

    def _log_events(self) -> None:
        """Such as an update that was redone with a smaller micro-batch, which a resume should keep."""
        while self.state.events:
            self.log.event(self.step, *self.state.events.pop(0))
            self._write_record(micro_batch=self.state.plan.batch_size)

    def _log_update(self, update: Update, seconds: float) -> None:
        if self.log.max_steps is None and self._clock.pace:  # under --hours, once updates have been timed
            self.log.say(f"at this speed the run makes about {self.recipe.max_steps:,} steps")
            for line in passes_over_the_data(self.config, self.recipe, self.data):
                self.log.say(line)
        if self._clock.pace or not self.config.settings.hours:
            self.log.max_steps = self.recipe.max_steps
        if update.finite:
            self.log.update(self.state, self.progress, update, seconds, self._seconds_left(seconds))
        else:
            figures = f"loss {update.loss:.4g}, gradient norm {update.grad_norm:.4g}"
            self.log.event(self.step, "skip", f"skipped: {figures}; weights unchanged")
            report = self.folder / "nonfinite.json"
            if not on_main(report.exists):  # only the first is traced
                line = report_nan(report, self.state, self.data.train, self.step, update.position)
                self.log.say(f"  {line}")
        if self._clock.updates == 1:
            device = self.state.plan.device
            whose = "this process" if device.type == "cpu" else "tensors"
            self.log.say(f"measured peak: {in_gib(peak_memory(device))}, for {whose}")

    def _seconds_left(self, last_update: float) -> float:
        by_length = (self.recipe.max_steps - self.step) * (self._clock.pace or last_update)
        by_budget = (self.progress.deadline or math.inf) - self.progress.seconds
        return max(0, min(by_length, by_budget))

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.recipe.max_steps

    # Starting.

    def _record_launch(self) -> None:
        config = self.config
        plan = self.state.plan
        earlier = config.record["launches"]
        launch, diff = this_launch(config.settings, plan)
        self._write_record(
            launches=[*earlier, launch],
            parameters=sum(map(parameter_count, self.model.parameters())),
            languages=trained_languages(self.data.train, config.tokenizer),  # for the model's card
            micro_batch=plan.batch_size,
            diverged=False,
        )
        if diff:
            on_main((self.folder / f"code_{launch['code']}.diff").write_bytes, diff)
        if history := on_main(parents_history, self.folder, self._whole_record()):
            text = "".join(json.dumps(line) + "\n" for line in history)
            on_main((self.folder / EARLIER_METRICS).write_text, text)

        lines = [f"{launch['time']} {launch['command']}", *self.data.summary, *config.notes, *plan.summary]
        earlier_code = earlier[-1].get("code") if earlier else None
        if earlier_code not in (None, launch["code"]):
            lines.append(
                f"the code has changed since the last launch, from {earlier_code} to {launch['code']}"
            )
        hours = config.settings.hours
        length = f"for {duration(3600 * hours)}" if hours else f"{self.recipe.max_steps:,} steps"
        lines.append(f"run: {self.folder}, {length}, peak learning rate {self.recipe.learning_rate:g}")
        lines += describe_optimizers(self.model, self.optimizers)
        for line in lines:
            self.log.say(line)
        self.log.connect(self._whole_record())

    def _load_parent(self, checkpoint: Path) -> None:
        """Its weights, optimizer state and step carry over. The NaN guard starts anew."""
        parent = checkpoints.load_checkpoint(checkpoint, self.state, self._stateful)
        self.progress = Progress(
            step=parent.step,
            position=self.config.record["first_position"],
            tokens=parent.tokens,
            seconds=parent.seconds,
            last_healthy_step=parent.step,
        )
        self.model.step = parent.step

    def _start_clock(self) -> bool:
        """Returns whether an earlier launch has made updates. If none has, a time budget is still whole."""
        progress = self.progress
        logged = [line["seconds"] for line in read_metrics(self.folder) if "seconds" in line]
        has_trained = bool(logged) or self.step > self.config.first_step
        if self.config.settings.hours and not has_trained:
            progress.deadline = progress.seconds + 3600 * self.config.settings.hours
        self._clock.count_earlier(max([progress.seconds, *logged]))  # updates that a kill lost took time too
        return has_trained

    def _require_time_left(self) -> None:
        budget = 3600 * self.config.settings.hours
        left = all_gather((self.progress.deadline or 0) - self._clock.seconds())[0]
        if left >= _LEAST_FOR_TRAINING * budget:
            return
        self.state.safe_to_save = False
        if not self.config.record["launches"]:  # so that the folder can be used with other flags
            on_main(remove_run, self.folder)
        raise UserError(
            f"start-up took {duration(budget - left)} of the {duration(budget)} that --hours gives, which "
            "leaves too little to train in. Repeat the command, as any tokens are cached now, or give more "
            "--hours."
        )

    # The record and the checkpoints.

    def _whole_record(self) -> Record:
        """With the settings as decided: what the run has chosen stands in for flags that were left out."""
        settings = as_json(self.config.settings) | as_json(self.recipe) | self._intervals._asdict()
        settings["out_dir"] = str(self.folder)
        return {"format_version": FORMAT_VERSION, **self._record, "settings": settings}

    def _write_record(self, **changes: Any) -> None:
        self._record |= changes
        on_main(self._owned_folder.check)
        on_main(write_json, self.folder / "settings.json", self._whole_record())

    def _save(self) -> None:
        progress = self.progress
        self._write_record()  # under --hours the length has changed
        progress.seconds = self._clock.seconds()
        try:
            checkpoints.save_checkpoint(
                self.folder, self.state, self._stateful, progress, self._whole_record()
            )
        except NonFiniteError as error:  # the next updates will be skipped, and the run rolled back
            self.log.say(f"warning: step {self.step}: {error}")
        else:
            self._saved_step = self.step
            needed = (progress.best_step, progress.last_healthy_step, self.recipe.decay_start)
            on_main(checkpoints.prune, self.folder, needed)
        self._saved_at = self._clock.seconds()

    def _load(self, checkpoint: Path) -> None:
        self.progress = checkpoints.load_checkpoint(checkpoint, self.state, self._stateful)
        self.state.recipe = current_recipe(self.recipe, self.progress)
        self.model.step = self.step
        self._saved_step = self.step

    def _healthy_checkpoint(self, up_to: int) -> Path | None:
        on_main(self._owned_folder.check)
        return on_main(checkpoints.healthy_checkpoint, self.folder, self.config.record["id"], up_to)

    def _roll_back(self, cause: str) -> None:
        self.state.safe_to_save = False
        failed = self.progress
        healthy = self._healthy_checkpoint(failed.last_healthy_step)
        verdict = nan_guard.out_of_tries(self.state, failed, cause)
        if verdict or not healthy:
            self.log.draw()
            self._write_record(diverged=True)
            raise UserError(verdict or f"{cause}, and no healthy checkpoint is left. Start a new run.")

        # The newest first: killed midway, the run resumes from one that is left, and gets here again.
        for checkpoint in reversed(on_main(list_checkpoints, self.folder)):
            if step_of(checkpoint) > step_of(healthy):
                on_main(remove_folder, checkpoint)
        self._load(healthy)
        self.progress = nan_guard.after_rollback(self.progress, failed)
        self._follow_clock()

        message = f"{cause}; rolled back to step {self.step}, and going on from sequence {self.position:,}"
        if self.lr_cut != failed.lr_cut:
            lr = self.recipe.learning_rate * self.lr_cut
            message += f", with the peak learning rate lowered to {lr:.2g}"
        self.log.event(failed.step, "rollback", message, to_step=self.step)
        self._clock.lap()  # so that the next update is not timed with this

    # Stopping early.

    def _stop(self) -> None:
        self.log.say(f"stopped, and saved at step {self._saved_step}.")
        before_decay = self._healthy_checkpoint(self.recipe.decay_start)
        start = step_of(before_decay) if before_decay else 0
        end = math.ceil(1.25 * start)
        if 0 < end - start < self.recipe.max_steps - self.step:  # else finishing is as quick
            wrap_up = f"{self._command('--continue_from')} --max_steps {end}"
            self.log.say(f"To wrap it up from step {start}, with a short decay:\n  {wrap_up}")
        self.log.say(f"Continue with:\n  {self._command('--resume', '--out_dir')}")
        raise Stopped(128 + (self._signal or signal.SIGTERM))  # another rank may have had the signal

    def _command(self, *flags: str) -> str:
        """This script, as it was launched, with these flags before the run's folder."""
        from_python = type(self.config.settings).__module__ != "__main__"  # sys.argv is then the caller's
        script = f"{self.config.record['kind']}.py" if from_python else sys.argv[0]
        ranks = os.environ.get("LOCAL_WORLD_SIZE", world_size())
        launcher = f"torchrun --nproc_per_node {ranks}" if world_size() > 1 else "python"
        return f"{launcher} {shell_line(script, *flags, self.folder)}"
