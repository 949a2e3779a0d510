"""The flags that both trainers take. Each script adds its own."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cli import UserError
from model import PRESETS


@dataclass(frozen=True)
class TrainSettings:
    out_dir: Path | None = None
    """The run's folder; a new one under out/ if left out. A folder that holds this run continues it."""
    init_from: str | None = None
    """Start from this run, checkpoint, Hugging Face folder or hub name."""
    resume: bool = False
    """Continue the newest unfinished run, or the one in --out_dir, with its recorded settings."""

    total_batch_size: int | None = None
    """Rows per update, over all ranks. Chosen from the amount of data if left out."""
    gradient_accumulation_steps: int | None = None
    """With --batch_size, stands in for the total: batch x steps x ranks."""
    max_seq_len: int | None = None
    """Tokens per row. The model's context, up to 2,048, if left out."""
    max_steps: int | None = None
    """Updates in the run and its schedule; the data repeats as needed."""
    epochs: float | None = None
    """Passes over the data, when --max_steps is left out: 1 in pretraining, 2 in SFT, more for the sample."""
    learning_rate: float | None = None
    """The peak rate; chosen if left out. Muon's steps are scaled to the size of AdamW's at this rate, and
    beside Muon, embeddings and norms that start from random values take four times it."""
    optimizer: Literal["adamw", "muon"] = "muon"
    """muon trains the blocks' matrices with Muon and the rest with AdamW."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the matrix products. auto: bfloat16 on a card that has it, else float16; float32 on CPU."""
    seed: int = 0
    """Sets the starting weights and the order of the data."""

    batch_size: int | None = None
    """Rows per forward pass on one device: changes speed and memory, not the result. Fitted if left out."""
    recompute: Literal["auto", "on", "off"] = "auto"
    """Trade time for memory by running each block twice. auto: only if nothing fits without it."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile the blocks and the loss. auto: on a card."""
    fsdp: bool = False
    """Under torchrun, shard weights, gradients and optimizer state over the ranks."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    memory_gb: float | None = None
    """The card's capacity in GiB. What is free, if left out."""

    log_interval: int = 10
    """Updates between log lines."""
    eval_interval: int = 250
    """Updates between validations."""
    save_interval: int = 250
    """Updates between checkpoints. One is also written every ten minutes."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics here."""

    dry_run: bool = False
    """Print the memory plan and exit. Needs no card, data or weights."""
    world_size: int | None = None
    """With --dry_run: the number of cards."""
    vocab_size: int | None = None
    """With --dry_run: the vocabulary's size."""
    preset: str | None = None
    """The model's shape: tiny, small, base, 1b or 7b. pretrain.py chooses from the corpus if left out."""

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name != "seed" and type(value) in (int, float) and not 0 < value < math.inf:
                raise UserError(f"--{name} must be a positive number, not {value}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be between 0 and {2**32 - 1}.")
        if self.preset not in (None, *PRESETS):
            raise UserError(f"--preset {self.preset} is not known. Use one of {', '.join(PRESETS)}.")
        if self.gradient_accumulation_steps and not self.batch_size:
            raise UserError(
                "--gradient_accumulation_steps needs --batch_size. Or give --total_batch_size alone."
            )
        if not self.dry_run and (self.world_size or self.vocab_size):
            raise UserError(
                "--world_size and --vocab_size go with --dry_run. A real run takes its ranks from torchrun "
                "and its vocabulary from the tokenizer."
            )
