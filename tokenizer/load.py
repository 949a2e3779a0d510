"""Opens a tokenizer with its chat format. A folder means here what it means to transformers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cli import UserError
from storage import read_json
from tokenizer.base import Tokenizer
from tokenizer.chat_format import ChatFormat, Parts
from tokenizer.chat_template import Template
from tokenizer.pieces import BARE_CONFIG, PieceTokenizer
from tokenizer.published import PublishedTokenizer

_PIECES, _JSON = "tokenizer.model", "tokenizer.json"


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
    config, record = _read(folder / "tokenizer_config.json"), _read(folder / "chat_format.json")
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = (folder / "chat_template.jinja").read_text("utf-8")
    names = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in [*_read(folder / "special_tokens_map.json").items(), *config.items()]
        if key.endswith("_token") and token
    }
    # Elsewhere than in our own folders, tokenizer.json is the newer of the two.
    first = record.get("vocabulary", _PIECES) if record else _JSON
    files = [folder / name for name in sorted((_PIECES, _JSON), key=lambda name: name != first)]
    files = [file for file in files if file.exists() and named in (folder, file)]
    if not files:
        raise UserError(f"{named}: found no {_PIECES} or {_JSON}. Name a data or model folder.")
    # BOS is the default of LLaMA's class alone. Another's, such as ChatGLM's, is in code we never run.
    llama = config and "llama" in str(config.get("tokenizer_class", "llama")).lower()
    described = files[0].name == _JSON or llama or "add_bos_token" in config or config.get("chat_template")
    tokenizer = _open_vocabulary(files, (config if described else BARE_CONFIG) | names)
    tokenizer.generation = _read(folder / "generation_config.json")
    if described:
        stop_ids = tokenizer.generation.get("eos_token_id", record.get("stop_ids"))
        tokenizer.chat = _chat_format(tokenizer, config.get("chat_template"), stop_ids, folder)
    tokenizer.can_chat = _can_chat(folder.resolve(), record)
    return tokenizer


def _open_vocabulary(files: list[Path], config: dict[str, Any]) -> Tokenizer:
    """The first of `files` that holds every token."""
    for path in files:
        if path.name == _JSON:
            return PublishedTokenizer(path, config)
        tokenizer = PieceTokenizer(path.read_bytes(), str(path), config)
        # transformers saves added tokens beside a SentencePiece model, which it never rewrites.
        listed = _read(path.with_name(_JSON)).get("added_tokens", [])
        listed += config.get("added_tokens_decoder", {}).values()
        added = {token["content"] for token in listed} | _read(path.with_name("added_tokens.json")).keys()
        if added <= {*tokenizer.controls.values(), *tokenizer.symbols.values()}:
            return tokenizer
    raise UserError(
        f"{path} lacks tokens that were added later. Use a {_JSON} that holds them or, to do without them, "
        "copy this file to a folder of its own."
    )


def _chat_format(tokenizer: Tokenizer, template: Any, stop_ids: Any, folder: Path) -> ChatFormat:
    """`template` and `stop_ids` are as the model's JSON files give them: absent, one or a list."""
    stops = [tokenizer.eos_id, *(stop_ids if isinstance(stop_ids, list) else [stop_ids])]
    stops = [index for index in dict.fromkeys(stops) if type(index) is int and index in tokenizer.controls]
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:  # a base model: words that it has seen, where a control token would mean a new document
        prefix: dict[str, Parts] = {"system": tokenizer.bos, "user": ["User: "], "assistant": ["Assistant:"]}
        suffix: dict[str, Parts] = {"system": ["\n\n"], "user": ["\n\n"], "assistant": [tokenizer.eos_id]}
        return ChatFormat(prefix, suffix, stops, tokenizer.bos, lead=" ")
    try:
        return Template(template, tokenizer.controls, tokenizer.config).chat_format(stops)
    except ValueError as error:
        raise UserError(
            f"{folder}: its chat template is not a fixed prefix and suffix for each role ({error}). "
            "For plain 'User:' and 'Assistant:' turns, remove the template from a copy of the folder."
        ) from error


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
