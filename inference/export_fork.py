"""Makes a fork's model a stock LLaMA, by leaving out the parts that only its training uses."""

from collections.abc import Sequence
from dataclasses import MISSING, asdict, field, fields, make_dataclass, replace
from typing import Any

import torch

from cli import UserError
from model import Llama
from training.model_config import foreign_parts
from training.plain_llama import computes_stock


def make_stock(model: Llama, drop: Sequence[str]) -> None:
    """Remove the weights and config fields that `drop` names. Refuses a model that is then not stock."""
    foreign = foreign_parts(model)
    dropped = {part for name in drop for part in _parts_named(name, foreign)}
    if left := [part for part in foreign if part not in dropped]:
        named = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if left[3:] else "")
        raise UserError(
            f"this model has {named}, which a stock LLaMA lacks, so other runtimes would "
            "compute something else. Leave out what only training uses with --drop NAME, or run the model "
            "with chat.py and eval.py."
        )
    if dropped and not _same_logits_without(model, dropped):
        raise UserError(
            f"--drop {' '.join(drop)} changes the model's output, so not only training uses it. "
            "Run the model with chat.py and eval.py."
        )
    if not computes_stock(model.config):
        raise UserError(
            "model.py does not compute a stock LLaMA, so other runtimes would give other logits. "
            "Run the model with chat.py and eval.py."
        )
    values = asdict(model.config)
    for name in dropped - values.keys():
        module, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(module), attribute)
    kept = [(f.name, f.type, field(default=f.default)) for f in fields(model.config) if f.name not in dropped]
    stock_config = make_dataclass("ModelConfig", kept, namespace={"head_dim": model.config.head_dim})
    model.config = stock_config(**{name: values[name] for name, _, _ in kept})


def _parts_named(name: str, foreign: list[str]) -> list[str]:
    """`name` is a config field, a weight, or whole words of weights' names: "q_norm" is every layer's."""
    if parts := [part for part in foreign if f".{name}." in f".{part}."]:
        return parts
    added = ", ".join(foreign[:10]) or "nothing"
    raise UserError(f"--drop {name} matches no weight or config field that a fork added. This adds {added}.")


@torch.no_grad()
def _same_logits_without(model: Llama, dropped: set[str]) -> bool:
    """Tried on a copy whose dropped fields are switched off, and whose dropped weights are NaN."""
    defaults = {f.name: f.default for f in fields(model.config) if f.default is not MISSING}
    config = replace(model.config, **{name: _off(defaults[name]) for name in dropped & defaults.keys()})
    copy = Llama(config).to(model.lm_head.weight.dtype).eval()
    weights = model.state_dict()
    for name, tensor in copy.state_dict().items():
        if name in dropped:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        elif name in weights and tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
    tokens = torch.arange(min(64, config.vocab_size, config.max_position_embeddings))[None]
    return torch.allclose(copy(tokens), model(tokens), atol=1e-4)


def _off(default: Any) -> Any:
    if isinstance(default, bool):
        return False
    return 0.0 if isinstance(default, float) and default != 1 else default
