"""Writes a LoRA checkpoint's adapters as the folder that Hugging Face's peft loads."""

from pathlib import Path

import torch

from cli import UserError
from saved_models.checksums import verify_checksums
from saved_models.locate import list_checkpoints
from saved_models.tensors import read_tensors, write_tensors
from saved_models.weights import LORA_SCALE, checked_base, holds_adapters
from storage import read_json, write_json
from tokenizer.load import load_tokenizer


def write_peft(folder: Path, model: Path, dtype: torch.dtype) -> Path | None:
    """`model` is a LoRA checkpoint, or the final/ of a LoRA run, which stands for the newest one.

    Returns the base's folder if peft cannot find it by the name that was written.
    """
    checkpoints = list_checkpoints(model.parent) if model.name == "final" else []
    checkpoint = checkpoints[-1] if checkpoints else model
    if not holds_adapters(checkpoint):
        raise UserError(f"{model} has no LoRA checkpoint. Train with --lora_rank, or use --format hf.")
    verify_checksums(checkpoint)
    lora = read_json(checkpoint / "lora.json")
    base = checked_base(checkpoint)
    if holds_adapters(base) or not _is_stock(base):
        raise UserError(f"peft needs a stock LLaMA as the base, and {base} is not one. Try --format hf.")
    if not _is_stock(checkpoint):
        raise UserError(f"{model} was trained with an edited model.py, and peft would run a stock LLaMA.")
    adapters = {}
    for name, weight in read_tensors(checkpoint, "adapter"):
        peft_name = name.replace("lora_a", "lora_A").replace("lora_b", "lora_B")
        adapters[f"base_model.model.{peft_name}.weight"] = weight.to(dtype)
    first_a = next(name for name in adapters if name.endswith("lora_A.weight"))
    rank = len(adapters[first_a])  # A is (rank, inputs)
    modules = {name.split(".")[-3] for name in adapters}  # of names that end in q_proj.lora_A.weight
    # peft looks from the working directory. A path to any other place would publish the user's folders.
    findable_name = lora.get("hub_name") or _path_from_here(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": findable_name or base.name,
        "revision": lora.get("revision"),
        "r": rank,
        "lora_alpha": round(LORA_SCALE * rank),
        "target_modules": sorted(modules),
    }
    tokenizer = load_tokenizer(checkpoint)
    tokenizer.forget_paths()
    tokenizer.save(folder)
    write_tensors(folder, "adapter_model", adapters.items())
    write_json(folder / "adapter_config.json", config)
    return None if findable_name else base


def _is_stock(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "llama"


def _path_from_here(base: Path) -> str | None:
    here = Path.cwd().resolve()
    return base.relative_to(here).as_posix() if base.is_relative_to(here) else None
