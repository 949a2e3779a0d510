"""The README.md that the Hugging Face hub expects, from what the runs recorded.

It is made to be published, so it holds no name of a file or folder, no command line and none of the data.
"""

import json
import math
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from cli import UserError
from corpus.languages import vocabulary_languages
from inference.markdown import escape, markdown_table
from model import Llama
from runtime.curves import plot, series, whole_history
from runtime.settings_file import Record, read_record
from saved_models.locate import hub_origin, run_folder_of, step_of
from saved_models.weights import is_same_model
from tokenizer.base import Tokenizer

_STAGES = {"pretrain": "pretraining", "sft": "SFT", "dpo": "DPO"}
_HYPERPARAMETERS = ["max_seq_len", "total_batch_size", "optimizer", "learning_rate", "warmup_ratio"]
_HYPERPARAMETERS += ["decay_ratio", "weight_decay", "grad_clip", "lora_rank", "quantize", "int8"]
_HYPERPARAMETERS += ["beta", "seed"]
_USAGE = """```python
from transformers import pipeline

generate = pipeline("text-generation", model=".")  # this folder, or its name on the hub
print(generate({}, max_new_tokens=64)[0]["generated_text"])
```"""
_GREETINGS = {"en": "Hello!", "zh": "你好！"}
_OPENINGS = {"en": "The", "zh": "从前"}


class _Stage(NamedTuple):
    name: str
    runs: list[Record]  # each continues the one before it
    metrics: list[dict[str, Any]]  # up to the step of the weights that were taken


def write_model_card(folder: Path, name: str, model: Llama, tokenizer: Tokenizer, source: Path) -> None:
    """`source` is where the model was read from."""
    stages, origin = _find_stages(source)
    base = hub_origin(origin).get("hub_name") if origin else None
    languages = _recorded_languages(stages) or vocabulary_languages(tokenizer)
    metadata = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [llama, crialm]"]
    if languages:
        metadata.append(f"language: [{', '.join(languages)}]")
    if base:
        metadata.append(f"base_model: {json.dumps(base)}")
    config = model.config
    parts = [
        "\n".join(["---", *metadata, "---"]),
        f"# {escape(name)}",
        f"A LLaMA of {sum(weight.numel() for weight in model.parameters()):,} parameters: "
        f"{config.num_hidden_layers} layers, hidden size {config.hidden_size:,}, "
        f"{config.num_attention_heads} attention heads, a vocabulary of {config.vocab_size:,} and a context "
        f"of {config.max_position_embeddings:,} tokens. Exported by crialm.",
        "<!-- Say here what it is for and what it was trained on, and add a `license` line above. -->",
        "## How to run it",
        _example(tokenizer.can_chat, language=languages[0] if languages else "en"),
        "## Training",
    ]
    if base:
        parts.append(f"It starts from {escape(base)}.")
    elif origin:
        parts.append("What it started from is not on record.")
    if stages:
        parts.append(_stage_table(stages))
    if drawn := [stage for stage in stages if stage.metrics]:
        _draw_losses(folder / "loss.png", drawn)
        parts.append("![The loss in each stage of training](loss.png)")
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8", "replace")


def _recorded_languages(stages: list[_Stage]) -> list[str]:
    """Of the data, the last stage's first. Runs of older releases have none on record."""
    languages: list[str] = []
    for stage in reversed(stages):
        for run in reversed(stage.runs):
            languages += run.get("languages", [])
    return list(dict.fromkeys(languages))


def _example(can_chat: bool, language: str) -> str:
    if can_chat:
        messages = [{"role": "user", "content": _GREETINGS[language]}]
        return _USAGE.format(json.dumps(messages, ensure_ascii=False))
    usage = _USAGE.format(f'"{_OPENINGS[language]}"')
    return f"It is only pretrained: it continues text, and cannot chat.\n\n{usage}"


def _find_stages(model: Path) -> tuple[list[_Stage], Path | None]:
    """The runs that led to `model`, oldest first, and the model that the first began with, if any."""
    stages: list[_Stage] = []
    seen = set()
    is_continued = False  # whether the run found before this one continues it
    while run := _run_of(model):
        if run["folder"] in seen:  # copied over its own starting weights
            break
        seen.add(run["folder"])
        if is_continued:
            stages[0].runs.insert(0, run)
        else:
            stages.insert(0, _stage_up_to(model, run))

        parent = Path(run["settings"].get("continue_from") or "")
        is_continued = is_same_model(parent, run["identity"].get("parent"))
        if is_continued:
            model = parent
        elif init_from := run["settings"].get("init_from"):
            model = Path(init_from)
            if not is_same_model(model, run["identity"].get("weights")):
                break
        else:
            return stages, None  # trained from scratch
    return stages, model


def _run_of(model: Path) -> Record | None:
    """None unless `model` is the final/ or a checkpoint of a run whose record can be read."""
    with suppress(UserError, OSError):
        if re.fullmatch(r"final|step_\d+", model.resolve().name):
            folder = run_folder_of(model.resolve())
            if record := read_record(folder):
                return record | {"folder": folder}
    return None


def _stage_up_to(model: Path, run: Record) -> _Stage:
    saved = model.resolve()
    last_step = run.get("final_step", math.inf) if saved.name == "final" else step_of(saved)
    metrics = [line for line in whole_history(run["folder"]) if line["step"] <= last_step]
    name = _STAGES.get(run["kind"]) or run["kind"]  # a fork may add a kind
    return _Stage(name, [run], metrics)


def _stage_table(stages: list[_Stage]) -> str:
    columns = [_facts(stage) for stage in stages]
    table = [["", *(stage.name for stage in stages)]]
    for fact in columns[0]:
        cells = [column[fact] for column in columns]
        if any(cells):
            table.append([fact, *cells])
    return markdown_table(table)


def _facts(stage: _Stage) -> dict[str, str]:
    """What a run did not record is empty."""

    def last(key: str, number_format: str, unit: float = 1) -> str:
        points = series(stage.metrics, key)
        if not points:
            return ""
        _, value = points[-1]
        return format(value / unit, number_format)

    facts = {
        "data": _data_of(stage),
        "updates": last("step", ",.0f"),
        "tokens": last("tokens", ",.0f"),
        "hours": last("seconds", ",.3f", unit=3600),
        "GPU": _gpus_of(stage),
        "last training loss": last("loss", ".4f"),
        "last validation loss": last("val_loss", ".4f"),
    }
    for name in _HYPERPARAMETERS:
        values = [_as_text(run["settings"].get(name)) for run in stage.runs]  # a continued run may change it
        facts[name] = ", then ".join(value for value, _ in groupby(values) if value)
    return facts


def _data_of(stage: _Stage) -> str:
    """Only a count, as a file may be named after a patient or a client."""
    sources: set[str | None] = set()
    for run in stage.runs:
        named = run["settings"].get("data_dir", run["settings"].get("data"))
        if named is None:  # a fork's script may read other data
            return ""
        sources.update(named or [None])  # None is the sample
    if sources == {None}:
        return "crialm's sample"
    return "1 source" if len(sources) == 1 else f"{len(sources):,} sources"


def _gpus_of(stage: _Stage) -> str:
    gpus = []
    for run in stage.runs:
        gpus += [f"{launch['ranks']} x {launch['gpu']}" for launch in run["launches"] if launch.get("gpu")]
    return ", ".join(dict.fromkeys(gpus))


def _as_text(value: Any) -> str:
    if value is None or value is False:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _draw_losses(path: Path, stages: list[_Stage]) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(1 + 3.5 * len(stages), 3.2), layout="constrained")
    axes = figure.subplots(1, len(stages), squeeze=False)[0]
    for axis, stage in zip(axes, stages, strict=True):
        plot(axis, stage.metrics, "loss", "loss", "val_loss")
        axis.set_title(stage.name, parse_math=False)
        axis.set_xlabel("update")
        axis.legend()
    figure.savefig(path)
