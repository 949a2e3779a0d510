"""Files of tensors: safetensors read and written a tensor at a time, and never a non-finite one."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cli import UserError
from model import Llama
from storage import read_json, write_json

NamedTensors = Iterable[tuple[str, Tensor]]
_FILE_BYTES = 2 * 2**30  # also the most that saving holds in host memory


class NonFiniteError(UserError):
    """A tensor holds NaN or infinity."""


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    lowest, highest = torch.aminmax(tensor)  # NaN spreads to both, and nothing is copied
    return bool(lowest.isfinite() and highest.isfinite())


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
        if not (allow_infinite or is_finite(tensor)):
            raise NonFiniteError(f"{name} holds NaN or infinity, so nothing was saved.")
        held_bytes = sum(other.nbytes for other in held.values())
        if held and held_bytes + tensor.nbytes > _FILE_BYTES:
            flush(is_last=False)
        tensor = tensor.detach().cpu().contiguous()
        if any(other.untyped_storage() is tensor.untyped_storage() for other in held.values()):
            tensor = tensor.clone()  # safetensors refuses tensors that share memory
        held[name] = tensor
        size += tensor.nbytes
    flush(is_last=True)
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def tensor_files(folder: Path, stem: str) -> list[Path]:
    if (single := folder / f"{stem}.safetensors").exists():
        return [single]
    if (index := folder / f"{stem}.safetensors.index.json").exists():
        weight_map = read_json(index, "weight_map")["weight_map"]
        return [folder / name for name in sorted(set(weight_map.values()))]
    raise UserError(f"{folder} has no {stem}.safetensors. Pickled weights are not opened: they can run code.")


def read_tensors(folder: Path, stem: str, allow_infinite: bool = False) -> NamedTensors:
    for path in tensor_files(folder, stem):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
            for name in names:
                with safe_open(path, "pt") as file:  # mapped anew, so that pages already copied are let go
                    tensor = file.get_tensor(name)
                if not (allow_infinite or is_finite(tensor)):
                    raise NonFiniteError(f"{path}: {name} holds NaN or infinity. Use an earlier checkpoint.")
                yield name, tensor
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Use another checkpoint or copy.") from error


def stored_buffers(model: Llama) -> dict[str, Tensor]:
    """The buffers that are saved with the weights: those that PyTorch calls persistent."""
    persistent = model.state_dict(keep_vars=True)
    return {
        name: buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(path, recurse=False)
        if name in persistent
    }


def saved_tensors(model: Llama) -> dict[str, Tensor]:
    """All that a model's file holds. A shared weight is there once, under its first name."""
    return {**dict(model.named_parameters()), **stored_buffers(model)}


def weight_aliases(model: Llama) -> dict[str, str]:
    """Each further name of a shared weight, and its first."""
    first_names = {weight: name for name, weight in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    return {name: first_names[weight] for name, weight in every_name if name != first_names[weight]}
