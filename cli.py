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
from dataclasses import Field, dataclass, field, fields, is_dataclass, make_dataclass, replace
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, NoReturn, TextIO, TypeVar, get_args, get_origin, get_type_hints

import psutil
import tyro
from docstring_parser import parse_from_object
from tqdm import tqdm

_Settings = TypeVar("_Settings")
_as_program = ContextVar("as_program", default=False)  # and not called from other Python code
_HELP_GROUPS = ("everyday", "data", "model", "training", "speed_and_memory", "logging", "dry_run")  # in order
_LINE_SECONDS = 10
STOP_SIGNALS = "SIGTERM", "SIGHUP", "SIGBREAK"  # the last is Ctrl-Break, on Windows


class UserError(Exception):
    """A fault the user can mend. The message gives the place, the cause and the way out."""


class Stopped(SystemExit):
    """A signal has asked the program to end, and it has put its work in order. `code` is 128 + its number."""


def flag(
    scope: str = "run",
    default: Any = None,
    least: int | None = None,
    most: float | None = None,
    group: str | None = None,
) -> Any:
    """A field of a script's Settings. A number with `most` alone must be above zero.

    The trainers' scopes are in training/settings.py. `group` is its heading in --help.
    """
    return field(default=default, metadata={"scope": scope, "least": least, "most": most, "group": group})


def _as_flag(spec: Field, value: Any, kind: Any) -> Any:
    """A value from Python as the command line would give it: a path may be a string, and a list one item."""
    inner = get_args(kind)  # a tuple's item, a Literal's choices, or the members of a union
    if get_origin(kind) is Literal:
        return _as_choice(spec.name, value, choices=inner)
    if value is None:
        return None
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_as_flag(spec, item, inner[0]) for item in items)
    if spec.metadata.get("least") is not None or spec.metadata.get("most"):
        return _as_number(spec, value, whole=int in (kind, *inner))
    if isinstance(value, str | Path):
        return Path(value) if Path in (kind, *inner) else str(value)
    return value


def _as_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if isinstance(value, bool):
        value = "on" if value else "off"
    if value not in choices:
        raise UserError(f"--{name} {value} is not known. Use one of {', '.join(map(str, choices))}.")
    return value


def _as_number(spec: Field, value: Any, whole: bool) -> Any:
    least = spec.metadata["least"]
    most = spec.metadata["most"] or math.inf
    number: Any = value if isinstance(value, Real) else math.nan  # which fails every comparison
    is_large_enough = number > 0 if least is None else number >= least
    if not is_large_enough or number > most:
        wanted = "a positive number" if least is None else f"a number from {least}"
        raise UserError(f"--{spec.name} must be {wanted}, up to {most:,}, not {value!r}.")
    if whole and value % 1:
        raise UserError(f"--{spec.name} must be a whole number, not {value}.")
    return int(value) if whole else value


class _ArgumentsAreTyped(type):
    """From Python, `Settings(seed=0)` is as `--seed 0`. A dataclass cannot tell it from `Settings()`."""

    def __call__(cls, *positional: Any, **named: Any) -> Any:
        named.setdefault("typed", tuple(named))
        return super().__call__(*positional, **named)


@dataclass(frozen=True, kw_only=True)
class Flags(metaclass=_ArgumentsAreTyped):
    """Settings that know which of them were typed: a flag typed at its default value is not one left out."""

    typed: tyro.conf.Suppress[tuple[str, ...]] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        kinds = get_type_hints(type(self))
        for spec in fields(self):
            value = _as_flag(spec, getattr(self, spec.name), kinds[spec.name])
            object.__setattr__(self, spec.name, value)  # the dataclass is frozen

    def was_typed(self, name: str) -> bool:
        default = getattr(type(self), name, None)
        return name in self.typed or getattr(self, name) != default  # the second, after `replace`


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


class _ProgressLines(tqdm):
    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: notice(line) if line else None


def progress_bar(label: str, total: int, **options: Any) -> tqdm:
    """On standard error. Where that is a file, a line every ten seconds takes the place of the bar."""
    options |= {"desc": label, "total": total, "leave": False, "smoothing": 0}
    if sys.stderr.isatty():
        return tqdm(**options)
    return _ProgressLines(ncols=0, mininterval=_LINE_SECONDS, maxinterval=60, delay=_LINE_SECONDS, **options)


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
    """Handle those of these signals that the system has. Python allows that only in the main thread."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for name in names:
            number = getattr(signal, name, None)
            if not (number and in_main_thread):
                continue
            if name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:  # as under nohup
                continue
            previous = signal.signal(number, handler)
            stack.callback(signal.signal, number, previous)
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


def parse_flags(settings: Any, words: list[str]) -> Any:
    """A command line, as a script's Settings."""
    options: dict[str, Any] = {"args": words, "use_underscores": True}
    is_grouped = any(spec.metadata.get("group") for spec in fields(settings))
    if is_grouped and ("--help" in words or "-h" in words):
        markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes)
        tyro.cli(_in_groups(settings), description=settings.__doc__, config=markers, **options)  # and exits
    parsed = tyro.cli(settings, config=(tyro.conf.FlagCreatePairsOff,), **options)
    if not isinstance(parsed, Flags):
        return parsed
    names = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    return replace(parsed, typed=tuple(names))


def _in_groups(settings: Any) -> type:
    """The same flags for --help, nested by group: tyro gives a heading to each nested dataclass."""
    kinds = get_type_hints(settings, include_extras=True)
    texts: dict[str, str | None] = {}  # the string under each field
    for base in reversed(settings.__mro__):
        if is_dataclass(base):
            texts |= {found.arg_name: found.description for found in parse_from_object(base).params}
    groups: dict[str, list[Any]] = {heading: [] for heading in _HELP_GROUPS}
    for spec in fields(settings):
        kind: Any = Annotated[kinds[spec.name], tyro.conf.arg(help=texts.get(spec.name))]
        default = field(default=spec.default, default_factory=spec.default_factory)  # type: ignore[call-overload]
        groups.setdefault(spec.metadata.get("group") or "other", []).append((spec.name, kind, default))
    nested = [(heading, make_dataclass(heading, group, kw_only=True)) for heading, group in groups.items()]
    return make_dataclass("Help", nested)


def launch(main: Callable[[_Settings], object], settings: type[_Settings]) -> None:
    """Call `main` with the command line parsed into `settings`."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Chinese must get through under any locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    stdout: Any = _Outliving(sys.stdout)
    stderr: Any = _Outliving(sys.stderr)
    _as_program.set(main.__module__ == "__main__")
    try:
        with on_signals(_raise_stopped, *STOP_SIGNALS), redirect_stdout(stdout), redirect_stderr(stderr):
            main(parse_flags(settings, sys.argv[1:]))
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(printable(f"error: {place}{error.strerror or error}"))
    except KeyboardInterrupt:
        _die_of(signal.SIGINT)
    except Stopped as stop:
        _die_of(int(stop.code or 0) - 128)


def _die_of(number: int) -> NoReturn:
    """A shell goes on to its next command unless this one has died of the signal itself."""
    if _as_program.get() and os.name == "posix":
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(128 + number)
