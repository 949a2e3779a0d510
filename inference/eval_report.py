"""What eval.py prints: Markdown tables with a column for each model, or JSON."""

import json
import re
from typing import Any, NamedTuple

from inference.markdown import markdown_table

Row = dict[str, Any]  # as the JSON has it

_MEASURES = {  # the table's name and number format for each
    "accuracy": ("accuracy", ".1%"),
    "accuracy_norm": ("length-normalised", ".1%"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ",.2f"),
}


class Column(NamedTuple):
    """All that was found for one model."""

    model: str
    results: list[Row]  # by file
    sources: list[Row]  # by name in --data
    answers: list[Row]  # by prompt


def as_json(columns: list[Column], window: int | None) -> str:
    report: dict[str, Any] = {"max_seq_len": window, "results": [], "sources": [], "answers": []}
    for column in columns:
        named = {"model": column.model}
        report["results"] += [row | named for row in column.results]
        report["sources"] += [row | named for row in column.sources]
        report["answers"] += [row | named for row in column.answers]
    text = json.dumps(report, ensure_ascii=False)
    # json leaves these control characters as they are, and they could steer a terminal.
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def as_tables(columns: list[Column], window: int | None) -> str:
    parts = []
    if columns[0].sources:
        parts.append(_score_table(columns))
    if window:
        parts.append(f"Losses are scored in windows of {window:,} tokens (--max_seq_len).")
    if columns[0].answers:
        parts.append(_answer_table(columns))
    return "\n\n".join(parts)


def _score_table(columns: list[Column]) -> str:
    """Each name in --data has a line for each measure."""
    models = [column.model for column in columns]
    table = [["data", "size", "measure", "chance", *models]]
    for index, source in enumerate(columns[0].sources):  # all the columns have the same sources
        unit = next(unit for unit in ("questions", "pairs", "bytes") if unit in source)
        opening = [source["source"], f"{source[unit]:,} {unit}"]
        for measure, (title, _) in _MEASURES.items():
            if measure not in source:
                continue
            chance = f"{source['chance']:.1%}" if measure.startswith("accuracy") else ""
            cells = [_cell(column.sources[index], measure) for column in columns]
            table.append([*opening, title, chance, *cells])
            opening = ["", ""]  # only a source's first line names it
    return markdown_table(table)


def _cell(row: Row, measure: str) -> str:
    _, number_format = _MEASURES[measure]
    if row[measure] is None:
        return "-"
    text = format(row[measure], number_format)
    stderr = row.get(f"{measure}_stderr")
    return text if stderr is None else f"{text} ± {stderr:{number_format}}"


def _answer_table(columns: list[Column]) -> str:
    models = [column.model for column in columns]
    table = [["prompt", *models]]
    for index, asked in enumerate(columns[0].answers):
        prompt = "\n".join(turn["content"] for turn in asked["messages"])
        answers = [column.answers[index]["answer"] for column in columns]
        table.append([prompt, *answers])
    return markdown_table(table)
