"""Model folders: safetensors read and written a tensor at a time, and never a non-finite one."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cli import UserError
from model import Llama
from storage import read_json, write_json
from tokenizer.codec import Tokenizer
from training.distributed import copy_into
from training.lora import merge
from training.model_config import read_config, write_config

NamedTensors = Iterable[tuple[str, Tensor]]
_FILE_BYTES = 2 * 2**30  # also the most that saving holds in host memory


class NonFiniteError(UserError):
    """A tensor holds NaN or infinity."""


def _is_finite(tensor: Tensor) -> bool:
    return all(bound.isfinite() for bound in torch.aminmax(tensor))  # NaN spreads to both; nothing is copied


def write_tensors(folder: Path, stem: str, tensors: NamedTensors) -> None:
    """Write `stem`.safetensors or, for a large model, numbered files and their index."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    size = 0

    def flush(file: str) -> None:
        try:
            save_file(held, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner
        files.update(dict.fromkeys(held, file))
        held.clear()

    def numbered() -> str:
        return f"{stem}-{len(set(files.values())) + 1:05d}.safetensors"

    for name, tensor in tensors:
        if not _is_finite(tensor):
            raise NonFiniteError(f"{name} holds NaN or infinity, so nothing was saved.")
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > _FILE_BYTES:
            flush(numbered())
        held[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
    if files:
        flush(numbered())
        write_json(
            folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files}
        )
    else:
        flush(f"{stem}.safetensors")


def _tensor_files(folder: Path, stem: str) -> list[Path]:
    if (single := folder / f"{stem}.safetensors").exists():
        return [single]
    if (index := folder / f"{stem}.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_json(index, "weight_map")["weight_map"].values()))]
    raise UserError(f"{folder} has no {stem}.safetensors. Pickled weights are not opened: they can run code.")


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    for path in _tensor_files(folder, stem):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
            for name in names:
                with safe_open(path, "pt") as file:  # mapped anew, so that pages already copied are let go
                    tensor = file.get_tensor(name)
                if not _is_finite(tensor):
                    raise NonFiniteError(f"{path}: {name} holds NaN or infinity. Use an earlier checkpoint.")
                yield name, tensor
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Use another checkpoint or copy.") from error


def weights_fingerprint(folder: Path) -> str:
    """Tells one model from another by sampled blocks, without reading gigabytes."""
    digest = hashlib.sha256()
    for path in _tensor_files(folder, "adapter" if (folder / "lora.json").exists() else "model"):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(64):
                file.seek(size * block // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def write_lora_base(folder: Path, base: Path) -> None:
    # Relative, so that a project folder can be moved with its runs in it.
    where = os.path.relpath(base.resolve(), folder.resolve())
    write_json(folder / "lora.json", {"base": where, "fingerprint": weights_fingerprint(base)})


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """A model's weights under their stock names; a LoRA checkpoint's merged into its base."""
    if (folder / "lora.json").exists():
        lora = read_json(folder / "lora.json", "base", "fingerprint")
        base = (folder / lora["base"]).resolve()
        if not base.exists() or weights_fingerprint(base) != lora["fingerprint"]:
            raise UserError(f"{folder} holds LoRA adapters for {base}, which is gone or has changed.")
        adapters = dict(read_tensors(folder, "adapter"))
        yield from ((name, merge(name, weight, adapters)) for name, weight in read_weights(base))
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


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Llama:
    with torch.device("meta"):
        model = Llama(read_config(folder)).to(dtype)
    model.to_empty(device=device).tie_weights()
    fill(dict(model.named_parameters()), read_weights(folder), folder)
    return model.eval()


def save_model(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder, "model", model.named_parameters())
    write_config(folder, model, tokenizer, model.lm_head.weight.dtype)
    tokenizer.save(folder)
