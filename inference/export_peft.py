"""Writes a LoRA checkpoint's adapters as the folder that Hugging Face's peft loads."""

import os
from pathlib import Path

import torch

from cli import UserError
from saved_models.checksums import verify_checksums
from saved_models.locate import list_checkpoints
from saved_models.tensors import read_tensors, write_tensors
from saved_models.weights import LORA_SCALE, checked_base, holds_adapters
from storage import read_json, write_json
from tokenizer.load import load_tokenizer


def write_peft(folder: Path, model: Path, dtype: torch.dtype) -> None:
    """`model` is a LoRA checkpoint, or the final/ of a LoRA run, which stands for the newest one."""
    checkpoints = list_checkpoints(model.parent) if model.name == "final" else []
    checkpoint = checkpoints[-1] if checkpoints else model
    if not holds_adapters(checkpoint):
        raise UserError(f"{model} has no LoRA checkpoint. Train with --lora_rank, or use --format hf.")
    verify_checksums(checkpoint)
    lora = read_json(checkpoint / "lora.json")
    base = checked_base(checkpoint)
    if holds_adapters(base) or read_json(base / "config.json").get("model_type") != "llama":
        raise UserError(f"peft needs a stock LLaMA as the base, and {base} is not one. Try --format hf.")
    adapters = {}
    for name, weight in read_tensors(checkpoint, "adapter"):
        peft_name = name.replace("lora_a", "lora_A").replace("lora_b", "lora_B")
        adapters[f"base_model.model.{peft_name}.weight"] = weight.to(dtype)
    first_a = next(name for name in adapters if name.endswith("lora_A.weight"))
    rank = len(adapters[first_a])  # A is (rank, inputs)
    modules = {name.split(".")[-3] for name in adapters}  # of names that end in q_proj.lora_A.weight
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.get("hub_name") or _relative(base),
        "revision": lora.get("revision"),
        "r": rank,
        "lora_alpha": round(LORA_SCALE * rank),
        "target_modules": sorted(modules),
    }
    load_tokenizer(checkpoint).save(folder)
    write_tensors(folder, "adapter_model", adapters.items())
    write_json(folder / "adapter_config.json", config)


def _relative(base: Path) -> str:
    """From the working directory, where peft looks. An absolute path would publish the user's own folders."""
    return Path(os.path.relpath(base)).as_posix() if base.drive == Path.cwd().drive else base.name
