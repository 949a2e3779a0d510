"""Model folders: safetensors read and written a tensor at a time, and never a non-finite one."""

import hashlib
import itertools
import os
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cli import UserError, shell_line
from model import Llama
from storage import read_blocks, read_json, write_json
from tokenizer.base import Tokenizer
from training.distributed import copy_into
from training.init import stored_buffers
from training.locate import base_of, hub_origin, list_checkpoints
from training.lora import NamedTensors, find_adapters, merge_adapters, quantized
from training.model_config import read_config, write_config

_FILE_BYTES = 2 * 2**30  # also the most that saving holds in host memory
_CHECKSUMS = "checksums.json"


class NonFiniteError(UserError):
    """A tensor holds NaN or infinity."""


def _is_finite(tensor: Tensor) -> bool:
    bounds = torch.aminmax(tensor) if tensor.is_floating_point() and tensor.numel() else ()
    return all(bound.isfinite() for bound in bounds)  # NaN spreads to both; nothing is copied


def write_tensors(folder: Path, stem: str, tensors: NamedTensors, allow_infinite: bool = False) -> None:
    """Write `stem`.safetensors or, for a large model, numbered files and their index."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    size = 0

    def flush(is_last: bool) -> None:
        number = len(set(files.values())) + 1
        file = f"{stem}.safetensors" if is_last and number == 1 else f"{stem}-{number:05d}.safetensors"
        try:
            save_file(held, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner
        files.update(dict.fromkeys(held, file))
        held.clear()

    for name, tensor in tensors:
        if not (allow_infinite or _is_finite(tensor)):
            raise NonFiniteError(f"{name} holds NaN or infinity, so nothing was saved.")
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > _FILE_BYTES:
            flush(is_last=False)
        held[name] = tensor.detach().cpu().contiguous()
        if sum(other.untyped_storage() is held[name].untyped_storage() for other in held.values()) > 1:
            held[name] = held[name].clone()  # safetensors refuses tensors that share memory
        size += tensor.nbytes
    flush(is_last=True)
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _tensor_files(folder: Path, stem: str) -> list[Path]:
    if (single := folder / f"{stem}.safetensors").exists():
        return [single]
    if (index := folder / f"{stem}.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_json(index, "weight_map")["weight_map"].values()))]
    raise UserError(f"{folder} has no {stem}.safetensors. Pickled weights are not opened: they can run code.")


def read_tensors(folder: Path, stem: str, allow_infinite: bool = False) -> NamedTensors:
    for path in _tensor_files(folder, stem):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
            for name in names:
                with safe_open(path, "pt") as file:  # mapped anew, so that pages already copied are let go
                    tensor = file.get_tensor(name)
                if not (allow_infinite or _is_finite(tensor)):
                    raise NonFiniteError(f"{path}: {name} holds NaN or infinity. Use an earlier checkpoint.")
                yield name, tensor
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Use another checkpoint or copy.") from error


def holds_adapters(folder: Path) -> bool:
    """Whether this is a LoRA checkpoint, which leaves the other weights to its base model."""
    return (folder / "lora.json").exists()


def weights_fingerprint(folder: Path) -> str:
    """Tells one model from another by sampled blocks, without reading gigabytes."""
    digest = hashlib.sha256()
    for path in _tensor_files(folder, "adapter" if holds_adapters(folder) else "model"):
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


def _checksum(path: Path) -> int | None:
    if not path.is_file():
        return None
    total = 0
    for block in read_blocks(path):
        total = zlib.crc32(block, total)
    return total


def write_checksums(folder: Path) -> None:
    sums = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.name != _CHECKSUMS}
    write_json(folder / _CHECKSUMS, sums)


def changed_files(folder: Path, skip: tuple[str, ...] = ()) -> list[str]:
    sums = read_json(folder / _CHECKSUMS)
    return [name for name in sums if not name.startswith(skip) and _checksum(folder / name) != sums[name]]


def is_damaged(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUMS).exists() and bool(changed_files(folder))
    except UserError:  # the list of checksums itself
        return True


def verify_checksums(folder: Path) -> None:
    """Refuse a model of ours whose files are not as they were saved. Other folders have no checksums."""
    changed = (folder / _CHECKSUMS).exists() and changed_files(folder, ("optimizer", "training", "run"))
    if changed:
        cause = f"{folder / changed[0]} is damaged, missing or edited: it does not match its checksum."
        try:
            deque(read_weights(folder), maxlen=0)
        except UserError as error:  # which can say more
            cause = str(error)
        if folder.name == "final" and (checkpoints := list_checkpoints(folder.parent)):
            flags = shell_line("--resume", "--out_dir", folder.parent)
            cause += f" To rebuild final/ from {checkpoints[-1]}, run its script with: {flags}."
        raise UserError(f"{cause} If {changed[0]} was edited on purpose, delete {folder / _CHECKSUMS}.")
    if holds_adapters(folder):
        verify_checksums(checked_base(folder))


def read_weights(folder: Path) -> NamedTensors:
    """A model's weights under their stock names; a LoRA checkpoint's merged into its base."""
    if holds_adapters(folder):
        yield from merge_adapters(read_weights(checked_base(folder)), dict(read_tensors(folder, "adapter")))
        return
    tied, embedding = read_config(folder).tie_word_embeddings, None
    for name, weight in read_tensors(folder, "model"):
        if tied and name in ("lm_head.weight", "model.embed_tokens.weight"):  # some files hold both
            if embedding is not None and not torch.equal(weight, embedding):
                raise UserError(f"{folder}: config.json ties the embeddings, but lm_head.weight differs.")
            name, embedding = "model.embed_tokens.weight", weight
        if not name.endswith("rotary_emb.inv_freq"):  # older files store this constant
            yield name, weight


def fill(targets: dict[str, Tensor], tensors: NamedTensors, source: Path) -> None:
    """Copy `tensors` into `targets`, in place. The two must match exactly."""
    missing = set(targets)
    for name, tensor in tensors:
        if name not in targets:
            raise UserError(f"{source} holds {name}, which model.py does not implement.")
        if tensor.shape != targets[name].shape:
            raise UserError(f"{source}: {name} is {tuple(tensor.shape)}, not {tuple(targets[name].shape)}.")
        copy_into(targets[name], tensor)
        missing.discard(name)
    if missing:
        raise UserError(f"{source} lacks {min(missing)}.")


def load_weights(model: Llama, tensors: NamedTensors, source: Path) -> None:
    """All but LoRA's adapters. A fork's buffer that `tensors` lacks keeps its value."""
    weights, buffers = dict[str, Tensor](model.named_parameters()), stored_buffers(model)
    base = {name: weights[name] for name in weights.keys() - find_adapters(weights).keys()}
    fill(base | buffers, itertools.chain(buffers.items(), quantized(model, tensors)), source)


def save_model(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder, "model", (*model.named_parameters(), *stored_buffers(model).items()))
    write_config(folder, model, tokenizer, model.lm_head.weight.dtype)
