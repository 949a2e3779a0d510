"""Reading metrics.jsonl, and drawing loss.png from it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from saved_models.locate import run_folder_of, step_of
from saved_models.weights import is_same_model

EARLIER_METRICS = "earlier_metrics.jsonl"  # of the runs that this one continues, up to the branch
_CURVES = {"loss": ("training", "-"), "val_loss": ("validation", "-g")}
_MARKS = {"skip": "tab:orange", "rollback": "tab:red"}


def read_metrics(folder: Path, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
    if not (folder / name).exists():
        return []
    records = []
    for line in (folder / name).read_bytes().splitlines():
        with suppress(ValueError):  # a line torn by a kill
            records.append(json.loads(line))
    return records


def whole_history(folder: Path) -> list[dict[str, Any]]:
    """The lines that led to the present weights: a parent's, and none that a rollback or resume undid."""
    kept = read_metrics(folder, EARLIER_METRICS)
    for record in read_metrics(folder):
        if "to_step" in record:
            kept = [earlier for earlier in kept if earlier["step"] <= record["to_step"]]
        else:
            kept.append(record)
    return kept


def parents_history(folder: Path, record: dict[str, Any]) -> list[dict[str, Any]]:
    """Up to the branch, if the parent is still where it was. None is needed once the run has its copy."""
    branch = Path(record["settings"].get("continue_from") or "")
    if (folder / EARLIER_METRICS).exists() or not is_same_model(branch, record["identity"]["parent"]):
        return []
    return [line for line in whole_history(run_folder_of(branch)) if line["step"] <= step_of(branch)]


def series(lines: list[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def plot(axis: Any, lines: list[dict[str, Any]], label: str, *keys: str) -> None:
    for key in keys:
        if points := series(lines, key):
            name, style = _CURVES.get(key, (None, "-"))
            marker = "o" if key == "val_loss" or len(points) == 1 else ""  # one point makes no line
            steps, values = zip(*points, strict=True)
            axis.plot(steps, values, marker + style, label=name, linewidth=1.2, markersize=4)
    axis.set_ylabel(label)
    axis.grid(alpha=0.3)


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and not needed before the first update

    everything = read_metrics(folder)
    kept = whole_history(folder)
    figure = Figure(figsize=(8, 6))
    figure.subplots_adjust(left=0.11, right=0.97, top=0.97, bottom=0.08, hspace=0.1)
    loss, lr, norm = figure.subplots(3, sharex=True, height_ratios=(3, 1, 1))
    plot(loss, kept, "loss", "loss", "val_loss")
    plot(lr, kept, "learning rate", "lr")
    plot(norm, kept, "gradient norm", "grad_norm")
    for event, colour in _MARKS.items():
        if steps := [line["step"] for line in everything if line.get("event") == event]:
            loss.vlines(steps, 0, 1, colour, "dotted", label=event, transform=loss.get_xaxis_transform())
    norm.set_xlabel("step")
    loss.legend()
    figure.savefig(folder / ".loss.png")  # and then renamed, so that a viewer never meets half a picture
    (folder / ".loss.png").replace(folder / "loss.png")
