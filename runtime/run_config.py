"""Completing a run's config from its data: its place in that data, its intervals, and its identity."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cli import UserError, notice
from corpus.mixing import Mix, Place, places_after
from corpus.rows import Data
from runtime.checkpoints import read_progress
from runtime.older_formats import older_places
from runtime.resume import another_run
from runtime.settings_file import read_record
from saved_models.checksums import is_damaged
from saved_models.locate import run_folder_of
from training.config import RunConfig
from training.distributed import on_main, rank
from training.hardware import target_hardware, tokens_per_second
from training.recipe import continued_recipe, layer_parameters
from training.settings import as_json
from training.validation import validated_indices


def decide(config: RunConfig, data: Data) -> None:
    """Once the script has given `config` its shape, recipe and tokenizer. The result is settings.json."""
    length, record, mix, lines = config.recipe.max_seq_len, config.record, data.train, data.summary
    context = max(length, config.shape.max_position_embeddings)
    config.shape = replace(config.shape, max_position_embeddings=context)
    config.sequences_per_row = max(1, data.train[0].inputs.size // length)
    if config.source and not config.parent:
        lines.append(f"starting from {config.source}")
    if record["launches"]:
        _check_same_run(config, data)
        if isinstance(mix, Mix):
            mix.go_on_from([Place(*place) for place in record["identity"].get("sources", ())])
    elif config.checkpoint:
        position = _take_up_data(config, data, read_progress(config.checkpoint).position)
        record["first_position"] = position
        config.recipe = continued_recipe(config, data, position)
        place = "its place in the data" if position else "its place in any of this data that it has read"
        lines.append(f"continuing from {config.checkpoint}, with its optimizer state and {place}")

    identity = record["identity"]
    identity |= {"model": as_json(config.shape), "data": data.fingerprint, "files": data.files_fingerprint}
    if isinstance(mix, Mix):
        identity["sources"] = mix.places
    config.settings = replace(config.settings, **_intervals(config, data))
    config.finished = _is_finished(config)
    lines += _advice(config, data)


def _check_same_run(config: RunConfig, data: Data) -> None:
    before, shape = config.record["identity"], as_json(config.shape)
    if shape != shape | before["model"]:  # a field added since is no difference
        raise another_run(config.settings.out_dir, "the model's shape has changed")
    if data.fingerprint != before["data"]:
        if not data.files_fingerprint or before["files"] not in (None, data.files_fingerprint):
            raise another_run(config.settings.out_dir, "the data that it trains on has changed")
        data.summary.append("warning: the data now reads differently from when this run began; it goes on")


def _take_up_data(config: RunConfig, data: Data, position: int) -> int:
    """Set each source to the place that the parent had reached, and return the position to begin at."""
    parent, mix = config.record["identity"], data.train
    unchanged = parent["data"] == data.fingerprint
    if isinstance(mix, Mix):
        places = [Place(*place) for place in parent.get("sources", ())]
        places = places or older_places(parent, config.settings.seed, mix, unchanged)
        unchanged &= [place.weight for place in places] == [place.weight for place in mix.places]
        mix.go_on_from(places if unchanged else places_after(places, position))
    return position if unchanged else 0


def _intervals(config: RunConfig, data: Data) -> dict[str, int]:
    """Chosen by arithmetic and recorded, so that where a rollback lands does not depend on the clock."""
    settings, recipe = config.settings, config.recipe
    usual = 250
    if target_hardware(settings).device.type == "cuda":  # five minutes, so that stops take little of the time
        speed = tokens_per_second(settings, config.shape, recipe.max_seq_len)
        usual = max(usual, 50 * round(300 * speed / config.update_tokens / 50))
    # A short run is validated ten times, or as few as two if that would take a tenth of its time.
    held_out = sum(len(validated_indices(rows, recipe.max_seq_len)) for rows in data.validation.values())
    count = min(10, max(2, 0.3 * recipe.max_steps * recipe.total_batch_size // max(1, held_out)))
    return {
        "eval_interval": settings.eval_interval or min(usual, max(10, math.ceil(recipe.max_steps / count))),
        "save_interval": settings.save_interval or usual,
    }


def _is_finished(config: RunConfig) -> bool:
    """If so, says how to go on from it. A dry run still gets its plan, and a damaged final/ is rebuilt."""
    folder = config.settings.out_dir
    if config.settings.dry_run or not (config.record["launches"] and (folder / "final").exists()):
        return False
    if on_main(lambda: is_damaged(folder / "final")):
        return False
    if rank() == 0:
        print(
            f"{folder} is finished, and was left as it is. To train further, pass --continue_from {folder} "
            f"with a new length, or --init_from {folder} to fine-tune it, and another --out_dir."
        )
    return True


def _advice(config: RunConfig, data: Data) -> Iterator[str]:
    recipe, total = config.recipe, config.recipe.total_batch_size
    if total >= 4096 and config.settings.was_typed("total_batch_size") and rank() == 0:
        notice(
            f"warning: --total_batch_size counts sequences, so each update takes {config.update_tokens:,} "
            f"tokens. If you meant {total:,} tokens, "
            f"pass --total_batch_size {max(1, total // recipe.max_seq_len)}."
        )
    if data.is_assumed:
        yield f"no data was read; this plan assumes {recipe.max_steps * config.update_tokens:,} tokens"
        return
    if recipe.most_steps and recipe.max_steps >= recipe.most_steps:
        yield "--hours: the text may run out sooner. More text, or more --epochs, would use the time"
    if isinstance(data.train, Mix):
        end = config.record.get("first_position", 0) + (recipe.max_steps - config.first_step) * total
        for name, times in data.train.repeats(end).items():
            yield f"{name} will be read {times:.2f} times"
    parameters, tokens = layer_parameters(config.shape), len(data.train) * recipe.max_seq_len
    if config.source is None and not data.is_sample and tokens < parameters:
        yield (
            f"warning: too little text for this model: {tokens:,} tokens for about {parameters:,} weights in "
            "its layers, where 20 for each would use them well. Bring more text, or use a smaller model"
        )
    if config.source and not config.checkpoint:
        with suppress(UserError, OSError):
            earlier = read_record(folder := run_folder_of(config.source))
            if earlier and earlier["identity"]["data"] == data.fingerprint:
                yield (
                    f"warning: {folder} was trained on this very data, which --init_from reads from the "
                    f"start, at the learning rate for fine-tuning. To go on, use --continue_from {folder}"
                )
