"""What a run is (Recipe, RunConfig), how it is computed (Plan), and what its updates work on (TrainState)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError
from model import Llama, ModelConfig
from saved_models.locate import step_of
from saved_models.weights import is_same_model
from tokenizer.base import Tokenizer
from training.loss import cross_entropy

ForwardBackward = Callable[[Any, Any, float], dict[str, Tensor]]  # of the model, a micro-batch and a scale
BUILT_IN_OPTIMIZERS = ("muon", "adamw")  # these have default learning rates, and their state can be sharded
_UNDECIDED: Any = None


@dataclass
class Recipe:
    """The hyperparameters. These defaults are those of a stored run that names none, and never change."""

    max_seq_len: int
    total_batch_size: int
    max_steps: int
    optimizer: str
    learning_rate: float
    adamw_factor: float = 1.0  # AdamW's learning rate over Muon's
    weight_decay: float = 0.1
    warmup_ratio: float = 0.02
    decay_ratio: float = 0.5
    grad_clip: float = 1.0
    beta1: float | None = None
    beta2: float = 0.95
    embedding_factor: float | None = None  # the learning rate of embeddings that start large, over Muon's
    adamw_beta1: float | None = None  # where it is not Muon's momentum
    most_steps: int | None = None  # under --hours the clock moves max_steps, as far as this

    @property
    def momentum(self) -> float:
        """Remembers about a fortieth of the run: in a short one, old gradients are soon out of date."""
        if self.beta1 is not None:
            return self.beta1
        return min(0.95 if self.optimizer == "muon" else 0.9, max(0.75, 1 - 40 / self.max_steps))

    @property
    def decay_start(self) -> int:
        """The updates made before the learning rate begins to fall."""
        return math.floor(round(self.max_steps * (1 - self.decay_ratio), 6))


@dataclass
class RunConfig:
    """All that decides the result. `load_config` gives what is known, and the script adds the rest."""

    settings: Any  # the script's flags, over those of the run that is resumed or continued
    shape: ModelConfig = _UNDECIDED
    recipe: Recipe = _UNDECIDED
    tokenizer: Tokenizer = _UNDECIDED
    source: Path | None = None  # the weights that the run starts from; random ones if None
    checkpoint: Path | None = None  # what this launch goes on from: the run's own, or its parent's
    record: dict[str, Any] = field(default_factory=dict)  # what else settings.json holds
    sequences_per_row: int = 1  # of the data; a row of preference pairs has two
    started: float = 0.0  # the time.monotonic() at which this launch began
    finished: bool = False

    @property
    def lora_rank(self) -> int | None:
        return getattr(self.settings, "lora_rank", None)

    @property
    def parent(self) -> Path | None:
        """The checkpoint of another run that this one continues."""
        return Path(self.settings.continue_from) if self.settings.continue_from else None

    @property
    def first_step(self) -> int:
        return step_of(self.parent) if self.parent else 0

    @property
    def row_tokens(self) -> int:
        return self.sequences_per_row * self.recipe.max_seq_len

    @property
    def update_tokens(self) -> int:
        return self.recipe.total_batch_size * self.row_tokens

    def checked_source(self) -> Path:
        """For reading the starting weights, where another model may lie by now."""
        assert self.source
        expected = self.record.get("identity", {}).get("weights")
        if expected and not is_same_model(self.source, expected):
            fault = "holds other weights" if self.source.exists() else "is gone"
            raise UserError(
                f"this run needs the model that it started from, and {self.source} {fault}. "
                "Put that back, or name its new place with --init_from."
            )
        return self.source


@dataclass(frozen=True)
class Plan:
    """How it is computed. This decides speed and memory, and changes the result only by rounding."""

    device: torch.device
    dtype: torch.dtype
    batch_size: int  # the micro-batch
    recompute: bool = False  # gradient checkpointing
    compile: bool = False
    sharded: bool = False  # FSDP
    ranks: int = 1
    varlen: bool = False  # packed sequences go through varlen_attn, in place of a mask
    int8: bool = False  # unlike the rest, this rounds enough to be seen in the loss
    summary: tuple[str, ...] = field(default=(), compare=False)  # lines for the log


@dataclass(frozen=True)
class Objective:
    """All that a script tells runtime/ about itself."""

    forward_backward: ForwardBackward  # also run by the NaN guard
    evaluate: Callable[[Any, Any], dict[str, Tensor]] = cross_entropy  # the sums of a held-out micro-batch
    loss_unit: float = 1.0  # multiplies the NaN guard's margins, for a loss on another scale
    keep_best: bool = False  # final/ is the best validated model, and not the last
    next_command: tuple[str, str] = ("chat", "--model")  # the script to suggest at the end, and its flag


@dataclass
class TrainState:
    config: RunConfig
    plan: Plan
    objective: Objective
    model: Llama
    forward: Any  # the model, or its DDP wrapper
    optimizers: list[torch.optim.Optimizer]
    loss_scale: float = 1.0  # at least 2 in fp16, and 1 in any other precision
    steady_updates: int = 0  # since the loss scale last changed
    loss_kernel: Callable[..., Tensor] | None = None  # set while the layers and the loss run compiled
    events: list[tuple[str, str]] = field(default_factory=list)  # passes that were redone, and why
    safe_to_save: bool = False  # whether weights, optimizer state and the count of steps agree
