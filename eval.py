"""Score models on text, chats and multiple-choice questions, and set their answers side by side."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import chat
from cli import UserError, launch, notice
from corpus import record_shapes as shapes
from corpus.files import container, find_files, progress
from corpus.pretraining import held_out_tokens, is_data_folder
from corpus.reader import Reader
from corpus.records import BadRecord
from inference import questions
from inference.generation import Generator, Sampling, continuation, fit_conversation, reply
from inference.opening import is_only_pretrained, open_model
from inference.prompts import read_prompts
from inference.report import Report
from inference.scoring import score_file
from model import Llama
from tokenizer.chat_format import Message
from tokenizer.codec import Tokenizer, load_tokenizer
from training.locate import find_model

__all__ = ["Settings", "main"]
_PEEK = 20  # records looked at to tell what a file holds


@dataclass
class Settings:
    """Score models. Each file's records show whether it holds text, chats or multiple-choice questions."""

    data: list[str] = field(default_factory=list)
    """Files, folders or globs. Of a data folder, the held-out split is scored."""
    model: list[str] | None = None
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


def main(settings: Settings) -> None:
    if not (settings.data or settings.prompts):
        raise UserError("--data names no file. Give text, chat or multiple-choice files, or --prompts.")
    if settings.text_field and (settings.prompt_field or settings.answer_field):
        raise UserError(
            "--text_field scores text, and --prompt_field and --answer_field chats. Give one kind."
        )
    sources = _find_sources(_names(settings.data))
    kinds = {path: _kind(path, settings) for paths in sources.values() for path in paths}
    prompts = read_prompts(_reader(settings), Path(settings.prompts).expanduser()) if settings.prompts else []
    folders = {name: find_model(name) for name in _names(settings.model)}
    if not folders:
        newest = find_model(None)
        folders = {str(newest.parent): newest}
    for folder in folders.values():  # a refusal should not wait until the other models are scored
        for path in filter(is_data_folder, kinds):
            held_out_tokens(path, load_tokenizer(folder))

    report = Report(sources, kinds, prompts)
    for name, folder in folders.items():
        model, tokenizer = open_model(str(folder), settings.device)
        scores = {}
        with progress("scoring", [path for path in kinds if path.is_file()]) as bar:
            for path, kind in kinds.items():
                reader = _reader(settings)
                scores[path] = score_file(model, tokenizer, reader, path, kind, bar.update)
                for line in [] if report.scores else reader.summary():  # the same for every model
                    notice(f"{path}: {line}")
                if not scores[path].sums:
                    raise UserError(f"{path}: holds nothing to score. Leave it out of --data.")
        raw = is_only_pretrained(folder)
        if raw and prompts:
            notice(f"{name} is only pretrained, so it continues each prompt as text.")
        report.scores[name] = scores
        report.answers[name] = [_answer(model, tokenizer, prompt, raw) for prompt in prompts]
        del model  # before the next one is loaded
    print(report.json() if settings.json else report.markdown())


def _names(value: list[str] | str | Path | None) -> list[str]:
    """From Python, one name may stand for a list of them."""
    return [str(value)] if isinstance(value, str | Path) else [str(name) for name in value or []]


def _find_sources(names: list[str]) -> dict[str, list[Path]]:
    """The files of each name in --data. A data folder counts as one file."""
    sources = {}
    spellings: dict[Path, Path] = {}  # so that a file which is named twice is scored once
    for name in names:
        path = Path(name).expanduser()
        paths = [path] if is_data_folder(path) else find_files([name])
        sources[name] = [spellings.setdefault(path.resolve(), path) for path in paths]
    return sources


def _reader(settings: Settings) -> Reader:
    reader = Reader(settings.encoding, settings.skip_bad_records, settings.text_field)
    reader.prompt_field = settings.prompt_field
    reader.answer_field = settings.answer_field
    return reader


def _answer(model: Llama, tokenizer: Tokenizer, prompt: str, raw: bool) -> str:
    """What `chat.py --seed 0 --prompt PROMPT` prints."""
    usual = chat.Settings()
    generator = Generator(model, tokenizer.vocab_size, Sampling(usual.temperature, usual.top_k), seed=0)
    if raw:
        return "".join(continuation(generator, tokenizer, prompt, usual.max_new_tokens))
    try:
        messages = fit_conversation(tokenizer, [Message("user", prompt)], generator.context, 0)
    except UserError as error:  # the other models may have room for it
        return f"(no answer: {error})"
    return "".join(reply(generator, tokenizer, messages, usual.max_new_tokens))


def _kind(path: Path, settings: Settings) -> str:
    """One of "held_out", "text", "chat" and "choice", by the file's first records."""
    if is_data_folder(path):
        return "held_out"
    if settings.text_field:
        return "text"
    if settings.prompt_field or settings.answer_field:
        return "chat"
    reader = _reader(settings)
    if questions.holds_questions(reader, path, _PEEK):
        return "choice"
    for _, record in islice(reader.records(path, questions.HEADERS + shapes.TEXT_HEADERS), _PEEK):
        # A field named by an answer's letter: a question with the choice "text" passed for the header.
        misread = container(path) == "table" and len(record) >= 5 and len(record.keys() & set("abcd")) == 1
        if misread or questions.is_question(record):
            return "choice"
        with suppress(BadRecord):
            if "text" not in record and shapes.to_messages(shapes.instances(record)[0]):
                return "chat"
    return "text"


if __name__ == "__main__":
    launch(main, Settings)
