"""Take a model elsewhere: a GGUF file for llama.cpp and Ollama, a stock Hugging Face folder, or adapters."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock

from cli import Flags, UserError, command, flag, launch, shell_line
from inference.export_fork import make_stock
from inference.export_gguf import write_gguf
from inference.export_ollama import modelfile
from inference.export_peft import write_peft
from inference.import_pth import load_pth
from inference.model_card import write_model_card
from inference.opening import load_model, round_weight
from inference.sampling import exported_generation_config
from model import Llama
from runtime.resume import finished_model
from saved_models.config_json import read_tokenizer
from saved_models.locate import find_tokenizer
from saved_models.weights import save_model
from storage import publish
from tokenizer.load import Tokenizer
from tokenizer.pieces import bos_format

_TORCH_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Each format's default comes first.
_DTYPES = {"gguf": ["f16", "f32", "q8_0"], "hf": [*_TORCH_DTYPES], "peft": [*_TORCH_DTYPES]}


@dataclass(frozen=True)
class Settings(Flags):
    """Write a model as a GGUF file, a stock Hugging Face folder or a peft adapter. Nothing is overwritten."""

    out: Path
    """The file (gguf; NAME.gguf comes with a NAME.Modelfile for Ollama) or the folder (hf, peft) to make."""
    model: str | None = None
    """A run folder, checkpoint, hub name or baby-llama2-chinese .pth. Default: the newest run."""
    format: Literal["gguf", "hf", "peft"] | None = None
    """Default: gguf if --out ends in .gguf, or else hf."""
    dtype: Literal["f32", "f16", "bf16", "q8_0", "float32", "float16", "bfloat16"] | None = None
    """For gguf f16 (default), f32 or q8_0; for hf and peft f32 (default), f16 or bf16."""
    tokenizer: Path | None = None
    """For a .pth: the tokenizer that it was trained with: a file, a folder or a hub name."""
    n_heads: int | None = flag(most=4096)
    """For a .pth: its number of attention heads, which the file does not record."""
    max_seq_len: int | None = flag(least=2, most=10**9)
    """For a .pth: the context that it was trained with. Default: 512."""
    drop: tuple[str, ...] = ()
    """Weights, modules or config fields of a fork to leave out, because only training uses them."""


def main(settings: Settings) -> None:
    out = settings.out
    kind = settings.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    dtype = _choose_dtype(kind, settings.dtype)
    _refuse_existing(out)
    source = _source(settings)
    if kind == "peft":
        _export_peft(settings, source, dtype)
    elif kind == "hf":
        _export_hf(settings, source, dtype)
    else:
        _export_gguf(settings, source, dtype)


def _choose_dtype(kind: str, typed: str | None) -> str:
    if typed is None:
        return _DTYPES[kind][0]
    dtype = typed.replace("float", "f")  # bfloat16 is bf16
    if dtype not in _DTYPES[kind]:
        raise UserError(f"--format {kind} has no --dtype {typed}. Use {', '.join(_DTYPES[kind])}.")
    return dtype


def _export_peft(settings: Settings, source: Path, dtype: str) -> None:
    out = settings.out
    if settings.drop:
        raise UserError("--drop is for a whole model. Leave it out, or use --format hf or gguf.")
    with _draft(out) as draft:
        hidden_base = write_peft(draft, source, _TORCH_DTYPES[dtype])
    usage = f"peft.AutoPeftModelForCausalLM.from_pretrained({str(out)!r})"
    if hidden_base:
        base = f"transformers.AutoModelForCausalLM.from_pretrained({str(hidden_base)!r})"
        usage = f"peft.PeftModel.from_pretrained({base}, {str(out)!r})"
    print(f"Wrote {out} ({dtype}). Next: {usage}")


def _export_hf(settings: Settings, source: Path, dtype: str) -> None:
    out = settings.out
    model, tokenizer = _open(source, settings, _TORCH_DTYPES[dtype])
    make_stock(model, settings.drop)
    _refuse_overflow(model, dtype)
    tokenizer.forget_paths()
    tokenizer.generation = exported_generation_config(tokenizer)
    with _draft(out) as draft:
        save_model(draft, model, tokenizer)
        write_model_card(draft, out.name, model, tokenizer, source)
    print(f"Wrote {out} ({dtype}). Next: {command('chat', '--model', out)}")


def _export_gguf(settings: Settings, source: Path, dtype: str) -> None:
    out = settings.out
    model, tokenizer = _open(source, settings, torch.float32)  # write_gguf rounds it
    make_stock(model, settings.drop)
    _refuse_overflow(model, dtype)
    stem = re.sub(r"(?i)\.gguf$", "", out.name)
    beside = out.with_name(f"{stem}.Modelfile")
    text = modelfile(out.name, tokenizer, model.config.max_position_embeddings).encode()
    is_left_over = beside.is_file() and beside.read_bytes() == text  # from a GGUF that was since deleted
    if not is_left_over:
        _refuse_existing(beside)
    with _draft(out) as draft:
        write_gguf(draft, model, tokenizer, dtype)
        draft.with_name("Modelfile").write_bytes(text)
        publish(draft.with_name("Modelfile"), beside)
    words = re.findall("[a-z0-9]+", stem.lower())
    name = "-".join(words)[:80] or "crialm"  # one that Ollama accepts
    print(f"Wrote {out} ({dtype}) and {beside}. Next: {shell_line('llama-cli', '-m', out)}")
    print(f"Or, with Ollama:\n  ollama create {name} -f {shell_line(beside)}\n  ollama run {name}")


@contextmanager
def _draft(out: Path) -> Iterator[Path]:
    """A hidden path to write to, which becomes `out` only once it is whole."""
    out.parent.mkdir(parents=True, exist_ok=True)
    for other in out.parent.glob(".export-????????/draft"):
        with suppress(OSError):  # a live export holds its lock; a killed one's is free
            with FileLock(other.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(other.parent)
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            draft = Path(scratch) / "draft"
            with FileLock(draft.with_name("lock")):
                yield draft
                _refuse_existing(out)
                publish(draft, out)
    except OSError as error:
        raise UserError(f"{out} was not written: {error}. Make room, or choose another --out.") from error


def _source(settings: Settings) -> Path:
    """A model's folder, or a .pth."""
    path = Path(settings.model or "").expanduser()
    if path.suffix.lower() in (".pth", ".pt") and not path.is_dir():
        return path
    if (settings.tokenizer, settings.n_heads, settings.max_seq_len) != (None, None, None):
        raise UserError("--tokenizer, --n_heads and --max_seq_len are only for a .pth. Leave them out.")
    return finished_model(settings.model)


def _open(path: Path, settings: Settings, dtype: torch.dtype) -> tuple[Llama, Tokenizer]:
    if path.is_dir():
        model = load_model(path, torch.device("cpu"), dtype)
        return model, read_tokenizer(path, model.config)
    if settings.tokenizer is None or settings.n_heads is None:
        raise UserError(
            f"{path} records neither its tokenizer nor its head count. For baby-llama2-chinese's released "
            "models, pass --tokenizer chatglm_tokenizer/tokenizer.model --n_heads 8."
        )
    model = load_pth(path, settings.n_heads, settings.max_seq_len or 512)
    tokenizer = read_tokenizer(find_tokenizer(str(settings.tokenizer)), model.config)
    tokenizer.chat = bos_format(tokenizer)
    tokenizer.can_chat = True
    for name, weight in model.named_parameters():
        weight.data = round_weight(name, weight.data, dtype)
    return model, tokenizer


def _refuse_overflow(model: Llama, dtype: str) -> None:
    if dtype not in ("f16", "q8_0"):  # q8_0 keeps its scales in f16
        return
    for name, weight in model.named_parameters():
        if weight.detach().abs().max() > torch.finfo(torch.float16).max:
            raise UserError(f"{name} holds a value too large for {dtype}. Export with --dtype f32.")


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise UserError(f"{out} exists, and no export overwrites anything. Choose another --out.")


if __name__ == "__main__":
    launch(main, Settings)
