"""Model folders: safetensors read and written a tensor at a time, and never a non-finite one."""

import hashlib
import itertools
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cli import UserError, shell_line
from model import Llama
from storage import read_json, write_json
from tokenizer.codec import Tokenizer
from training.distributed import copy_into
from training.init import allocate, stored_buffers, without_weights
from training.locate import list_checkpoints
from training.lora import base_link, base_of, find_adapters, merge_adapters, quantized
from training.model_config import read_config, write_config

NamedTensors = Iterable[tuple[str, Tensor]]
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
        if not (allow_infinite or _is_finite(tensor)):
            raise NonFiniteError(f"{name} holds NaN or infinity, so nothing was saved.")
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > _FILE_BYTES:
            flush(numbered())
        held[name] = tensor.detach().cpu().contiguous()
        if sum(other.untyped_storage() is held[name].untyped_storage() for other in held.values()) > 1:
            held[name] = held[name].clone()  # safetensors refuses tensors that share memory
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


def read_tensors(folder: Path, stem: str, allow_infinite: bool = False) -> Iterator[tuple[str, Tensor]]:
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
    try:
        return weights_fingerprint(folder) == fingerprint
    except (UserError, OSError):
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


def write_lora_base(folder: Path, base: Path, fingerprint: str | None = None) -> None:
    fingerprint = fingerprint or weights_fingerprint(base)
    write_json(folder / "lora.json", base_link(folder, base) | {"fingerprint": fingerprint})


def _checksum(path: Path) -> int | None:
    if not path.is_file():
        return None
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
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
    if (folder / _CHECKSUMS).exists() and (
        changed := changed_files(folder, ("optimizer", "training", "run"))
    ):
        cause = f"{folder / changed[0]} is damaged, missing or edited: it does not match its checksum."
        try:
            deque(read_weights(folder), maxlen=0)
        except UserError as error:  # which can say more
            cause = str(error)
        if folder.name == "final" and (checkpoints := list_checkpoints(folder.parent)):
            last = checkpoints[max(checkpoints)]
            flags = shell_line("--resume", "--out_dir", folder.parent)
            cause += f" To rebuild final/ from {last}, run the script that trained it with: {flags}."
        raise UserError(f"{cause} If {changed[0]} was edited on purpose, delete {folder / _CHECKSUMS}.")


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """A model's weights under their stock names; a LoRA checkpoint's merged into its base."""
    if holds_adapters(folder):
        base = checked_base(folder)
        verify_checksums(base)
        yield from merge_adapters(read_weights(base), dict(read_tensors(folder, "adapter")))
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


def load_weights(model: Llama, folder: Path) -> None:
    """All but LoRA's adapters. A fork's buffer that the folder lacks keeps its value."""
    tensors, buffers = dict[str, Tensor](model.named_parameters()), stored_buffers(model)
    base = {name: tensors[name] for name in tensors.keys() - find_adapters(tensors).keys()}
    fill(base | buffers, itertools.chain(buffers.items(), quantized(model, read_weights(folder))), folder)


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Llama:
    verify_checksums(folder)
    model = without_weights(lambda: Llama(read_config(folder))).to(dtype)
    allocate(model, device)
    load_weights(model, folder)
    return model.eval()


def save_model(folder: Path, model: Llama, tokenizer: Tokenizer) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder, "model", (*model.named_parameters(), *stored_buffers(model).items()))
    write_config(folder, model, tokenizer, model.lm_head.weight.dtype)
    tokenizer.save(folder)
