"""Nested state on disk, such as an optimizer's: tensors in safetensors, and the rest in JSON."""

import copy
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from cli import UserError
from saved_models.tensors import read_tensors
from storage import read_json
from training.build import fill

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def flatten(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """Its outline, for JSON, and its tensors by their paths, such as `0:state:3:exp_avg`."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            name = path if path not in tensors else f"{path}:{len(tensors)}"  # keys 1 and "1" share a path
            tensors[name] = value
            return {"tensor": name, **_describe(value)}
        prefix = f"{path}:" if path else ""
        if isinstance(value, dict):  # as pairs, since JSON's keys are all strings
            return {"dict": [[outline(key, ""), outline(value[key], f"{prefix}{key}")] for key in value]}
        if isinstance(value, deque):
            return {"deque": outline(list(value), path), "maxlen": value.maxlen}
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                return {kind: [outline(item, f"{prefix}{index}") for index, item in enumerate(value)]}
        raise UserError(
            f"the state {path} is a {type(value).__name__}, which cannot be saved, as nothing is pickled. "
            "Keep it as tensors, numbers, strings, lists and dicts."
        )

    return outline(state, ""), tensors


def _describe(tensor: Tensor) -> dict[str, Any]:
    """With the order of its dimensions in memory, as a matrix product may round differently in another."""
    strides = tensor.stride()
    return {
        "shape": tensor.shape,
        "order": sorted(range(tensor.ndim), key=lambda dim: -strides[dim]),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "cpu": tensor.is_cpu,
    }


def _tensor_for(described: dict[str, Any], existing: Tensor | None, device: torch.device) -> Tensor:
    """To read a stored tensor into: the existing one if that fits, so that resuming takes no more memory."""
    shape = tuple(described["shape"])
    dtype = getattr(torch, described["dtype"])
    if existing is not None and existing.shape == shape and existing.dtype == dtype:
        return existing
    is_step_count = described["cpu"] and not shape  # torch's optimizers keep that on the CPU
    return torch.empty_permuted(
        shape, described["order"], dtype=dtype, device="cpu" if is_step_count else device
    )


def read_state(folder: Path, stem: str, present: Any, device: torch.device) -> Any:
    """What was saved of `present`. Its tensors are filled in place, where they are of the right kind."""
    outline, existing = flatten(present)
    if (folder / f"{stem}.json").exists():  # else it has the outline of the present state
        outline = read_json(folder / f"{stem}.json", "state")["state"]
    targets: dict[str, Tensor] = {}

    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            name = node["tensor"]
            targets[name] = _tensor_for(node, existing.get(name), device)
            return targets[name]
        if "dict" in node:
            return {rebuild(key): rebuild(item) for key, item in node["dict"]}
        if "deque" in node:
            return deque(rebuild(node["deque"]), node["maxlen"])
        ((kind, items),) = node.items()
        return _SEQUENCES[kind](map(rebuild, items))

    state = rebuild(outline)
    fill(targets, read_tensors(folder, stem, allow_infinite=True), folder)
    return state


class OptimizerStates:
    """The `state_dict` of each optimizer, less the options that its groups still have from the recipe.

    Those are left to the recipe, which --continue_from may change.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._first_groups = [copy.deepcopy(one.state_dict()["param_groups"]) for one in optimizers]

    def state_dict(self) -> list[dict[str, Any]]:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        for state, first_groups in zip(states, self._first_groups, strict=True):
            state["param_groups"] = list(map(_changed, state["param_groups"], first_groups))
        return states

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state, first_groups in zip(self._optimizers, states, self._first_groups, strict=True):
            groups = [first | saved for first, saved in zip(first_groups, state["param_groups"], strict=True)]
            optimizer.load_state_dict(state | {"param_groups": copy.deepcopy(groups)})
            # torch has cast each tensor to its weight's dtype, which would spoil an integer or 16-bit state.
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for index, weight in enumerate(weights):
                loaded = optimizer.state.get(weight, {})
                stored = state["state"].get(index, {})
                for key in loaded.keys() & stored.keys():
                    loaded[key] = stored[key]


def _changed(group: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers keep counts and estimates in their groups."""
    return {
        key: value
        for key, value in group.items()
        if key != "params" and (isinstance(value, Tensor | list | dict) or value != first.get(key))
    }
