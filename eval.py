"""Score a model on text, on conversations or on multiple-choice questions."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from cli import UserError, launch, notice
from corpus import shapes
from corpus.files import container, find_files
from corpus.progress import progress
from corpus.reader import Reader
from corpus.records import BadRecord
from inference import questions
from inference.opening import open_model
from inference.report import figures, table
from inference.scoring import choice_losses, summed_loss
from model import Llama
from tokenizer.chat_format import encode_chat
from tokenizer.codec import Tokenizer

_PEEK = 20  # records looked at to tell what a file holds


@dataclass
class Settings:
    """Score a model. Each file's records show whether it holds text, chats or multiple-choice questions."""

    data: list[str]
    """Files, folders or globs."""
    model: str | None = None
    """A run folder, a checkpoint or a Hugging Face name. Default: the newest finished run."""
    json: bool = False
    """Print JSON instead of tables."""
    text_field: str | None = None
    """Score this field of every record as text."""
    encoding: str = "utf-8"
    """Of the files, such as gb18030."""
    skip_bad_records: bool = False
    """Count unreadable records and go on."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1, ..."""


def main(settings: Settings) -> None:
    if not settings.data:
        raise UserError("--data names no file. Give text, chat or multiple-choice files.")
    files = {path: _kind(path, settings) for path in find_files(settings.data)}
    model, tokenizer = open_model(settings.model, settings.device)
    results: dict[str, list[dict[str, Any]]] = {kind: [] for kind in files.values()}
    totals: dict[str, Counter[str]] = {kind: Counter() for kind in results}
    with progress("scoring", list(files)) as bar:
        for path, kind in files.items():
            reader = Reader(settings.encoding, settings.skip_bad_records, settings.text_field, bar.update)
            sums: Counter[str] = Counter()
            picks: dict[str, list[int]] = {}
            for scores in _score(model, tokenizer, reader, path, kind, picks):
                sums.update(scores, records=1)
            for reason, count in reader.counts.items():
                notice(f"{path}: {reason}: {count:,}")
            if not sums:
                raise UserError(f"{path}: holds nothing to score. Leave it out of --data.")
            totals[kind].update(sums)
            results[kind].append({"file": str(path), "kind": kind, **figures(kind, sums), **picks})
    for kind, rows in results.items():
        if len(rows) > 1:
            rows.append({"file": None, "kind": kind, **figures(kind, totals[kind])})
    if settings.json:
        print(json.dumps({"results": [row for rows in results.values() for row in rows]}, ensure_ascii=False))
    else:
        print("\n\n".join(map(table, results.values())))


def _score(
    model: Llama, tokenizer: Tokenizer, reader: Reader, path: Path, kind: str, picks: dict[str, list[int]]
) -> Iterator[dict[str, Any]]:
    """What each record adds to the sums. The choices that the model makes are appended to `picks`."""
    if kind == "text":
        for _, text in reader.documents(path):
            ids = [tokenizer.start_id, *tokenizer.encode(text)]
            loss = summed_loss(model, ids, [True] * len(ids))
            yield {"loss": loss, "tokens": len(ids) - 1, "bytes": len(text.encode())}
    elif kind == "chat":
        for _, messages in reader.conversations(path):
            ids, trained = encode_chat(tokenizer, messages)
            yield {"loss": summed_loss(model, ids, trained), "tokens": sum(trained[1:])}
    else:
        for question in questions.read_questions(reader, path):
            losses = choice_losses(model, tokenizer, question)
            per_character = [
                loss / len(choice) for loss, choice in zip(losses, question.choices, strict=True)
            ]
            scores = {"chance": 1 / len(losses)}
            for suffix, costs in (("", losses), ("_norm", per_character)):
                pick = costs.index(min(costs))
                picks.setdefault(f"picks{suffix}", []).append(pick)
                scores[f"accuracy{suffix}"] = pick == question.answer
            yield scores


def _kind(path: Path, settings: Settings) -> str:
    """One of "text", "chat" and "choice", by the file's first records."""
    if settings.text_field:
        return "text"
    reader = Reader(settings.encoding, settings.skip_bad_records)
    with suppress(UserError):  # questions with no header show only by their answers
        for _, record in islice(reader.records(path, questions.HEADERS, questions.COLUMNS), _PEEK):
            with suppress(BadRecord):
                questions.to_question(record)
                return "choice"
    for _, record in islice(reader.records(path, questions.HEADERS + shapes.TEXT_HEADERS), _PEEK):
        # A field named by an answer's letter: a question with the choice "text" passed for the header.
        misread = container(path) == "table" and len(record) >= 5 and len(record.keys() & set("abcd")) == 1
        if misread or any(names <= record.keys() for names in questions.HEADERS):
            return "choice"
        with suppress(BadRecord):
            if "text" not in record and shapes.to_messages(record):
                return "chat"
    return "text"


if __name__ == "__main__":
    launch(main, Settings)
