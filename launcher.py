"""The installed command: `crialm pretrain ...` does what `python pretrain.py ...` does in a checkout."""

import argparse
import runpy
import sys
from pathlib import Path

_SCRIPTS = ("data_process", "pretrain", "sft", "dpo", "chat", "eval", "compare", "export")


def main() -> None:
    parser = argparse.ArgumentParser("crialm", usage=f"crialm {{{','.join(_SCRIPTS)}}} [--help] ...")
    parser.add_argument("script", choices=_SCRIPTS)
    parser.parse_args(sys.argv[1:2])  # the other words are the script's
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))
    script = str(folder / f"{sys.argv.pop(1)}.py")
    runpy.run_path(script, run_name="__main__")
