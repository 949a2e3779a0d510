"""What a run's updates work on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from model import Llama
from training.config import Objective, Plan, TrainConfig
from training.recipe import Recipe


@dataclass
class TrainState:
    config: TrainConfig
    recipe: Recipe  # the config's, as it is now: under --hours its length follows the clock
    plan: Plan  # replaced by one that needs less memory, if the GPU runs out
    objective: Objective
    model: Llama
    forward: Any  # the model, or its DDP wrapper
    optimizers: list[torch.optim.Optimizer]
    loss_scale: float = 1.0  # at least 2 in fp16, and 1 in any other precision
    steady_updates: int = 0  # since the loss scale last changed
    loss_kernel: Callable[..., Tensor] | None = None  # set while the layers and the loss run compiled
    events: list[tuple[str, str]] = field(default_factory=list)  # each a kind and a message, for the log
    safe_to_save: bool = False  # whether weights, optimizer state and the count of steps agree
