"""A run's config, and the last step in making it: setting it against the data and the run's record."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from cli import UserError, notice, say
from corpus.mixing import Mix, Place, places_after
from corpus.rows import Data
from runtime.hardware import speed_under_hours
from runtime.older_formats import older_places
from runtime.progress import read_progress
from runtime.run_folder import RunFolder
from runtime.settings_file import Record, another_run, read_record
from saved_models.locate import run_folder_of
from storage import as_json
from training.config import TrainConfig
from training.distributed import rank
from training.recipe import Recipe, continued_recipe, layer_parameters


@dataclass
class RunConfig(TrainConfig):
    """A TrainConfig, with what ties it to a run's folder."""

    record: Record = field(default_factory=dict)  # what settings.json holds; see docs/formats.md
    folder: RunFolder | None = None  # --out_dir, locked. Without that flag, `start_run` makes a new one
    parent_recipe: Recipe | None = None  # at the first launch of a continued run
    finished: bool = False  # at an earlier launch
    started: float = 0.0  # the time.monotonic() at which this launch began
    notes: list[str] = field(default_factory=list)  # lines for the log, on what was chosen and why

    @property
    def data_version(self) -> int:
        """Of the rules by which files become sequences. A run keeps those that it began with."""
        return self.record["revision"]


def decide(config: RunConfig, data: Data) -> None:
    """Check a resumed run against its record, or place a continued one in its data; and record the result."""
    if config.source and not config.parent:
        config.notes.append(f"starting from {config.source}")
    if config.record["launches"]:
        _check_same_run(config, data)
        if isinstance(data.train, Mix):
            data.train.go_on_from(_recorded_places(config.record))
    else:
        config.record["validation_weights"] = _validation_weights(data)
    if config.parent and config.parent_recipe:
        position = _take_up_data(config, data, read_progress(config.parent).position)
        config.record["first_position"] = position
        # The one value that is set here and not in `main`: the new length depends on that position.
        config.recipe = continued_recipe(
            config.parent_recipe,
            config.recipe,
            config.settings,
            data,
            config.first_step,
            position,
            speed_under_hours(config, data),
        )
        place = "its place in the data" if position else "its place in any of this data that it has read"
        config.notes.append(f"continuing from {config.parent}, with its optimizer state and {place}")

    config.record["identity"] |= _identity(config, data)
    config.notes += _advice(config, data)
    if config.finished and rank() == 0:
        folder = config.settings.out_dir
        say(
            f"{folder} is finished, and was left as it is. To train further, pass --continue_from {folder} "
            f"with a new length, or --init_from {folder} to fine-tune it, and another --out_dir."
        )


def _validation_weights(data: Data) -> list[float] | None:
    """Each held-out source's share in training. None if one is not trained on, such as --val_data."""
    shares = data.train.shares() if isinstance(data.train, Mix) else {}
    if not data.validation.keys() <= shares.keys():
        return None
    return [shares[name] for name in data.validation]


def _identity(config: RunConfig, data: Data) -> Record:
    """What a later launch must find unchanged."""
    identity = {
        "model": as_json(config.trained_shape),
        "data": data.fingerprint,
        "files": data.files_fingerprint,
    }
    if isinstance(data.train, Mix):
        return identity | {"sources": data.train.places}
    return identity


def _recorded_places(record: Record) -> list[Place]:
    return [Place(*place) for place in record["identity"].get("sources", ())]


def _check_same_run(config: RunConfig, data: Data) -> None:
    before = config.record["identity"]
    shape = as_json(config.trained_shape)
    # Only the recorded fields: one that a fork has added since is no difference.
    if any(shape.get(name) != value for name, value in before["model"].items()):
        raise another_run(config.settings.out_dir, "the model's shape has changed")
    if data.fingerprint == before["data"]:
        return
    # The same files can give other tokens, after a change to the code that reads them.
    same_files = data.files_fingerprint and before["files"] in (None, data.files_fingerprint)
    if not same_files:
        raise another_run(config.settings.out_dir, "the data that it trains on has changed")
    entries = config.record["settings"].get("data", [])
    if entries != as_json(config.settings).get("data", []):  # their order decides each one's weight and turn
        raise another_run(config.settings.out_dir, f"--data was {' '.join(entries)}")
    config.notes.append("warning: the data now reads differently from when this run began; it goes on")


def _take_up_data(config: RunConfig, data: Data, position: int) -> int:
    """Set each source to the place that the parent had reached, and return the position to begin at.

    That is the parent's `position` for the same mix of the same data, and 0 for any other.
    """
    parent = config.record["identity"]  # copied from the parent's record, until `decide` writes its own
    mix = data.train
    same_data = parent["data"] == data.fingerprint
    if not isinstance(mix, Mix):  # a fork's own source
        return position if same_data else 0
    places = _recorded_places(config.record) or older_places(parent, config.settings.seed, mix, same_data)
    if same_data and [place.weight for place in places] == [place.weight for place in mix.places]:
        mix.go_on_from(places)
        return position
    mix.go_on_from(places_after(places, position))  # another mix, which counts its sequences from 0
    return 0


def _advice(config: RunConfig, data: Data) -> Iterator[str]:
    recipe = config.recipe
    batch = recipe.total_batch_size
    if batch >= 4096 and config.settings.was_typed("total_batch_size") and rank() == 0:
        notice(
            f"warning: --total_batch_size counts sequences, so each update takes {recipe.update_tokens:,} "
            f"tokens. If you meant {batch:,} tokens, "
            f"pass --total_batch_size {max(1, batch // recipe.max_seq_len)}."
        )
    if data.is_assumed:
        yield f"no data was read; this plan assumes {recipe.max_steps * recipe.update_tokens:,} tokens"
        return
    if recipe.most_steps and recipe.max_steps >= recipe.most_steps:
        yield "--hours: the text may run out sooner. More text, or more --epochs, would use the time"
    if config.settings.dry_run or not config.settings.hours:  # else the run says it, once it knows its speed
        yield from passes_over_the_data(config, recipe, data)

    parameters = layer_parameters(config.shape)
    tokens = len(data.train) * recipe.max_seq_len
    if config.source is None and not data.is_sample and tokens < parameters:
        yield (
            f"warning: too little text for this model: {tokens:,} tokens for about {parameters:,} weights in "
            "its layers, where 20 for each would use them well. Bring more text, or use a smaller model"
        )
    if config.source and not config.checkpoint:
        folder = run_folder_of(config.source)
        with suppress(UserError, OSError):  # the model need not come from a run of ours
            earlier = read_record(folder)
            if earlier and earlier["identity"]["data"] == data.fingerprint:
                yield (
                    f"warning: {folder} was trained on this very data, which --init_from reads from the "
                    f"start, at the learning rate for fine-tuning. To go on, use --continue_from {folder}"
                )


def passes_over_the_data(config: RunConfig, recipe: Recipe, data: Data) -> Iterator[str]:
    """A line for each source."""
    if not isinstance(data.train, Mix):
        return
    rows = (recipe.max_steps - config.first_step) * recipe.total_batch_size
    repeats = data.train.repeats(config.record.get("first_position", 0) + rows)
    for name, times in repeats.items():
        yield f"{name} will be read {times:.2f} times"
    settings = config.settings
    has_default_length = not (settings.max_steps or settings.epochs or data.is_sample)
    if has_default_length and data.train.rows_within(settings.MOST_REPEATS) < len(data.train):
        yield (
            f"the run ends before any source is read over {settings.MOST_REPEATS} times. "
            "For a longer one, give the small source less of --data_weights, or pass --epochs"
        )
