"""Set runs side by side: one table of the settings that differ and the results, and one plot."""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cli import Flags, UserError, launch, notice, say
from model import ModelConfig
from runtime.curves import parents_history, whole_history
from runtime.hardware import flops_per_token
from runtime.progress import read_progress
from runtime.settings_file import Record, read_record
from saved_models.locate import list_checkpoints, run_folder_of
from storage import from_json

# These say how a run was launched or read its files.
_HIDDEN = ["out_dir", "resume", "dry_run", "report_to", "log_interval", "eval_interval", "save_interval"]
_HIDDEN += ["encoding", "skip_bad_records", "most_steps"]
_RESULTS = {  # how each is shown
    "final_val_loss": "{:.4f}",
    "best_val_loss": "{:.4f}",
    "parameters": "{:,.0f}",
    "tokens": "{:,.0f}",
    "flops": "{:.3g}",
    "seconds": "{:,.0f}",
}


@dataclass(frozen=True)
class Settings(Flags):
    """Set runs side by side: the settings that differ, validation loss, size, tokens, FLOPs and time."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, finished or not, or globs."""
    plot: Path | None = None
    """Draw all the curves in this file, such as runs.png."""
    csv: Path | None = None
    """Also write the table to this file."""


class _Run(NamedTuple):
    record: Record  # its settings.json
    curves: pd.DataFrame  # by step, the figures that led to its present weights
    folder: Path


def main(settings: Settings) -> pd.DataFrame:
    """Print the table, and return it."""
    names = [match for name in settings.runs for match in _matches(name)]
    if not names:
        raise UserError("name one or more run folders, such as: out/pretrain/*")
    runs = {name: _read(Path(name).expanduser()) for name in names}
    results = pd.DataFrame({name: _results(run) for name, run in runs.items()}).T
    flags = pd.DataFrame({name: _flags(run.record) for name, run in runs.items()}).T
    flags = flags.fillna("")
    differing = flags.loc[:, flags.nunique() > 1]
    table = results.join(differing).rename_axis("run")

    _print_table(table)
    _print_groups(table)
    _warn_if_not_comparable([run.record for run in runs.values()])
    if settings.csv:
        _write_csv(table, settings.csv)
    if settings.plot:
        _plot(runs, settings.plot)
    return table


def _matches(name: str) -> list[str]:
    """Windows' shells leave patterns to the program."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return [name]
    return sorted(glob.glob(path)) or [name]


def _read(folder: Path) -> _Run:
    record = read_record(folder)
    if record is None:
        raise UserError(f"{folder} is not a run's folder: it has no settings.json.")
    lines = parents_history(folder, record) + whole_history(folder)
    curves = pd.DataFrame(lines, columns=["step", "loss", "val_loss", "tokens", "seconds"])
    curves = curves.astype(float).groupby("step").last()
    # Validations and older runs log no tokens. Theirs are counted by updates, from a line that has them.
    settings = record["settings"]
    tokens_per_update = settings["total_batch_size"] * settings["max_seq_len"]
    by_updates = curves.index.to_series() * tokens_per_update
    offset = (curves.tokens - by_updates).ffill().bfill().fillna(0)
    return _Run(record, curves.assign(tokens=by_updates + offset), folder)


def _results(run: _Run) -> dict[str, Any]:
    losses = run.curves.val_loss.dropna()
    final_loss = None
    if len(losses):  # final/ may be an earlier checkpoint than the last
        final_step = run.record.get("final_step", -1)
        final_loss = losses.get(final_step, losses.iloc[-1])
    settings = run.record["settings"]
    shape = from_json(ModelConfig, run.record["identity"]["model"])
    per_token = flops_per_token(shape, settings["max_seq_len"], lora=bool(settings.get("lora_rank")))
    tokens = run.curves.tokens.max()
    return {
        "state": _state(run),
        "final_val_loss": final_loss,
        "best_val_loss": losses.min(),
        "parameters": run.record.get("parameters") or _stock_parameters(shape),
        "tokens": tokens,
        "flops": tokens * per_token,
        "seconds": run.curves.seconds.max(),
    }


def _stock_parameters(shape: ModelConfig) -> int:
    """For runs of older releases, which did not record their count."""
    hidden = shape.hidden_size
    kv_size = shape.num_key_value_heads * shape.head_dim
    attention = 2 * hidden * (hidden + kv_size)
    feed_forward = 3 * hidden * shape.intermediate_size
    layers = shape.num_hidden_layers * (attention + feed_forward + 2 * hidden)  # with two norms
    tables = 1 if shape.tie_word_embeddings else 2
    return layers + tables * shape.vocab_size * hidden + hidden


def _state(run: _Run) -> str:
    if (run.folder / "final").exists():
        state = "finished"
    elif run.record.get("diverged"):
        state = "diverged"
    else:
        state = "unfinished"
    with suppress(UserError, OSError, IndexError):  # it may have no checkpoint, or a damaged one
        lr_cut = read_progress(list_checkpoints(run.folder)[-1]).lr_cut
        if lr_cut != 1:
            state += f", learning rate cut to {run.record['settings']['learning_rate'] * lr_cut:.2g}"
    return state


def _flags(record: Record) -> dict[str, str]:
    """All that may differ between runs, as text."""
    versions = dict.fromkeys(_code_version(launch) for launch in record["launches"])
    flags = {"kind": record["kind"], "code": "+".join(versions)}
    flags |= record["settings"]
    flags |= record["identity"]["model"]  # as decided, such as whether the embeddings are tied
    if checkpoint := flags.get("continue_from"):
        flags["continue_from"] = run_folder_of(Path(checkpoint))
        flags["init_from"] = None
    shown = [name for name in flags if name not in _HIDDEN and flags[name] is not None]
    return {name: _as_text(flags[name]) for name in shown}


def _code_version(launch: dict[str, Any]) -> str:
    return launch.get("code") or str(launch.get("git_commit"))[:8]  # older releases recorded only the commit


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _print_table(table: pd.DataFrame) -> None:
    shown = table.astype(object)
    for name, number_format in _RESULTS.items():
        shown[name] = table[name].map(number_format.format, na_action="ignore")
    say(shown.astype(object).fillna("-").to_string(index_names=False))


def _print_groups(table: pd.DataFrame) -> None:
    """Finished runs that differ only in seed. Each group is set against the first, seed by seed."""
    if "seed" not in table:
        return
    finished = table[table.state.str.startswith("finished") & table.final_val_loss.notna()]
    varied = [name for name in table.columns if name not in ("state", "seed", *_RESULTS)]
    labels = []
    for _, run in finished.iterrows():
        label = ", ".join(f"{name} {run[name] or '-'}" for name in varied)
        labels.append(label or "all")
    finished = finished.assign(group=labels).astype({"final_val_loss": float})
    by_seed = finished.pivot_table("final_val_loss", index="seed", columns="group", sort=False)
    if (by_seed.count() < 2).all():
        return
    groups = pd.DataFrame({"seeds": by_seed.count()})
    groups["mean"] = by_seed.mean()
    groups["std"] = by_seed.std()
    if len(groups) > 1:
        first = by_seed.iloc[:, 0]
        paired = by_seed.iloc[:, 1:].sub(first, axis=0)
        groups["pairs"] = paired.count()
        groups["difference"] = paired.mean()
        groups["its std"] = paired.std()
    print("\nfinal_val_loss over seeds, and the paired difference from the first group:")
    counts = {"pairs": "{:.0f}".format}
    say(groups.to_string(na_rep="-", float_format="{:.4f}".format, formatters=counts, index_names=False))


def _warn_if_not_comparable(records: list[Record]) -> None:
    scored_on = {
        "data, or tokenizers": {record["identity"]["data"] for record in records},
        "sequence lengths": {record["settings"]["max_seq_len"] for record in records},
    }
    differing = [name for name, values in scored_on.items() if len(values) > 1]
    if differing:
        notice(
            f"warning: these losses are not comparable: the runs have different {' and '.join(differing)}. "
            "Score the models on one file with eval.py, and compare bits per byte."
        )


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    # A spreadsheet would take a name such as "=run" for a formula. A negative number stays as it is.
    safe = table.reset_index().replace(r"^([=+@\t\r]|-(?![\d.e-]+$))", r"'\1", regex=True)
    safe.to_csv(path, index=False, encoding="utf-8-sig")  # with the BOM, Excel reads it as UTF-8


def _plot(runs: dict[str, _Run], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axis = figure.subplots()
    lines = []
    for run in runs.values():
        validation = run.curves.dropna(subset="val_loss")
        [line] = axis.plot(validation.tokens, validation.val_loss, "o-", markersize=4)
        training = run.curves.dropna(subset="loss")
        axis.plot(training.tokens, training.loss, color=line.get_color(), alpha=0.35, linewidth=1)
        lines.append(line)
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
