"""What a run records of each launch: the command, the machine's software, and the code that it ran."""

import hashlib
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from cli import shell_line
from training.config import Plan
from training.settings import TrainSettings

_SOURCE_TREE = Path(__file__).resolve().parent.parent
_PACKAGES = ("torch", "numpy", "sentencepiece", "safetensors")


def this_launch(settings: TrainSettings, plan: Plan) -> tuple[dict[str, Any], bytes]:
    """Its entry in the record, and the diff that gives its code from the commit. `git apply` takes that."""
    files = _imported_files()
    script = sys.modules.get(type(settings).__module__)  # a fork's may lie outside the source tree
    hashed = [*files, Path(getattr(script, "__file__", None) or "")]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in hashed if path.is_file()))
    commit = _git("rev-parse", "--verify", "-q", "HEAD").decode().strip()
    diff = _uncommitted_changes(files) if commit and files else b""
    launch = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": shell_line(*sys.argv),
        "directory": str(Path.cwd()),
        "gpu": torch.cuda.get_device_name(plan.device) if plan.device.type == "cuda" else None,
        "ranks": plan.ranks,
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in _PACKAGES},
        "git_commit": commit or None,
        "git_modified": bool(diff) if commit else None,
        "code": code.hexdigest()[:8],
    }
    return launch, diff


def _uncommitted_changes(files: list[Path]) -> bytes:
    names = [path.relative_to(_SOURCE_TREE).as_posix() for path in files]
    plain_diff = ["diff", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/"]
    diff = _git(*plain_diff, "HEAD", "--", *names)
    untracked = _git("ls-files", "-z", "--others", "--exclude-standard", "--", *names)
    for name in untracked.split(b"\0")[:-1]:
        diff += _git(*plain_diff, "--no-index", "--", "/dev/null", name.decode())
    return diff


def _imported_files() -> list[Path]:
    """Those of the source tree, and not of a virtual environment in it. Other files may hold secrets."""
    # Through __dict__, since asking a lazy module for an attribute would import it.
    names = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    paths = {Path(name).resolve() for name in names if name and "site-packages" not in name}
    return sorted(path for path in paths if path.is_relative_to(_SOURCE_TREE) and path.suffix == ".py")


def _git(*arguments: str) -> bytes:
    """Of the source tree itself, never of a repository that an installed copy happens to lie in."""
    git = ["git", "--no-optional-locks", "-C", str(_SOURCE_TREE), "--git-dir", ".git", "--work-tree", "."]
    try:
        return subprocess.run([*git, *arguments], capture_output=True).stdout
    except OSError:  # no git
        return b""
