"""Opens a tokenizer with its chat format. A folder means here what it means to transformers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cli import UserError
from storage import read_json
from tokenizer.base import Tokenizer
from tokenizer.chat_format import ChatFormat
from tokenizer.chat_template import Template
from tokenizer.pieces import BARE_CONFIG, PieceTokenizer
from tokenizer.published import PublishedTokenizer

_PIECES = "tokenizer.model"
_JSON = "tokenizer.json"


def load_tokenizer(path: Path) -> Tokenizer:
    """Open a tokenizer's file, a data folder, a checkpoint or a published model's folder."""
    if not path.is_dir() and path.name not in (_PIECES, _JSON):
        return PieceTokenizer(path.read_bytes(), str(path))
    folder = path if path.is_dir() else path.parent
    try:
        return _open(folder, path)
    except (TypeError, AttributeError, KeyError, UnicodeError) as error:
        raise UserError(
            f"{folder}: one of the tokenizer's files holds a value of the wrong kind ({error!r}). "
            "Correct it, or copy the files again."
        ) from error


def _open(folder: Path, named: Path) -> Tokenizer:
    """`named` is `folder`, or a file in it."""
    record = _read(folder / "chat_format.json")  # only our own folders have one
    config = _read(folder / "tokenizer_config.json")
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
    special_tokens = _special_tokens(folder, config)
    files = _vocabulary_files(folder, named, record)
    is_described = files[0].name == _JSON or _describes_pieces(config)

    tokenizer = _open_vocabulary(files, (config if is_described else BARE_CONFIG) | special_tokens)
    stands_for = record.get("stands_for", {})  # an export's file differs by the paths that it has lost
    tokenizer.fingerprint = stands_for.get(tokenizer.fingerprint, tokenizer.fingerprint)
    tokenizer.generation = _read(folder / "generation_config.json")
    if is_described:
        stop_ids = tokenizer.generation.get("eos_token_id", record.get("stop_ids"))
        tokenizer.chat = _chat_format(tokenizer, config.get("chat_template"), stop_ids, folder)
    tokenizer.can_chat = _can_chat(folder.resolve(), record)
    return tokenizer


def _special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """How eos_token and its like are spelled. tokenizer_config.json has the last word."""
    spellings = {}
    for source in (_read(folder / "special_tokens_map.json"), config):
        for name, token in source.items():
            if name.endswith("_token") and token:
                spellings[name] = token["content"] if isinstance(token, dict) else token
    return spellings


def _vocabulary_files(folder: Path, named: Path, record: dict[str, Any]) -> list[Path]:
    """The preferred one first. Elsewhere than in our own folders, tokenizer.json is the newer of the two."""
    preferred = record.get("vocabulary", _PIECES) if record else _JSON
    names = (_JSON, _PIECES) if preferred == _JSON else (_PIECES, _JSON)
    candidates = [folder / name for name in names] if named == folder else [named]
    files = [file for file in candidates if file.exists()]
    if not files:
        raise UserError(f"{named}: found no {_PIECES} or {_JSON}. Name a data or model folder.")
    return files


def _describes_pieces(config: dict[str, Any]) -> bool:
    """Whether a tokenizer_config.json tells how its SentencePiece model is used, and above all about BOS."""
    if "add_bos_token" in config or config.get("chat_template"):
        return True
    # BOS is the default of LLaMA's class alone. Another's, such as ChatGLM's, is in code we never run.
    tokenizer_class = str(config.get("tokenizer_class", "llama"))
    return bool(config) and "llama" in tokenizer_class.lower()


def _open_vocabulary(files: list[Path], config: dict[str, Any]) -> Tokenizer:
    """The first of `files` that holds every token."""
    for path in files:
        if path.name == _JSON:
            return PublishedTokenizer(path, config)
        tokenizer = PieceTokenizer(path.read_bytes(), str(path), config)
        known = {*tokenizer.controls.values(), *tokenizer.symbols.values()}
        if _added_tokens(path.parent, config) <= known:
            return tokenizer
    raise UserError(
        f"{path} lacks tokens that were added later. Use a {_JSON} that holds them or, to do without them, "
        "copy this file to a folder of its own."
    )


def _added_tokens(folder: Path, config: dict[str, Any]) -> set[str]:
    """transformers saves them beside a SentencePiece model, which it never rewrites."""
    listed = _read(folder / _JSON).get("added_tokens", [])
    listed += config.get("added_tokens_decoder", {}).values()
    spellings = {token["content"] for token in listed}
    return spellings.union(_read(folder / "added_tokens.json"))


def _chat_format(tokenizer: Tokenizer, template: Any, stop_ids: Any, folder: Path) -> ChatFormat:
    """`template` and `stop_ids` are as the model's JSON files give them: absent, one or a list."""
    if not isinstance(stop_ids, list):
        stop_ids = [stop_ids]
    stops = []
    for index in dict.fromkeys([tokenizer.eos_id, *stop_ids]):
        if type(index) is int and index in tokenizer.controls:
            stops.append(index)
    if isinstance(template, list):
        by_name = {entry["name"]: entry["template"] for entry in template}
        template = by_name.get("default")
    if not template:
        return _plain_format(tokenizer, stops)
    try:
        return Template(template, tokenizer.controls, tokenizer.config).chat_format(stops)
    except ValueError as error:
        raise UserError(
            f"{folder}: its chat template is not a fixed prefix and suffix for each role ({error}). "
            "For plain 'User:' and 'Assistant:' turns, remove the template from a copy of the folder."
        ) from error


def _plain_format(tokenizer: Tokenizer, stop_ids: list[int]) -> ChatFormat:
    """For a base model: words that it has seen, where a control token would mean a new document."""
    return ChatFormat(
        prefix={"system": tokenizer.bos, "user": ["User: "], "assistant": ["Assistant:"]},
        suffix={"system": ["\n\n"], "user": ["\n\n"], "assistant": [tokenizer.eos_id]},
        stop_ids=stop_ids,
        start=tokenizer.bos,
        lead=" ",
    )


def _can_chat(folder: Path, record: dict[str, Any]) -> bool:
    """Older releases did not store it. Their final/ or checkpoint is judged by the run in which it lies."""
    if "can_chat" in record:
        return bool(record["can_chat"])
    place = folder.parent if folder.parent.name == "checkpoints" else folder
    if place.name in ("final", "checkpoints"):
        with suppress(OSError, UserError):  # a damaged record must not keep the model from opening
            return read_json(place.with_name("settings.json"), "kind")["kind"] != "pretrain"
    return True


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
