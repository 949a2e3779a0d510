"""Two endurance checks of the promise that a run is never lost and never lies.

faults: kills, signals, full disks, pauses, second launches, damage, moves, swaps and changes of precision, at
    random over each kind of run, from its start-up on. It must end bit-identical to an undisturbed twin, or
    close to it if the precision changed. A run under --hours must use its time, and complete its decay.
rates: learning rates from 1e-4 to 1e6. No run may succeed with a dead model, or fail while its loss fell.
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import importlib
import io
import itertools
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F
from tqdm import tqdm

import cli
import runtime.run
from corpus.finetuning import load_finetuning
from corpus.pretraining import load_pretraining
from corpus.rows import DATA_VERSION
from corpus.sample import SAMPLE_CHATS, SAMPLE_DIR, SAMPLE_PAIRS, prepare_sample
from inference.opening import load_model
from runtime.curves import read_metrics, series, whole_history
from saved_models.locate import list_checkpoints
from saved_models.weights import read_weights
from tokenizer.load import load_tokenizer
from training.init import starting_values

COMMON = "--total_batch_size 4 --max_seq_len 64 --log_interval 1 --device cpu"
PRETRAIN = f"pretrain --data_dir tokens --dim 32 --n_layers 2 {COMMON}"
SFT = f"sft --data chats.jsonl {COMMON}"
DPO = f"dpo --data pairs.jsonl --val_data held_out.jsonl {COMMON}"
INTERVALS = "--save_interval 7 --eval_interval 25"
DTYPES = ("float32", "bfloat16", "float16")
# After a change of precision: the weights' distance from the twin's, as a share of how far those moved
# since its oldest checkpoint; and the difference in the last validation loss.
MOST_DISTANCE, MOST_LOSS_GAP = 0.5, 0.05
LEAST_LOSS_SCALE = 256  # in fp16
SIGNALS = {
    "SIGKILL": signal.SIGKILL,
    "SIGTERM": signal.SIGTERM,
    "SIGHUP": signal.SIGHUP,
    "SIGINT": signal.SIGINT,
}
DURING = [
    *SIGNALS,
    "SIGKILL in a save",
    "exception",
    "data renamed",
    "full disk",
    "closed pipe",
    "folder taken",
    "second launch",
    "pause in an update",
    "pause in a validation",
]
AT_START_UP = ["SIGKILL", "SIGTERM", "SIGKILL in a save", "full disk", "second launch", "pause"]
START_UP = "start-up: "
FAULTS = DURING + [START_UP + fault for fault in AT_START_UP]
# Runs live on a clock of their own, so that a busy machine changes nothing.
CLOCK = SimpleNamespace(now=0.0, pause=0.0)
BUDGET, UPDATE_SECONDS, PAUSE_SECONDS = 3600, 40, 400


class Job(NamedTuple):
    command: str
    continued: bool = False  # from a run of that command, in parent/
    unfinished_base: bool = False  # so that it starts from a checkpoint, of which it keeps a copy

    @property
    def is_timed(self):
        return "--hours" in self.command

    @property
    def has_base(self):
        return "--init_from" in self.command and ("--lora_rank" in self.command or not self.continued)

    @property
    def needs_base(self):
        return "--lora_rank" in self.command and not self.unfinished_base


LORA = f"{SFT} --init_from base --lora_rank 4"
JOBS = {
    "pretraining": Job(PRETRAIN),
    "timed pretraining": Job(f"{PRETRAIN} --hours 1"),
    "SFT of two files": Job(f"sft --data chats.jsonl few.jsonl --data_weights 3 1 {COMMON} --init_from base"),
    "SFT": Job(f"{SFT} --init_from base", unfinished_base=True),
    "LoRA": Job(LORA),
    "LoRA of a checkpoint": Job(LORA, unfinished_base=True),
    "nf4": Job(f"{LORA} --quantize nf4"),
    "DPO": Job(f"{DPO} --init_from base"),
    "continued pretraining": Job(PRETRAIN, continued=True),
    "continued LoRA": Job(LORA, continued=True),
    "continued DPO": Job(f"{DPO} --init_from base", continued=True),
    "continued DPO, nf4": Job(f"{DPO} --init_from base --lora_rank 4 --quantize nf4", continued=True),
}


def strike(fault, generator, home, command):
    """From inside the run: in the midst of an update, or of its start-up."""
    if fault == "second launch":
        try:
            script(command)
            raise AssertionError("a second launch was not refused")
        except SystemExit as refusal:
            assert "in use by a live run" in str(refusal), refusal
    elif fault == "pause":
        CLOCK.now += BUDGET
    elif fault == "pause in an update":
        CLOCK.now += PAUSE_SECONDS
    elif fault == "pause in a validation":
        CLOCK.pause = PAUSE_SECONDS
    elif fault in SIGNALS:
        threading.Timer(generator.uniform(0, 0.03), os.kill, (os.getpid(), SIGNALS[fault])).start()
    elif fault == "SIGKILL in a save":
        flushes = itertools.count(generator.randrange(12), -1)
        os.fsync = lambda descriptor: next(flushes) or os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "exception":
        raise ZeroDivisionError
    elif fault == "data renamed":
        for name in ("tokens", "data/cache"):
            with contextlib.suppress(FileNotFoundError):
                os.rename(home / name, home / f"{name}_away")
    elif fault == "full disk":
        sys.dont_write_bytecode = True  # the limit would cut a .pyc short, and break later imports
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (generator.choice([500, 1000, 5000, 30_000]), resource.RLIM_INFINITY)
        )
    elif fault == "closed pipe":
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, 1)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    elif fault == "folder taken":
        os.rename(home / "run", home / "run_away")
        os.mkdir(home / "run")


def script(command, in_update=lambda run: None, in_start_up=lambda: None):
    """As from a shell, but without the plot, which is most of a toy launch."""
    name, *flags = command.split()
    module = importlib.import_module(name)
    accumulate, build, validate = module.accumulate_gradients, module.build_model, runtime.run.validate

    def watched_update(run, step):
        update = accumulate(run, step)
        CLOCK.now += UPDATE_SECONDS
        in_update(run)
        return update

    def watched_start_up(*arguments):
        in_start_up()
        return build(*arguments)

    def watched_validation(*arguments):
        CLOCK.now += CLOCK.pause
        CLOCK.pause = 0.0
        return validate(*arguments)

    with (
        mock.patch.object(sys, "argv", [f"{name}.py", *flags]),
        mock.patch.object(module, "accumulate_gradients", watched_update),
        mock.patch.object(module, "build_model", watched_start_up),
        mock.patch("runtime.run.validate", watched_validation),
        mock.patch("runtime.time_budget.time", SimpleNamespace(monotonic=lambda: CLOCK.now)),
        mock.patch("runtime.resume.launch_time", lambda: CLOCK.now),
        mock.patch("runtime.logger.draw_curves"),
    ):
        cli.launch(module.main, module.Settings)


class Outcome(NamedTuple):
    status: int
    trained: bool
    struck: bool
    errors: str


def launch(command, fault=None, seed=0, directory="."):
    """In a process of its own, forked from one that has imported the libraries."""
    generator, home = random.Random(seed), Path.cwd()
    updates, struck = multiprocessing.RawValue(ctypes.c_int), multiprocessing.RawValue(ctypes.c_bool)
    fatal_update = generator.randint(1, 6)

    def hit(kind):
        struck.value = True
        strike(kind, generator, home, command)

    def in_start_up():
        if fault and fault.startswith(START_UP):
            hit(fault.removeprefix(START_UP))

    def in_update(run):
        dtype, scale = run.state.plan.dtype, run.state.loss_scale
        assert "--dtype" not in command or f"--dtype {str(dtype).removeprefix('torch.')}" in command
        assert scale >= LEAST_LOSS_SCALE if dtype == torch.float16 else scale == 1, (dtype, scale)
        updates.value += 1
        if fault in DURING and updates.value == fatal_update:
            hit(fault)
        is_waiting = CLOCK.pause and run.config.settings.hours
        if (
            fault and updates.value > fatal_update + 1 and not is_waiting
        ):  # it has survived, so on to the next
            os.kill(os.getpid(), signal.SIGTERM)

    def child():
        for stream, path in ((1, os.devnull), (2, "errors.txt")):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
        os.chdir(directory)
        script(command, in_update, in_start_up)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    errors = Path("errors.txt").read_text()
    assert "Traceback" not in errors or errors.rstrip().endswith("ZeroDivisionError"), errors
    return Outcome(process.exitcode, updates.value > 0, struck.value, errors)


def succeed(command):
    outcome = launch(command)
    assert outcome.status == 0, (command, outcome.errors)


def replace_folder(folder, original):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)


class Victim:
    """One run in run/, with a user who meddles between its launches, and then does what errors advise.

    Each method in `BETWEEN` says whether its fault applied. kept/ has the originals and their impostors.
    """

    def __init__(self, name, generator, changes_precision=False):
        self.name, self.job, self.generator = name, JOBS[name], generator
        self.changes_precision = changes_precision
        self.dtype, self.dtypes_used = "float32", set()
        self.base, self.base_is_swapped, self.parent_is_swapped = Path("base"), False, False
        self.names_base = self.is_elsewhere = False  # at the next launch
        self.undamaged = {}  # each file that has been cut short, as it was
        self.seen = collections.Counter()
        for folder in ("run", *Path().glob("base*")):
            shutil.rmtree(folder, ignore_errors=True)
        self.put_base("base")
        if self.job.continued:
            replace_folder("parent", f"kept/{name}")

    def put_base(self, which):
        replace_folder(self.base, f"kept/{which}")
        if self.job.unfinished_base:  # a checkpoint, as its own run may prune it
            replace_folder(self.base, f"kept/{which}/checkpoints/step_000040")

    def launch(self, fault=None, flags=""):
        script, begun = self.job.command.split()[0], Path("run/settings.json").exists()
        home = Path(".." if self.is_elsewhere else ".")
        if self.is_elsewhere or (begun and self.generator.random() < 0.3):
            command = f"{script} --resume"
        elif self.job.continued:
            command = f"{script} --continue_from parent --max_steps 46 {INTERVALS}"
        else:
            command = f"{self.job.command} {'' if self.job.is_timed else '--max_steps 40'} {INTERVALS}"
        command += f" --out_dir {home / 'run'} --dtype {self.dtype} {flags}"
        if self.names_base:
            command += f" --init_from {home / self.base}"
        outcome = launch(command, fault, self.generator.random(), "elsewhere" if self.is_elsewhere else ".")
        self.note(f"{command}; {fault}: {outcome}")
        self.is_elsewhere = False
        if outcome.trained:
            self.dtypes_used.add(self.dtype)
            self.names_base = False
        return outcome

    def note(self, line):
        with open("launches.txt", "a") as file:  # to read after a failure
            print(f"{self.name}: {line}", file=file)

    def finish(self):
        """Launch it, each time with a fault, until it reports success."""
        while True:
            if self.generator.random() < 0.7:
                self.meddle()
            fault = self.generator.choice(FAULTS)
            outcome = self.launch(fault)
            if self.base_is_swapped and self.job.needs_base:
                assert outcome.status == 1 and not outcome.trained, "a swapped base was not refused"
            if Path("run_away").exists():
                os.rmdir("run")  # which fails if the old process wrote there
            for name in ("run", "tokens", "data/cache"):
                if Path(f"{name}_away").exists():
                    os.rename(f"{name}_away", name)
            self.seen[fault] += outcome.struck
            if outcome.status == 0:
                return
            if not outcome.struck:
                self.follow_advice(outcome.errors)

    def follow_advice(self, errors):
        if "Restore one from a copy" in errors:
            assert self.undamaged, f"refused with no damage: {errors}"
            for path, content in self.undamaged.items():
                if path.exists() and path.stat().st_size == 100:
                    path.write_bytes(content)
            self.undamaged.clear()
        elif self.parent_is_swapped and "parent/" in errors:
            replace_folder("parent", f"kept/{self.name}")
            self.parent_is_swapped = False
        elif self.base_is_swapped:
            self.put_base("base")
            self.base_is_swapped = False
        else:
            has_moved = self.base != Path("base")
            assert has_moved and "--init_from" in errors and not self.names_base, f"no way on: {errors}"
            self.names_base = True

    def meddle(self):
        for fault in self.generator.sample(list(BETWEEN), len(BETWEEN)):
            if BETWEEN[fault](self):
                self.note(fault)
                self.seen[fault] += 1
                return

    def empty_settings(self):
        if not list_checkpoints(Path("run")):
            return False
        Path("run/settings.json").write_text("")
        outcome = self.launch()
        assert outcome.status == 1, outcome
        shutil.copy(re.search(r"Copy (\S+) over it", outcome.errors)[1], "run/settings.json")
        return True

    def damage_checkpoint(self):
        saved = list_checkpoints(Path("run"))
        if saved:
            path = self.generator.choice(sorted(saved[-1].glob("*.safetensors")))
            if path.stat().st_size > 100:
                self.undamaged[path] = path.read_bytes()
                os.truncate(path, 100)
        return bool(saved)

    def delete_checksums(self):
        found = list(Path("run").glob("checkpoints/step_*/checksums.json"))
        for path in found:
            path.unlink()
        return bool(found)

    def swap_entries(self):
        if "few.jsonl" not in self.job.command or not Path("run/settings.json").exists():
            return False
        self.is_elsewhere = False
        outcome = self.launch(flags="--data few.jsonl chats.jsonl")
        assert outcome.status == 1 and not outcome.trained, "an inverted mix was not refused"
        return True

    def move_run(self):
        if not Path("run").exists():
            return False
        shutil.copytree(Path("run").rename("old"), "run")
        shutil.rmtree("old")
        return True

    def go_elsewhere(self):
        self.is_elsewhere = Path("run/settings.json").exists()
        return self.is_elsewhere

    def change_precision(self):
        if not (self.changes_precision and self.dtypes_used):
            return False
        self.dtype = self.generator.choice([dtype for dtype in DTYPES if dtype != self.dtype])
        return True

    def knows_base(self):
        """Before that, another model in its place is simply the one to start from."""
        recorded = self.job.continued or Path("run/settings.json").exists()
        return self.job.has_base and recorded and not self.base_is_swapped

    def swap_base(self):
        if not self.knows_base():
            return False
        self.put_base("other base")
        self.base_is_swapped = True
        return True

    def move_base(self):
        if not self.knows_base():
            return False
        self.base = self.base.rename(f"base_{self.seen.total()}")
        return True

    def swap_parent(self):
        if not (self.job.continued and Path("run/settings.json").exists()) or self.parent_is_swapped:
            return False
        replace_folder("parent", f"kept/other {self.name}")
        self.parent_is_swapped = True
        return True


BETWEEN = {
    "settings emptied": Victim.empty_settings,
    "checkpoint damaged": Victim.damage_checkpoint,
    "checksums deleted": Victim.delete_checksums,
    "entries of --data swapped": Victim.swap_entries,
    "run moved": Victim.move_run,
    "resumed from another directory": Victim.go_elsewhere,
    "precision changed": Victim.change_precision,
    "base swapped": Victim.swap_base,
    "base moved": Victim.move_base,
    "parent swapped": Victim.swap_parent,
}


class Result(NamedTuple):
    files: dict[str, bytes]  # of final/
    weights: torch.Tensor
    val_loss: float


def flat_weights(folder):
    return torch.cat([weight.flatten() for _, weight in sorted(read_weights(folder))])


def result():
    run = Path("run")
    losses = [line["val_loss"] for line in read_metrics(run) if "val_loss" in line]
    files = {path.name: path.read_bytes() for path in (run / "final").iterdir()}
    return Result(files, flat_weights(run / "final"), losses[-1])


def undisturbed(name, generator):
    """The twin's result, and how far its weights moved since its oldest checkpoint."""
    if JOBS[name].continued:
        replace_folder("base", "kept/base")
        for folder, flags in ((name, ""), (f"other {name}", "--learning_rate 1e-4")):
            shutil.rmtree("parent", ignore_errors=True)
            succeed(f"{JOBS[name].command} --max_steps 12 {flags} --out_dir parent")
            os.rename("parent", f"kept/{folder}")
    outcome = Victim(name, generator).launch()
    assert outcome.status == 0, outcome
    twin, oldest = result(), list_checkpoints(Path("run"))[0]
    return twin, (twin.weights - flat_weights(oldest)).norm().item()


def check_schedule():
    history = whole_history(Path("run"))
    rates = [lr for _, lr in series(history, "lr")]
    _, seconds = series(history, "seconds")[-1]
    decay = rates[rates.index(max(rates)) :]
    assert seconds > 0.95 * BUDGET, f"it finished after {seconds} s"
    assert all(later <= earlier + 1e-12 for earlier, later in itertools.pairwise(decay)), rates
    assert rates[-1] <= max(rates) / 2, rates


def compare(victim, twin, moved):
    """Returns the distance and the gap in loss, where a change of precision allows any."""
    if victim.job.is_timed:  # its length follows the clock, so it has no twin
        check_schedule()
        return 0, 0
    ours = result()
    if victim.dtypes_used == {"float32"} and victim.dtype == "float32":
        assert ours.files == twin.files, "final/ differs from the twin's"
    distance, gap = (ours.weights - twin.weights).norm().item() / moved, abs(ours.val_loss - twin.val_loss)
    assert distance < MOST_DISTANCE and gap < MOST_LOSS_GAP, (distance, gap)
    return distance, gap


def faults(count, generator, names):
    for folder in ("kept", "elsewhere"):
        os.mkdir(folder)
    for folder, seed in (("base", 0), ("other base", 1)):
        succeed(f"{PRETRAIN} --max_steps 40 --seed {seed} --out_dir base")
        os.rename("base", f"kept/{folder}")
    everything, all_runs = collections.Counter(), 0
    for done, name in enumerate(names, 1):
        twin, moved = undisturbed(name, generator)
        seen, gaps = collections.Counter(), []
        while not gaps or everything.total() + seen.total() < count * done / len(names):
            victim = Victim(name, generator, changes_precision=len(gaps) % 3 == 1)
            victim.finish()
            if generator.random() < 0.5:
                compare(victim, twin, moved)
                os.truncate("run/final/model.safetensors", 1000)
                victim.note("final/ truncated")
                victim.seen["final/ truncated"] += 1
                victim.finish()
            gaps.append(compare(victim, twin, moved))
            seen += victim.seen
        distance, gap = map(max, zip(*gaps, strict=True))
        verdict = f"{gaps.count((0, 0))} of them bit-identical; "
        verdict += f"at most {distance:.1%} apart in weights and {gap:.4f} in val_loss"
        if JOBS[name].is_timed:
            verdict = "each of which used its time and ended its decay"
        print(f"{name}: {seen.total()} faults over {len(gaps)} runs, {verdict}", flush=True)
        everything += seen
        all_runs += len(gaps)
    print(f"{everything.total()} faults over {all_runs} runs:", dict(everything.most_common()))


@torch.no_grad()
def judge(model, rows):
    """Apart from the guard: the loss on training data, and the logits' dependence on the input."""
    inputs, targets, *positions = (
        torch.stack([torch.tensor(rows[index][part]) for index in range(48)])
        for part in range(2 if rows[0].positions is None else 3)
    )
    logits = model(inputs, *positions).flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=-1).item(), logits.log_softmax(1).std(
        0
    ).mean().item()


def rates(count, generator):
    succeed(f"{PRETRAIN} --max_steps 100 --out_dir base")
    base, outcomes, least = Path("base/final"), collections.Counter(), 9.0
    text = load_pretraining([Path("tokens")], (), load_tokenizer(base), 64, 0, DATA_VERSION).train
    chats = load_finetuning([str(SAMPLE_CHATS)], load_tokenizer(base), 64, 0, "utf-8", False).train
    model = load_model(base, torch.device("cpu"), torch.float32)
    starts = {"sft": judge(model, chats)[0]}
    model.load_state_dict(starting_values(model.config, 0), strict=False)
    starts["pretrain"] = judge(model, text)[0]
    for number in range(count):
        rate, steps = 10 ** (10 * number / (count - 1) - 4), round(5 * 40 ** generator.random())
        command = generator.choice([PRETRAIN, PRETRAIN, f"{SFT} --init_from base"])
        flags = f"--learning_rate {rate:.3g} --max_steps {steps} --optimizer {('muon', 'adamw')[number % 2]}"
        shutil.rmtree("run", ignore_errors=True)
        status, kind = (
            launch(f"{command} {flags} --save_interval 10 --out_dir run").status,
            command.split()[0],
        )
        log, start = Path("run/train.log").read_text("utf-8"), starts[kind]
        if status:
            lines = read_metrics(Path("run"))
            last_try = max(index for index, line in enumerate(lines) if line.get("event") == "rollback")
            end = [line["loss"] for line in lines[last_try:] if line.get("loss")][-3:]
            assert "diverged" in log and not (len(end) == 3 and max(end) < start - 0.3), (
                kind,
                flags,
                end,
                start,
            )
        else:
            model = load_model(Path("run/final"), torch.device("cpu"), torch.float32)
            loss, variation = judge(model, text if kind == "pretrain" else chats)
            assert variation > 1e-3 and loss < start + 0.3, (kind, flags, loss, start, variation)
            least = min(least, variation)
        warned = "warning: the run got" in log or "warning: the model" in log
        outcomes["failed" if status else "finished with a warning" if warned else "finished"] += 1
    print(f"{count} runs:", dict(outcomes), f"the least variation of a finished model: {least:.2g} nats")


def warm_up():
    """Import here, once, what each launch would import again."""
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())  # its own is shared by forks, and a killed one would keep it
    with contextlib.redirect_stdout(io.StringIO()):
        script(f"{PRETRAIN} --max_steps 1 --out_dir warm")
    for name in ("sft", "dpo"):
        importlib.import_module(name)
    with contextlib.suppress(ImportError):  # the nf4 runs then say what to install
        importlib.import_module("bitsandbytes")
    gc.freeze()  # or each launch's garbage collection would copy all of this process


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["faults", "rates"], default="faults")
    parser.add_argument("--count", "--kills", type=int, help="2,000 faults, or 61 rates")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="for faults")
    options = parser.parse_args()
    scratch = tempfile.mkdtemp(prefix="soak-")
    print(f"working in {scratch}, which is kept after a failure", flush=True)
    os.chdir(scratch)
    prepare_sample()
    shutil.copytree(SAMPLE_DIR, "tokens")
    shutil.copy(SAMPLE_CHATS, "chats.jsonl")
    shutil.copy(SAMPLE_PAIRS, "pairs.jsonl")
    Path("few.jsonl").write_text('{"prompt": "Who are you?", "answer": "Pebble."}\n')
    Path("held_out.jsonl").write_bytes(b"".join(SAMPLE_PAIRS.read_bytes().splitlines(True)[:4]))
    warm_up()
    if options.part == "faults":
        faults(options.count or 2000, random.Random(options.seed), options.jobs)
    else:
        rates(options.count or 61, random.Random(options.seed))
    shutil.rmtree(scratch)
