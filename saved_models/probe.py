"""probe.json: what the code that saved a model computed, to tell whether today's model.py does the same."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from cli import UserError
from model import ModelConfig
from saved_models.locate import where_its_code_is
from saved_models.miniature import LONGEST_MASKED, agree, miniatures, random_tokens, seeded
from saved_models.plain_llama import computes_stock, gives_plain_logits
from storage import FORMAT_VERSION, read_json, write_json

PROBE = "probe.json"
_POSITIONS = 16  # whose logits are stored, spread over the probe
_LOGITS = 8  # of each
_PROBES = 2  # one that agrees is enough: another machine's rounding may tip a choice, as of an expert
_EDITED = "is a stock LLaMA, and this model.py has been edited to compute something else."
_NOT_IMPLEMENTED = "was saved by code that computes something other than this model.py does."


def write_probe(folder: Path, config: ModelConfig, step: int, is_stock: bool) -> None:
    """A stock model needs no numbers: plain_llama.py says what its code gave."""
    logits = [] if is_stock else [probe.tolist() for probe in _probes(config, step)]
    record = {"format_version": FORMAT_VERSION, "step": step, "stock": is_stock, "logits": logits}
    write_json(folder / PROBE, record)


def saved_step(folder: Path) -> int:
    """`model.step` when the model was saved: a layer that changes over time stays as it was then."""
    return read_json(folder / PROBE, "step")["step"] if (folder / PROBE).exists() else 0


@torch.no_grad()
def _probes(config: ModelConfig, step: int) -> Iterator[Tensor]:
    """Some of the miniatures' logits, (positions, _LOGITS), for each of a few fixed inputs."""
    copies = list(miniatures(config, min(config.max_position_embeddings, LONGEST_MASKED), step))
    for seed in range(_PROBES if copies else 0):
        parts = []
        for model, length in copies:
            positions = torch.arange(1, _POSITIONS + 1) * (length - 1) // _POSITIONS
            with seeded(seed):
                logits = model(random_tokens(length, seed))
            parts.append(logits[0, positions, :_LOGITS])
        yield torch.cat(parts).float().nan_to_num()  # JSON has no NaN


def check_code(folder: Path, config: ModelConfig, to_train: bool = False) -> None:
    """Refuse a model that model.py would compute otherwise than the code that saved it.

    A stock model without a probe, such as one from the hub, may be opened `to_train` it into a fork.
    """
    stored = read_json(folder / "config.json")
    advice = where_its_code_is(folder)
    if (folder / PROBE).exists():
        record = read_json(folder / PROBE, "step", "stock", "logits")
        step = record["step"]
        is_stock = record["stock"]
        is_same = computes_stock(config, step) if is_stock else _gives_again(config, step, record["logits"])
        if to_train:
            advice += f" To train it on with today's model.py all the same, delete {folder / PROBE}."
    elif stored["model_type"] == "llama":  # from the hub, or from a release that wrote no probe
        is_stock = True
        is_same = to_train or _starts_like_stock(config)
    else:  # a fork without a probe. All that can be told is that stock code does not compute it
        is_stock = False
        had_edited_arithmetic = stored.get("fork_arithmetic")  # and no new field or weight to show for it
        is_same = not (had_edited_arithmetic and computes_stock(config))
    if not is_same:
        raise UserError(f"{folder} {_EDITED if is_stock else _NOT_IMPLEMENTED} {advice}")


def _gives_again(config: ModelConfig, step: int, stored: list) -> bool:
    if not stored:  # its code had no miniature to probe, which at least is not stock
        return not computes_stock(config, step)
    probes = zip(_probes(config, step), stored, strict=False)  # none if today's code has no miniature
    return any(agree(found, torch.tensor(logits)) for found, logits in probes)


def _starts_like_stock(config: ModelConfig) -> bool:
    """Whether model.py is stock over the first 1,024 tokens.

    Releases that wrote no probe looked no further, so a fork of theirs with a longer window says "llama".
    """
    copies = list(miniatures(config, min(config.max_position_embeddings, 1024)))
    return bool(copies) and all(gives_plain_logits(model, length) for model, length in copies)
