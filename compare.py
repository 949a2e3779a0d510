"""Set runs side by side: one table of the settings that differ and the results, and one plot."""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cli import Flags, UserError, launch, notice, say
from runtime.curves import parents_history, whole_history
from runtime.progress import read_progress
from runtime.settings_file import Record, read_record
from saved_models.locate import list_checkpoints, run_folder_of

# These say how a run was launched or read its files.
_HIDDEN = ["out_dir", "resume", "dry_run", "report_to", "log_interval", "eval_interval", "save_interval"]
_HIDDEN += ["encoding", "skip_bad_records", "most_steps"]
_RESULTS = {"final_val_loss": "{:.4f}", "best_val_loss": "{:.4f}", "tokens": "{:,.0f}", "seconds": "{:,.0f}"}


@dataclass(frozen=True)
class Settings(Flags):
    """Set runs side by side: the settings that differ, validation loss, tokens and time."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, finished or not, or globs."""
    plot: Path | None = None
    """Draw all the curves in this file, such as runs.png."""
    csv: Path | None = None
    """Also write the table to this file."""


def main(settings: Settings) -> pd.DataFrame:
    """Print the table, and return it."""
    names = [match for name in settings.runs for match in _matches(name)]
    if not (runs := {name: _read(Path(name).expanduser()) for name in names}):
        raise UserError("name one or more run folders, such as: out/pretrain/*")
    flags = pd.DataFrame({name: _flags(record) for name, (record, _) in runs.items()}).T.fillna("")
    results = pd.DataFrame({name: _results(Path(name).expanduser(), *run) for name, run in runs.items()}).T
    table = results.join(flags.loc[:, flags.nunique() > 1]).rename_axis("run")
    shown = table.assign(**{name: table[name].map(form.format, "ignore") for name, form in _RESULTS.items()})
    say(shown.astype(object).fillna("-").to_string(index_names=False))
    _print_groups(table)

    scored_on: dict[str, list[Any]] = {
        "data, or tokenizers": [record["identity"]["data"] for record, _ in runs.values()],
        "sequence lengths": [record["settings"]["max_seq_len"] for record, _ in runs.values()],
    }
    if differing := [name for name, values in scored_on.items() if len(set(values)) > 1]:
        notice(
            f"warning: these losses are not comparable: the runs have different {' and '.join(differing)}. "
            "Score the models on one file with eval.py, and compare bits per byte."
        )
    if settings.csv:  # a spreadsheet would take a name such as "=run" for a formula
        safe = table.reset_index().replace(r"^([=+@\t\r]|-(?![\d.e-]+$))", r"'\1", regex=True)
        safe.to_csv(settings.csv, index=False, encoding="utf-8-sig")
    if settings.plot:
        _plot({name: curves for name, (_, curves) in runs.items()}, settings.plot)
    return table


def _print_groups(table: pd.DataFrame) -> None:
    """Finished runs that differ only in seed. Each group is set against the first, seed by seed."""
    finished = table[table.state.str.startswith("finished") & table.final_val_loss.notna()]
    if "seed" not in table:
        return
    varied = [name for name in table.columns if name not in ("state", "seed", *_RESULTS)]
    labels = [", ".join(f"{name} {run[name] or '-'}" for name in varied) for _, run in finished.iterrows()]
    finished = finished.assign(group=[label or "all" for label in labels]).astype({"final_val_loss": float})
    by_seed = finished.pivot_table("final_val_loss", "seed", "group", sort=False)  # a column for each group
    if (by_seed.count() < 2).all():
        return
    groups = pd.DataFrame({"seeds": by_seed.count(), "mean": by_seed.mean(), "std": by_seed.std()})
    if len(groups) > 1:
        paired = by_seed.iloc[:, 1:].sub(by_seed.iloc[:, 0], axis=0)
        groups["pairs"], groups["difference"], groups["its std"] = paired.count(), paired.mean(), paired.std()
    print("\nfinal_val_loss over seeds, and the paired difference from the first group:")
    counts = {"pairs": "{:.0f}".format}
    say(groups.to_string(na_rep="-", float_format="{:.4f}".format, formatters=counts, index_names=False))


def _matches(name: str) -> list[str]:
    """Windows' shells leave patterns to the program."""
    path = os.path.expanduser(name)
    return [name] if os.path.exists(path) else sorted(glob.glob(path)) or [name]


def _read(folder: Path) -> tuple[Record, pd.DataFrame]:
    """A run's record, and by step the figures that led to its present weights."""
    record = read_record(folder)
    if record is None:
        raise UserError(f"{folder} is not a run's folder: it has no settings.json.")
    lines = parents_history(folder, record) + whole_history(folder)
    curves = pd.DataFrame(lines, columns=["step", "loss", "val_loss", "tokens", "seconds"]).astype(float)
    curves = curves.groupby("step").last()
    # Counted back from the last line that has them, as validations and older runs log no tokens.
    settings = record["settings"]
    steady = curves.index.to_series() * settings["total_batch_size"] * settings["max_seq_len"]
    return record, curves.assign(tokens=steady + (curves.tokens - steady).ffill().bfill().fillna(0))


def _flags(record: Record) -> dict[str, str]:
    # A release recorded only the commit.
    versions = [launch.get("code") or str(launch.get("git_commit"))[:8] for launch in record["launches"]]
    flags = {"kind": record["kind"], "code": "+".join(dict.fromkeys(versions))} | record["settings"]
    flags |= record["identity"]["model"]  # as decided, such as whether the embeddings are tied
    if checkpoint := flags.get("continue_from"):
        flags |= {"continue_from": run_folder_of(Path(checkpoint)), "init_from": None}
    words = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return {
        name: " ".join(f"{word:g}" if isinstance(word, float) else str(word) for word in value)
        for name, value in words.items()
        if name not in _HIDDEN and value != [None]
    }


def _results(folder: Path, record: Record, curves: pd.DataFrame) -> dict[str, Any]:
    losses = curves.val_loss.dropna()
    stopped = "diverged" if record.get("diverged") else "unfinished"
    state = "finished" if (folder / "final").exists() else stopped
    with suppress(UserError, OSError, IndexError):  # it may have no checkpoint, or a damaged one
        if (cut := read_progress(list_checkpoints(folder)[-1]).lr_cut) != 1:
            state += f", learning rate cut to {record['settings']['learning_rate'] * cut:.2g}"
    return {
        "state": state,
        "final_val_loss": losses.get(record.get("final_step", -1), losses.iloc[-1]) if len(losses) else None,
        "best_val_loss": losses.min(),
        "tokens": curves.tokens.max(),
        "seconds": curves.seconds.max(),
    }


def _plot(runs: dict[str, pd.DataFrame], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axis, lines = figure.subplots(), []
    for curves in runs.values():
        training, validation = (curves.dropna(subset=name) for name in ("loss", "val_loss"))
        lines += axis.plot(validation.tokens, validation.val_loss, "o-", markersize=4)
        axis.plot(training.tokens, training.loss, color=lines[-1].get_color(), alpha=0.35, linewidth=1)
    axis.set(xlabel="tokens", ylabel="loss", title="validation loss, and training loss (faint)")
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.grid(alpha=0.3)
    for text in axis.legend(lines, list(runs)).get_texts():
        text.set_parse_math(False)  # a name may hold $
    try:
        figure.savefig(path)
    except ValueError as error:
        raise UserError(f"--plot {path}: {error}.") from error


if __name__ == "__main__":
    launch(main, Settings)
