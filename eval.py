"""Score models on text, chats, preference pairs and multiple-choice questions, side by side."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from cli import Flags, UserError, flag, flags_for, launch, notice, say
from corpus.pretraining import is_data_folder
from corpus.reading.files import files_to_score, progress
from corpus.reading.reader import Reader
from inference.eval_data import EvalFile, read_file, read_prompts, spelled_by
from inference.generation import Generator, Sampling, continuation, fit_conversation, reply
from inference.markdown import markdown_table
from inference.opening import open_model
from inference.scoring import Score, figures, score_file
from model import Llama
from saved_models.locate import find_model
from tokenizer.chat_format import Message
from tokenizer.load import Tokenizer, load_tokenizer

_Column = dict[str, list[dict[str, Any]]]  # one model's results, sources and answers, as the JSON has them
_MEASURES = {  # the table's name and format for each
    "accuracy": ("accuracy", ".1%"),
    "accuracy_norm": ("length-normalised", ".1%"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ",.2f"),
}


@dataclass(frozen=True)
class Settings(Flags):
    """Score models. A file's field names show whether it holds text, chats, preference pairs or questions."""

    data: tuple[str, ...] = ()
    """Files, folders or globs. Of a data folder or a data set, the held-out splits are scored."""
    model: tuple[str, ...] = ()
    """Run folders, checkpoints or Hugging Face names: a column each. Default: the newest finished run."""
    json: bool = False
    """Print JSON instead of tables."""
    text_field: str | None = None
    """Score this field of every record as text."""
    encoding: str = "utf-8"
    """Of the files, such as gb18030."""
    skip_bad_records: bool = False
    """Count unreadable records and go on."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps (Apple's GPU)."""
    prompt_field: str | None = None
    """The field that holds the prompt, where it is not recognised."""
    answer_field: str | None = None
    """The field that holds the answer, where it is not recognised."""
    prompts: Path | None = None
    """Put these to each model: a .txt file with a prompt on each line, or records of prompts or chats."""
    show: int | None = flag(most=10**9)
    """Print this many questions of each file as they are scored, with the answer marked, and exit."""


def main(settings: Settings) -> None:
    if not (settings.data or settings.prompts):
        raise UserError("--data names no file. Give text, chats, pairs or questions, or --prompts.")
    if settings.text_field and (settings.prompt_field or settings.answer_field):
        raise UserError("--text_field scores text, --prompt_field and --answer_field chats. Give one kind.")
    sources = {name: _files_of(name) for name in settings.data or ()}
    paths = {path.resolve(): path for named in sources.values() for path in named}  # each file once
    reading = flags_for(Reader, settings)
    files = [read_file(Reader(**reading), path) for path in paths.values()]
    if settings.show is not None:
        return _show([file for file in files if file.kind == "choice"], settings.show)
    prompts = read_prompts(Reader(**reading), settings.prompts) if settings.prompts else []
    folders = {name: find_model(name) for name in settings.model or [str(find_model(None).parent)]}
    for tokenizer in map(load_tokenizer, folders.values()):  # so that all are scored on the same records
        files = [spelled_by(tokenizer, file) for file in files]

    columns: dict[str, _Column] = {}
    for name, folder in folders.items():
        model, tokenizer = open_model(str(folder), settings.device)
        with progress("scoring", [path for path in paths if path.is_file()]) as bar:
            scores = {file.path.resolve(): score_file(model, tokenizer, file, bar.update) for file in files}
        column = columns[name] = {"results": [], "sources": [], "answers": []}
        for group in _by_kind(scores.values()):
            column["results"] += [{"file": str(s.file.path), **figures([s]), **s.picks} for s in group]
            if len(group) > 1:
                column["results"].append({"file": None, **figures(group)})
        for source, named in sources.items():
            groups = _by_kind([scores[path.resolve()] for path in named])
            column["sources"] += [{"source": source, **figures(group)} for group in groups]
        if prompts and not tokenizer.can_chat:
            notice(f"{name} is only pretrained, so it continues each prompt as text.")
        for turns in prompts:
            asked = {"prompt": turns[-1].content, "messages": [turn._asdict() for turn in turns]}
            column["answers"].append(asked | {"answer": _answer(model, tokenizer, turns)})
        del model  # before the next one is loaded
    print(_json(columns) if settings.json else _tables(columns))


def _files_of(name: str) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if is_data_folder(path) else files_to_score(name)


def _by_kind(scores: Collection[Score]) -> list[list[Score]]:
    kinds = dict.fromkeys(score.file.kind for score in scores)
    return [[score for score in scores if score.file.kind == kind] for kind in kinds]


def _show(files: list[EvalFile], count: int) -> None:
    if not files:
        raise UserError("--show needs multiple-choice questions in --data.")
    for file in files:
        for number, (prompt, choices, answer) in enumerate(file.records[:count], 1):
            say(f"{file.path}, question {number} of {len(file.records):,}", f"  prompt  {prompt!r}")
            say(*(f"  {'answer' if choice == answer else '':6}  {' ' + choice!r}" for choice in choices))


def _answer(model: Llama, tokenizer: Tokenizer, turns: list[Message]) -> str:
    """What `chat.py --seed 0` answers."""
    generator = Generator(model, tokenizer.vocab_size, Sampling(seed=0))
    if not tokenizer.can_chat:
        return "".join(continuation(generator, tokenizer, "\n".join(turn.content for turn in turns)))
    try:
        turns = fit_conversation(tokenizer, turns, generator.context, 0)
    except UserError as error:  # the other models may have room for it
        return f"(no answer: {error})"
    return "".join(reply(generator, tokenizer, turns))


def _json(columns: dict[str, _Column]) -> str:
    lists: _Column = {"results": [], "sources": [], "answers": []}
    for name, part in product(columns, lists):
        lists[part] += [row | {"model": name} for row in columns[name][part]]
    text = json.dumps(lists, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)  # json escapes only C0


def _tables(columns: dict[str, _Column]) -> str:
    """Each name in --data has a line for each measure."""
    scores = [["data", "size", "measure", "chance", *columns]]
    for rows in zip(*(column["sources"] for column in columns.values()), strict=True):
        first = rows[0]
        unit = next(unit for unit in ("questions", "pairs", "bytes") if unit in first)
        opening = [first["source"], f"{first[unit]:,} {unit}"]
        for measure in filter(first.__contains__, _MEASURES):
            chance = f"{first['chance']:.1%}" if measure.startswith("accuracy") else ""
            scores.append([*opening, _MEASURES[measure][0], chance, *(_cell(row, measure) for row in rows)])
            opening = ["", ""]
    answers = [["prompt", *columns]]
    for rows in zip(*(column["answers"] for column in columns.values()), strict=True):
        prompt = "\n".join(turn["content"] for turn in rows[0]["messages"])
        answers.append([prompt, *(row["answer"] for row in rows)])
    return "\n\n".join(markdown_table(table) for table in (scores, answers) if len(table) > 1)


def _cell(row: dict[str, Any], measure: str) -> str:
    values = [value for value in (row[measure], row.get(f"{measure}_stderr")) if value is not None]
    return " ± ".join(format(value, _MEASURES[measure][1]) for value in values) or "-"


if __name__ == "__main__":
    launch(main, Settings)
