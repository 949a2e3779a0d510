"""Opens a model together with its tokenizer."""

from pathlib import Path

import torch

from cli import UserError
from inference.rounding import round_weight
from model import Llama
from storage import read_json
from tokenizer.codec import Tokenizer, load_tokenizer
from training.devices import pick_device, pick_dtype
from training.locate import find_model
from training.model_config import check_vocabulary
from training.plain_llama import computes_stock
from training.weights import load_model, read_weights


def open_model(name: str | None, device_name: str) -> tuple[Llama, Tokenizer]:
    """What --model names, ready to run on --device."""
    device = pick_device(device_name)
    return open_folder(find_model(name), device, pick_dtype("auto", device))


def open_folder(folder: Path, device: torch.device, dtype: torch.dtype) -> tuple[Llama, Tokenizer]:
    model = load_model(folder, device, dtype)
    if read_json(folder / "config.json")["model_type"] == "llama" and not computes_stock(model.config):
        raise UserError(
            f"{folder} is a stock LLaMA, and this model.py has been edited to compute something else. "
            "Open it from a checkout without that edit."
        )
    tokenizer = load_tokenizer(folder)
    check_vocabulary(model.config, tokenizer, folder)
    if dtype != torch.float32:  # load_model rounds to the nearest, which would undo a light tuning
        parameters = dict(model.named_parameters())
        for name, stored in read_weights(folder):
            if name in parameters and stored.dtype != dtype:
                parameters[name].data.copy_(round_weight(name, stored.to(device), dtype))
    return model, tokenizer
