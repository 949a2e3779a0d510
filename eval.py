"""Score models on text, chats, preference pairs and multiple-choice questions, side by side."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cli import Flags, UserError, flag, flags_for, launch, notice, say
from corpus.pretraining import is_data_folder
from corpus.reading.encodings import Encodings
from corpus.reading.files import files_to_score, find_files
from corpus.reading.progress import progress
from corpus.reading.reader import Reader
from corpus.reading.refusals import CHAT, TEXT
from inference.eval_data import EvalFile, read_file, read_prompts, spelled_by
from inference.eval_report import Column, Row, as_json, as_tables
from inference.generation import Generator, Sampling, continuation, fit_conversation, reply
from inference.opening import open_model
from inference.sampling import choose_sampling
from inference.scoring import Score, figures, score_file
from model import Llama
from saved_models.config_json import read_config
from saved_models.locate import find_model
from tokenizer.chat_format import Message
from tokenizer.load import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Settings(Flags):
    """Score models. A file's field names show whether it holds text, chats, preference pairs or questions."""

    data: tuple[str, ...] = ()
    """Files, folders or globs. Of a data folder or a data set, the held-out splits are scored."""
    model: tuple[str, ...] = ()
    """Run folders, checkpoints or Hugging Face names: a column each. Default: the newest finished run."""
    max_seq_len: int | None = flag(most=10**9)
    """The window, in tokens, in which all but questions are scored. Default: the models' shortest context."""
    json: bool = False
    """Print JSON instead of tables."""
    text_field: str | None = None
    """Score this field as text, in the files that have it."""
    encoding: tuple[str, ...] = ("utf-8",)
    """Such as gb18030, big5, cp1252 or utf-16: one for all the entries of --data, or one for each."""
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
    prompt_files = find_files([settings.prompts]) if settings.prompts else []
    all_files = [*filter(Path.is_file, paths.values()), *prompt_files]
    encodings = Encodings(settings.encoding, settings.data, [settings.prompts] if settings.prompts else [])
    new_reader = partial(Reader, encodings, **flags_for(Reader, settings))  # each file has its own summary
    new_reader().refuse_absent_fields(all_files, TEXT if settings.text_field else CHAT)
    files = [read_file(new_reader(), path) for path in paths.values()]
    prompts = read_prompts(new_reader(), settings.prompts) if settings.prompts else []
    for line in encodings.first_words(all_files):
        notice(line)
    if settings.show is not None:
        _show([file for file in files if file.kind == "choice"], settings.show)
        return

    names = settings.model or [str(find_model(None).parent)]
    folders = {name: find_model(name) for name in names}
    for folder in folders.values():  # so that all the models are scored on the same records
        tokenizer = load_tokenizer(folder)
        files = [spelled_by(tokenizer, file) for file in files]
    window = _choose_window(folders, files, settings.max_seq_len)

    columns = []
    for name, folder in folders.items():
        model, tokenizer = open_model(str(folder), settings.device)
        scores = _score_files(model, tokenizer, files, window)
        if prompts and not tokenizer.can_chat:
            notice(f"{name} is only pretrained, so it continues each prompt as text.")
        answers = [_answer_row(model, tokenizer, turns) for turns in prompts]
        columns.append(Column(name, _file_rows(scores), _source_rows(scores, sources), answers))
        del model  # before the next one is loaded
    print(as_json(columns, window) if settings.json else as_tables(columns, window))


def _files_of(name: str) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if is_data_folder(path) else files_to_score(name)


def _choose_window(folders: dict[str, Path], files: list[EvalFile], max_seq_len: int | None) -> int | None:
    """One for all the models, since a loss depends on how much the model sees. Questions need none."""
    if all(file.kind == "choice" for file in files):
        return None
    contexts = {name: read_config(folder).max_position_embeddings for name, folder in folders.items()}
    window = max_seq_len or min(contexts.values())
    for name, context in contexts.items():
        if context < window:
            notice(f"{name} has a context of {context:,} tokens, and may score badly in a longer window.")
    return window


def _score_files(
    model: Llama, tokenizer: Tokenizer, files: list[EvalFile], window: int | None
) -> dict[Path, Score]:
    """By each file's resolved path."""
    scores = {}
    with progress("scoring", [file.path for file in files if file.path.is_file()]) as bar:
        for file in files:
            scores[file.path.resolve()] = score_file(model, tokenizer, file, window, bar.update)
    return scores


def _file_rows(scores: dict[Path, Score]) -> list[Row]:
    """A row for each file, and one that pools the files of a kind."""
    rows: list[Row] = []
    for group in _by_kind(scores.values()):
        for score in group:
            rows.append({"file": str(score.file.path), **figures([score]), **score.picks})
        if len(group) > 1:
            rows.append({"file": None, **figures(group)})
    return rows


def _source_rows(scores: dict[Path, Score], sources: dict[str, list[Path]]) -> list[Row]:
    """A row for each name in --data, or several if its files are of several kinds."""
    rows = []
    for source, paths in sources.items():
        for group in _by_kind([scores[path.resolve()] for path in paths]):
            rows.append({"source": source, **figures(group)})
    return rows


def _by_kind(scores: Collection[Score]) -> list[list[Score]]:
    groups: dict[str, list[Score]] = {}
    for score in scores:
        groups.setdefault(score.file.kind, []).append(score)
    return list(groups.values())


def _show(files: list[EvalFile], count: int) -> None:
    if not files:
        raise UserError("--show needs multiple-choice questions in --data.")
    for file in files:
        for number, question in enumerate(file.records[:count], 1):
            say(f"{file.path}, question {number} of {len(file.records):,}")
            say(f"  prompt  {question.prompt!r}")
            for choice in question.choices:
                mark = "answer" if choice == question.answer else ""
                say(f"  {mark:6}  {' ' + choice!r}")


def _answer_row(model: Llama, tokenizer: Tokenizer, turns: list[Message]) -> Row:
    return {
        "prompt": turns[-1].content,
        "messages": [turn._asdict() for turn in turns],
        "answer": _answer(model, tokenizer, turns),
    }


def _answer(model: Llama, tokenizer: Tokenizer, turns: list[Message]) -> str:
    """What `chat.py --seed 0` answers."""
    sampling = choose_sampling(Sampling(seed=0), tokenizer)
    generator = Generator(model, tokenizer.vocab_size, sampling)
    if not tokenizer.can_chat:
        text = "\n".join(turn.content for turn in turns)
        return "".join(continuation(generator, tokenizer, text))
    try:
        turns = fit_conversation(tokenizer, turns, generator.context, free=0)
    except UserError as error:  # the other models may have room for it
        return f"(no answer: {error})"
    return "".join(reply(generator, tokenizer, turns))


if __name__ == "__main__":
    launch(main, Settings)
