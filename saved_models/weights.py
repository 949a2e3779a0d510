"""A model folder's weights, which for a LoRA checkpoint lie mostly in its base model's folder."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from cli import UserError
from model import Llama
from saved_models.config_json import read_config, write_config
from saved_models.locate import base_of, hub_origin
from saved_models.tensors import NamedTensors, read_tensors, saved_tensors, tensor_files, write_tensors
from storage import read_json, write_json
from tokenizer.base import Tokenizer

LORA_SCALE = 2.0  # alpha / rank. Stored adapters rely on it.


def holds_adapters(folder: Path) -> bool:
    """Whether this is a LoRA checkpoint, which leaves the other weights to its base model."""
    return (folder / "lora.json").exists()


def weights_fingerprint(folder: Path) -> str:
    """Tells one model from another by sampled blocks, without reading gigabytes."""
    digest = hashlib.sha256()
    for path in tensor_files(folder, "adapter" if holds_adapters(folder) else "model"):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(64):
                file.seek(size * block // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def is_same_model(folder: Path, fingerprint: str | None) -> bool:
    """Whatever a run points to by its path is checked here: another model may lie there by now."""
    with suppress(UserError, OSError):
        return weights_fingerprint(folder) == fingerprint
    return False


def checked_base(checkpoint: Path) -> Path:
    """The model that these adapters were trained on."""
    base = base_of(checkpoint)
    if not is_same_model(base, read_json(checkpoint / "lora.json", "fingerprint")["fingerprint"]):
        raise UserError(
            f"{checkpoint} holds LoRA adapters for {base}, which is gone or has changed. "
            "Put that model back there, or a link to it."
        )
    return base


def write_lora_base(folder: Path, base: Path, fingerprint: str) -> None:
    """By a relative path, so that a project can be moved with its runs in it."""
    place = base.resolve()
    with suppress(ValueError):  # no relative path leads to another of Windows' drives
        place = Path(os.path.relpath(place, folder.resolve()))
    link = {"base": place.as_posix(), **hub_origin(base), "fingerprint": fingerprint}
    write_json(folder / "lora.json", link)


def merge_adapters(base: NamedTensors, adapters: dict[str, Tensor]) -> NamedTensors:
    """A stock model's tensors. A fork's buffers are saved with the adapters, and replace the base's."""
    for name, weight in base:
        layer = name.removesuffix("weight")
        if f"{layer}lora_a" in adapters:
            a = adapters[f"{layer}lora_a"]
            b = adapters[f"{layer}lora_b"]
            yield name, torch.addmm(weight.float(), b, a, alpha=LORA_SCALE)
        elif name not in adapters:
            yield name, weight
    yield from ((name, tensor) for name, tensor in adapters.items() if ".lora_" not in name)


def read_weights(folder: Path) -> NamedTensors:
    """A model's weights under their stock names; a LoRA checkpoint's merged into its base."""
    if holds_adapters(folder):
        yield from merge_adapters(read_weights(checked_base(folder)), dict(read_tensors(folder, "adapter")))
        return
    tied = read_config(folder).tie_word_embeddings
    embedding = None
    for name, weight in read_tensors(folder, "model"):
        if tied and name in ("lm_head.weight", "model.embed_tokens.weight"):  # some files hold both
            if embedding is not None and not torch.equal(weight, embedding):
                raise UserError(f"{folder}: config.json ties the embeddings, but lm_head.weight differs.")
            name = "model.embed_tokens.weight"
            embedding = weight
        if not name.endswith("rotary_emb.inv_freq"):  # older files store this constant
            yield name, weight


def save_model(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder, "model", saved_tensors(model).items())
    write_config(folder, model, tokenizer, model.lm_head.weight.dtype)
