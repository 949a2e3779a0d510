"""Opens a model together with its tokenizer, at any precision."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from model import Llama
from saved_models.checksums import verify_checksums
from saved_models.config_json import read_config, read_tokenizer
from saved_models.locate import find_model
from saved_models.probe import check_code, saved_step
from saved_models.weights import read_weights
from tokenizer.base import Tokenizer
from training.build import load_weights
from training.devices import pick_device, pick_dtype
from training.init import allocate, without_weights

_CHUNK = 2**22  # values rounded at once, which bounds the temporary tensors


def open_model(name: str | None, device_name: str) -> tuple[Llama, Tokenizer]:
    """What --model names, ready to run on --device."""
    device = pick_device(device_name)
    folder = find_model(name)
    model = load_model(folder, device, pick_dtype("auto", device))
    return model, read_tokenizer(folder, model.config)


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Llama:
    verify_checksums(folder)
    config = read_config(folder)
    check_code(folder, config)
    model = without_weights(lambda: Llama(config)).to(dtype)
    model.step = saved_step(folder)
    allocate(model, device)
    weights = read_weights(folder)
    rounded = ((name, round_weight(name, weight.to(device), dtype)) for name, weight in weights)
    load_weights(model, rounded, folder)
    return model.eval()


def round_weight(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding: each value goes up or down, with odds that keep its mean, drawn by `name`.

    A published model's weights lie exactly on 16-bit values, and a short tuning moves most of them by less
    than half the gap to the next one. Rounding to the nearest would put them back where they were.
    """
    if not weight.is_floating_point():
        return weight
    if dtype in (weight.dtype, torch.float32):
        return weight.to(dtype)
    limits = torch.finfo(dtype)
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    targets = rounded.view(-1).split(_CHUNK)
    for part, target in zip(weight.flatten().split(_CHUNK), targets, strict=True):
        values = part.float()
        power_of_two = torch.exp2(values.frexp().exponent - 1.0)  # the largest that is not above the value
        gap = power_of_two * limits.eps  # between the value's two neighbours in `dtype`
        gaps = values / gap
        draws = torch.rand(gaps.shape, generator=generator, device=gaps.device)
        goes_up = draws < gaps - gaps.floor()
        neighbour = torch.where(goes_up, gaps.ceil(), gaps.floor()) * gap
        # Subnormals go to the nearest: their gaps are too fine to hide a tuning.
        target.copy_(torch.where(values.abs() < limits.tiny, values, neighbour))
    return rounded
