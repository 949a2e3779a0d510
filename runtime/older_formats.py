"""All that reads the runs of earlier releases: each function turns something of theirs into today's."""

from pathlib import Path
from typing import Any

from torch import Tensor

from corpus.mixing import Mix, Place
from runtime.state_dicts import read_state
from saved_models.weights import weights_fingerprint
from training.recipe import Recipe
from training.state import TrainState

# What a run trained with, if its record does not say. These never change.
_UNRECORDED_RECIPE = {
    "adamw_factor": 1.0,
    "weight_decay": 0.1,
    "warmup_ratio": 0.02,
    "decay_ratio": 0.5,
    "grad_clip": 1.0,
    "beta1": None,
    "beta2": 0.95,
    "embedding_factor": None,
    "adamw_beta1": None,
    "most_steps": None,
}


def upgraded_record(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    settings = _upgraded_settings(record["settings"])
    # A continued run kept all of its parent's hyperparameters, so any of them may have been typed.
    inherited = settings if settings.get("continue_from") else {}
    record = {"validation_weights": None, "inherited": inherited, **record, "settings": settings}
    if "revision" in record:
        return record
    identity = {"files": None, "parent": None, "data_weights": settings.get("data_weights")}
    identity |= record["identity"]
    if settings.get("continue_from") and not identity["parent"]:  # it began with a copy of that checkpoint
        copy = folder / "checkpoints" / Path(settings["continue_from"]).name
        identity["parent"] = weights_fingerprint(copy) if copy.exists() else None
    # Under revision 1, corpus/ reads the data as it was read then.
    return {"id": None, "first_position": 0, **record, "revision": 1, "identity": identity}


def _upgraded_settings(stored: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = _UNRECORDED_RECIPE | stored
    if settings["beta1"] is None:
        most = 0.95 if settings["optimizer"] == "muon" else 0.9
        settings["beta1"] = min(most, max(0.75, 1 - 40 / settings["max_steps"]))
    settings.setdefault("starting_weights", "tuned" if settings["embedding_factor"] else "plain")
    settings.setdefault("sequences_per_row", 2 if "beta" in settings else 1)  # only DPO has that flag
    return settings


def upgraded_progress(stored: dict[str, Any]) -> dict[str, Any]:
    progress = dict(stored)
    if "trouble" in stored:
        progress["strikes"] = stored["trouble"]
        progress["diverged_step"] = stored.get("trouble_step", 0)
    if "anchor" in stored:
        progress["position"] = max([stored["position"], *(end for _, end in stored["passed_over"])])
        progress["lr_cut"] = stored["rate_factor"]
        progress["last_healthy_step"] = stored["anchor"] or stored["step"]  # step 0 was not saved
        if stored.get("healthy") is None:
            progress["healthy"] = stored["trouble"] == 0
    return progress


def older_token_count(step: int, recipe: Recipe) -> int:
    """For a checkpoint that did not count its tokens."""
    return step * recipe.update_tokens


def older_optimizer_states(
    folder: Path, progress: dict[str, Any], state: TrainState
) -> list[dict[str, Any]] | None:
    """Each optimizer's `state_dict`, or None if the stored `progress` shows a checkpoint of today's kind.

    They went by the weights' names, in one dict for Muon and AdamW, and one for each of a fork's optimizers.
    """
    if "anchor" not in progress:
        return None
    names: dict[Any, str] = {weight: name for name, weight in state.model.named_parameters()}
    present: dict[str, Any] = {}
    for optimizer in state.optimizers:
        present |= {names[weight]: value for weight, value in optimizer.state.items() if weight in names}
    stored = read_state(folder, "optimizer", present, state.plan.device)

    states = []
    for number, optimizer in enumerate(state.optimizers):
        members = [names.get(weight) for group in optimizer.param_groups for weight in group["params"]]
        built_in = {"state": {name: stored[name] for name in members if name in stored}}
        state_dict = stored.get(f"optimizer {number}", built_in)
        if "param_groups" not in state_dict:  # else it is the optimizer's own state_dict
            indices = {name: index for index, name in enumerate(members)}
            state_dict["state"] = {indices.get(key, key): value for key, value in state_dict["state"].items()}
            state_dict["param_groups"] = state_dict.pop("groups", [{} for _ in optimizer.param_groups])
        states.append(state_dict)
    return states


def older_places(identity: dict[str, Any], seed: int, mix: Mix, same_data: bool) -> list[Place]:
    """One fingerprint was recorded for all sources, which tells them apart only if there was one."""
    if not same_data:
        return [Place(identity["data"], shuffle_key=f"{seed} 0", start=0, weight=1)]
    weights = identity.get("data_weights") or [len(rows) for rows in mix.sources.values()]
    return [place._replace(weight=weight) for place, weight in zip(mix.places, weights, strict=True)]


def older_reference(stored: dict[str, Tensor], data_fingerprint: str) -> Tensor | None:
    """DPO's reference scores were named for the data alone, and not also for the model."""
    return stored.get(data_fingerprint)
