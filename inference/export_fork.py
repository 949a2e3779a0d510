"""Makes a fork's model a stock LLaMA, by leaving out the parts that only its training uses."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, make_dataclass

from cli import UserError
from model import Llama
from saved_models.config_json import foreign_parts
from saved_models.plain_llama import computes_stock, gives_plain_logits


def make_stock(model: Llama, drop: Sequence[str]) -> None:
    """Remove the weights and config fields that `drop` names. Refuses a model that is then not stock."""
    foreign = foreign_parts(model)
    dropped = set()
    for name in drop:  # a config field, a weight, or whole words of weights' names: "q_norm" is every layer's
        if not (parts := [part for part in foreign if f".{name}." in f".{part}."]):
            added = f"This adds {', '.join(foreign[:10]) or 'nothing'}."
            raise UserError(f"--drop {name} matches no weight or config field that a fork added. {added}")
        dropped.update(parts)
    if left := [part for part in foreign if part not in dropped]:
        named = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if left[3:] else "")
        raise UserError(
            f"this model has {named}, which a stock LLaMA lacks, so other runtimes would "
            "compute something else. Leave out what only training uses with --drop NAME, or run the model "
            "with chat.py and eval.py."
        )
    is_stock = computes_stock(model.config, model.step)
    if is_stock and drop:  # a miniature shows what a new weight does, but not a buffer at its trained value
        is_stock = gives_plain_logits(deepcopy(model).float(), min(64, model.config.max_position_embeddings))
    if not is_stock:
        cause = "model.py does not compute a stock LLaMA"
        if drop:
            cause = f"--drop {' '.join(drop)} changes the model's output, or {cause}"
        raise UserError(f"{cause}. Other runtimes would differ, so run the model with chat.py and eval.py.")
    values = asdict(model.config)
    for name in dropped - values.keys():
        module, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(module), attribute)
    # So that the config.json that is written has no trace of the dropped fields.
    kept = [(name, type(value), value) for name, value in values.items() if name not in dropped]
    stock_config = make_dataclass("ModelConfig", kept, namespace={"head_dim": model.config.head_dim})
    model.config = stock_config()
