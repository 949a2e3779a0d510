"""What every script shares: flags from a dataclass, and errors that end in one message."""

import importlib
import io
import shlex
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import tyro

_Settings = TypeVar("_Settings")


class UserError(Exception):
    """A fault the user can mend. The message gives the place, the cause and the way out."""


def notice(message: str) -> None:
    """Tell the user something without touching standard output."""
    print(message, file=sys.stderr, flush=True)


def command(script: str, *arguments: object) -> str:
    """How this user runs one of our scripts, quoted for a shell, for messages that say what to type."""
    program = ["crialm", script] if "crialm.launcher" in sys.modules else ["python", f"{script}.py"]
    return shlex.join([*program, *map(str, arguments)])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs the '{extra}' extra ({error}). Run: pip install {module.split('.')[0]}"
        ) from error


def launch(main: Callable[[_Settings], None], settings: type[_Settings]) -> None:
    """Call `main` with the command line parsed into `settings`."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Chinese must get through under any locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        main(tyro.cli(settings, use_underscores=True, config=(tyro.conf.FlagCreatePairsOff,)))
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {place}{error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
