"""Run a training script under changed flags and constants, and set the runs side by side with compare.py.

    python benchmarks/sweep.py "pretrain --data_dir D --max_steps 200" "" "--learning_rate 4e-3" \\
        "training.recipe.DECAY_RATIO=0.8"

The first argument is the script with the flags that all trials share; each later one is a trial.
Every trial gets a dry run first, so that a slip in the last one does not cost the night.
"""

import argparse
import ast
import contextlib
import importlib
import io
import re
import shlex
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import compare
from cli import launch
from saved_models.weights import weights_fingerprint

CONSTANT = re.compile(r"(\w+(?:\.\w+)+)=(.*)", re.DOTALL)  # module.NAME=value


def trial(command, *more_flags):
    """Run `command` in this process, with its constants patched. Any refusal is a SystemExit."""
    script, *words = shlex.split(command)
    module = importlib.import_module(script)
    flags = []
    with contextlib.ExitStack() as stack:
        for word in words:
            if constant := CONSTANT.fullmatch(word):
                patch_constant(stack, name=constant[1], value=constant[2])
            else:
                flags.append(word)
        stack.enter_context(mock.patch.object(sys, "argv", [script, *flags, *more_flags]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        launch(module.main, module.Settings)


def patch_constant(stack, name, value):
    try:
        stack.enter_context(mock.patch(name, ast.literal_eval(value)))
    except (ImportError, AttributeError):
        sys.exit(f"error: there is no constant {name}.")
    except (ValueError, SyntaxError):
        sys.exit(f"error: {name} needs a Python literal, such as 0.5 or \\'text\\', and not {value!r}.")


def refusal(command, out_dir):
    """Why a dry run of `command` fails, if it does."""
    said = io.StringIO()  # a dry run that passes has nothing to say that the real one will not
    try:
        with contextlib.redirect_stderr(said):
            trial(command, "--out_dir", out_dir, "--dry_run")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            return stop.code
        if stop.code == 2:  # the parser has printed what is wrong with the flags
            return said.getvalue()
        raise
    except Exception as error:  # such as from a constant of the wrong type
        return f"error: {error!r}"
    return None


def main(shared, changes):
    folder = Path(tempfile.mkdtemp(prefix="sweep-"))
    runs = {str(folder / str(number)): change for number, change in enumerate(changes)}
    refusals = []
    for run, change in runs.items():
        if reason := refusal(f"{shared} {change}", run):
            refusals.append(f"trial {change!r}: {reason}")
    if refusals:
        folder.rmdir()
        sys.exit("\n".join([*refusals, "Nothing was trained."]))
    first_with = {}  # the trial that first gave these weights
    for run, change in runs.items():
        trial(f"{shared} {change}", "--out_dir", run)
        print(run, change or "(as given)", flush=True)
        twin = first_with.setdefault(weights_fingerprint(Path(run, "final")), run)
        if twin != run:  # such as from a constant that this run does not read
            print(f"warning: {run} ended with the very weights of {twin}, so its change had no effect")
    return compare.main(compare.Settings(tuple(runs)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared")
    parser.add_argument("trials", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    main(options.shared, options.trials or [""])
