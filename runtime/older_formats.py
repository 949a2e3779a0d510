"""All that reads the runs of earlier releases: each function turns something of theirs into today's.

Their records have no `revision`. They get 1, under which corpus/ reads their data as it was read then.
"""

from pathlib import Path
from typing import Any

from corpus.mixing import Mix, Place
from runtime.state_dicts import read_state
from saved_models.weights import weights_fingerprint
from training.config import TrainState


def upgraded_record(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    if "revision" in record:
        return record
    settings, identity = record["settings"], {"files": None, "parent": None} | record["identity"]
    identity.setdefault("data_weights", settings.get("data_weights"))
    if settings.get("continue_from") and not identity["parent"]:  # it began with a copy of that checkpoint
        copy = folder / "checkpoints" / Path(settings["continue_from"]).name
        identity["parent"] = weights_fingerprint(copy) if copy.exists() else None
    return {"id": None, "first_position": 0} | record | {"revision": 1, "identity": identity}


def upgraded_progress(stored: dict[str, Any]) -> dict[str, Any]:
    if "anchor" not in stored:
        return stored
    return stored | {
        "position": max([stored["position"], *(end for _, end in stored["passed_over"])]),
        "lr_cut": stored["rate_factor"],
        "last_healthy_step": stored["anchor"] or stored["step"],  # step 0 was not saved
        "healthy": stored["trouble"] == 0 if stored.get("healthy") is None else stored["healthy"],
    }


def older_optimizer_states(folder: Path, state: TrainState) -> list[dict[str, Any]]:
    """They went by the weights' names, in one dict for Muon and AdamW, and one for each of a fork's."""
    names: dict[Any, str] = {weight: name for name, weight in state.model.named_parameters()}
    present = {names[w]: value for one in state.optimizers for w, value in one.state.items() if w in names}
    stored = read_state(folder, "optimizer", present, state.plan.device)
    states = []
    for number, optimizer in enumerate(state.optimizers):
        members = [names.get(weight) for group in optimizer.param_groups for weight in group["params"]]
        built_in = {"state": {name: stored[name] for name in members if name in stored}}
        own = stored.get(f"optimizer {number}", built_in)
        if "param_groups" not in own:  # else it is the optimizer's own state_dict
            indices = {name: index for index, name in enumerate(members)}
            own["state"] = {indices.get(key, key): value for key, value in own["state"].items()}
            own["param_groups"] = own.pop("groups", [{} for _ in optimizer.param_groups])
        states.append(own)
    return states


def older_places(identity: dict[str, Any], seed: int, mix: Mix, same_data: bool) -> list[Place]:
    """One fingerprint was recorded for all sources, which tells them apart only if there was one."""
    if not same_data:
        return [Place(identity["data"], f"{seed} 0", 0, 1)]
    weights = identity.get("data_weights") or [len(rows) for rows in mix.sources.values()]
    return [place._replace(weight=weight) for place, weight in zip(mix.places, weights, strict=True)]
