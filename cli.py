"""What every script shares: flags from a dataclass, and errors that end in one message."""

import errno
import importlib
import io
import math
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NoReturn, TextIO, TypeVar, get_args, get_origin, get_type_hints

import psutil
import tyro

_Settings = TypeVar("_Settings")
_as_program = ContextVar("as_program", default=False)  # and not called from other Python code
STOP_SIGNALS = "SIGTERM", "SIGHUP", "SIGBREAK"  # the last is Ctrl-Break, on Windows


class UserError(Exception):
    """A fault the user can mend. The message gives the place, the cause and the way out."""


class Stopped(SystemExit):
    """A signal has asked the program to end, and it has put its work in order. `code` is 128 + its number."""


def flag(scope: str = "run", default: Any = None, least: int | None = None, most: float | None = None) -> Any:
    """A number with `most` alone must be above zero. The trainers' scopes are in training/settings.py."""
    return field(default=default, metadata={"scope": scope, "least": least, "most": most})


def _as_flag(spec: Field, value: Any, kind: Any) -> Any:
    """A value from Python as the command line would give it: a path may be a string, and a list one item."""
    name, kinds = spec.name, (kind, *get_args(kind))
    if get_origin(kind) is tuple and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_as_flag(spec, item, kinds[1]) for item in items)
    if get_origin(kind) is Literal:
        if isinstance(value, bool):
            value = "on" if value else "off"
        if value not in kinds[1:]:
            raise UserError(f"--{name} {value} is not known. Use one of {', '.join(map(str, kinds[1:]))}.")
    elif spec.metadata.get("most") and value is not None:
        least, most = spec.metadata["least"], spec.metadata["most"]
        number: Any = value if isinstance(value, Real) else math.nan
        if not (number > 0 if least is None else number >= least) or number > most:
            wanted = "a positive number" if least is None else f"a number from {least}"
            raise UserError(f"--{name} must be {wanted}, up to {most:,}, not {value!r}.")
        if int in kinds and value % 1:
            raise UserError(f"--{name} must be a whole number, not {value}.")
        return int(value) if int in kinds else value
    elif isinstance(value, str | Path):
        return Path(value) if Path in kinds else str(value)
    return value


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Settings that know which of them were given: a flag typed at its default value is not one left out."""

    typed: tyro.conf.Suppress[tuple[str, ...]] = field(default=(), repr=False, compare=False)

    def __new__(cls, *positional: Any, **named: Any) -> Any:
        flags = super().__new__(cls)
        flags.__dict__["_arguments"] = named.get("typed", tuple(named))  # from Python, an argument is typed
        return flags

    def __post_init__(self) -> None:
        object.__setattr__(self, "typed", self.__dict__.pop("_arguments"))  # the dataclass is frozen
        kinds = get_type_hints(type(self))
        for spec in fields(self):
            object.__setattr__(self, spec.name, _as_flag(spec, getattr(self, spec.name), kinds[spec.name]))

    def was_typed(self, name: str) -> bool:
        return name in self.typed or getattr(self, name) != getattr(type(self), name, None)


def flags_for(kind: type, flags: object) -> dict[str, Any]:
    """Those of `flags` that the dataclass `kind` has a field for."""
    return {spec.name: getattr(flags, spec.name) for spec in fields(kind) if hasattr(flags, spec.name)}


def printable(text: str) -> str:
    """Text from users' files must not steer their terminal."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def notice(message: str) -> None:
    """Tell the user something without touching standard output."""
    print(printable(message), file=sys.stderr, flush=True)


def shell_line(*arguments: object) -> str:
    """Quoted for this system's shell. Windows' two, cmd and PowerShell, have only double quotes in common."""
    words = [str(argument) for argument in arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w./\\:-]+", word) else f'"{word}"' for word in words)


def command(script: str, *arguments: object) -> str:
    """How this user runs one of our scripts, quoted for a shell, for messages that say what to type."""
    program = ["crialm", script] if "crialm.launcher" in sys.modules else ["python", f"{script}.py"]
    return shell_line(*program, *arguments)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    package = module.split(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"this needs the '{extra}' extra ({error}). Run: pip install {package}") from error
    except ImportError as error:
        raise UserError(
            f"{package} is installed, but does not load ({error}). "
            "Install a version of it that suits your other packages, torch above all."
        ) from error


@contextmanager
def on_signals(handler: Callable[[int, Any], Any], *names: str) -> Iterator[None]:
    """Handle those of these signals that the system has, unless they are ignored, as under nohup."""
    with ExitStack() as stack:
        for name in names if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class _Outliving:
    """A standard stream that lets the job go on once its pipe or terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):  # the last is Windows' closed pipe
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def launch_time() -> float:
    """The time.monotonic() from which a job counts: now or, for a script, when Python started."""
    age = time.time() - psutil.Process().create_time() if _as_program.get() else 0.0
    return time.monotonic() - max(0.0, age)


def _raise_stopped(number: int, _: object) -> NoReturn:
    raise Stopped(128 + number)  # an exception, so that scratch files are cleared on the way out


def launch(main: Callable[[_Settings], object], settings: type[_Settings]) -> None:
    """Call `main` with the command line parsed into `settings`."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Chinese must get through under any locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    output: Any = _Outliving(sys.stdout), _Outliving(sys.stderr)
    _as_program.set(main.__module__ == "__main__")
    unwind = on_signals(_raise_stopped, *STOP_SIGNALS)
    try:
        with unwind, redirect_stdout(output[0]), redirect_stderr(output[1]):
            parsed = tyro.cli(settings, use_underscores=True, config=(tyro.conf.FlagCreatePairsOff,))
            if isinstance(parsed, Flags):
                flags = (word[2:].partition("=")[0] for word in sys.argv[1:] if word.startswith("--"))
                object.__setattr__(parsed, "typed", tuple(flag.replace("-", "_") for flag in flags))
            main(parsed)
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(printable(f"error: {place}{error.strerror or error}"))
    except (KeyboardInterrupt, Stopped) as stop:
        number = getattr(stop, "code", 128 + signal.SIGINT) - 128
        # A shell goes on to its next command unless this one has died of the signal itself.
        if _as_program.get() and os.name == "posix":
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        sys.exit(128 + number)
