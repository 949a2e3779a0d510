"""What every script shares: flags from a dataclass, and errors that end in one message."""

import importlib
import io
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


def command(script: str) -> str:
    """How this user runs one of our scripts, for messages that say what to type."""
    return f"crialm {script}" if "crialm.launcher" in sys.modules else f"python {script}.py"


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
