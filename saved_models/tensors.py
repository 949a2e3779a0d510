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


def tensor_files(folder: Path, stem: str) -> list[Path]:
    if (single := folder / f"{stem}.safetensors").exists():
        return [single]
    if (index := folder / f"{stem}.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_json(index, "weight_map")["weight_map"].values()))]
    raise UserError(f"{folder} has no {stem}.safetensors. Pickled weights are not opened: they can run code.")


def read_tensors(folder: Path, stem: str, allow_infinite: bool = False) -> NamedTensors:
    for path in tensor_files(folder, stem):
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


def stored_buffers(model: Llama) -> dict[str, Tensor]:
    """The buffers that are saved with the weights: those that PyTorch calls persistent."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
