"""What a model is trained from (TrainConfig), how that is computed (Plan), and to what end (Objective)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import UserError
from model import ModelConfig
from saved_models.locate import step_of
from saved_models.weights import is_same_model
from tokenizer.base import Tokenizer
from training.loss import cross_entropy
from training.recipe import Recipe

ForwardBackward = Callable[[Any, Any, float], dict[str, Tensor]]  # of the model, a micro-batch and a scale
_LEFT_TO_THE_SCRIPT: Any = None


@dataclass
class TrainConfig:
    """All that decides the result. `load_config` gives what is on the disk, and `main` chooses the rest."""

    settings: Any  # the script's flags, over those of the run that is resumed or continued
    shape: ModelConfig = _LEFT_TO_THE_SCRIPT
    recipe: Recipe = _LEFT_TO_THE_SCRIPT
    tokenizer: Tokenizer = _LEFT_TO_THE_SCRIPT
    source: Path | None = None  # the model that the run starts from; random weights if None
    source_fingerprint: str | None = None  # of its weights, when the run began
    checkpoint: Path | None = None  # what this launch goes on from: the run's own, or its parent's

    @property
    def trained_shape(self) -> ModelConfig:
        """`shape`, with its context lengthened if the run's sequences are longer."""
        context = max(self.shape.max_position_embeddings, self.recipe.max_seq_len)
        return replace(self.shape, max_position_embeddings=context)

    @property
    def lora_rank(self) -> int | None:
        return getattr(self.settings, "lora_rank", None)  # pretrain.py has no such flag

    @property
    def parent(self) -> Path | None:
        """The checkpoint of another run that this one continues."""
        return Path(self.settings.continue_from) if self.settings.continue_from else None

    @property
    def is_from_scratch(self) -> bool:
        """Whether the run began with random weights or, if it continues others, the first of them did."""
        return not (self.source_fingerprint if self.parent else self.source)

    @property
    def first_step(self) -> int:
        return step_of(self.parent) if self.parent else 0

    def checked_source(self, copy: Path | None = None) -> Path:
        """`source` or a `copy` of it, to read weights from: another model may lie there by now."""
        source = copy or self.source
        assert source
        if self.source_fingerprint and not is_same_model(source, self.source_fingerprint):
            fault = "holds other weights" if source.exists() else "is gone"
            raise UserError(
                f"this run needs the model that it started from, and {source} {fault}. "
                "Put that back, or name its new place with --init_from."
            )
        return source


@dataclass(frozen=True)
class Plan:
    """How it is computed. This decides speed and memory, and changes the result only by rounding."""

    device: torch.device
    dtype: torch.dtype  # of mixed precision (AMP)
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
    next_command: tuple[str, ...] = ("chat", "--model")  # suggested at the end, before the run's folder
