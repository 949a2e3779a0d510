"""The flags that all trainers take. Each script adds its own."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from cli import Flags, UserError, flag
from corpus.examples import MAX_SEQ_LEN
from model import PRESETS

MAX_STEPS = 10**9
MAX_WEIGHT_DECAY = 100

# What a later launch does with a flag that the run has recorded, by its scope. A plain field has "run".
#   scope     on a resume          with --continue_from
#   run       must stay            inherited, unless it is typed
#   length    must stay            chosen again, unless it is typed
#   recipe    must stay            chosen again, unless it is typed now or was for an earlier run
#   fixed     must stay            must stay
#   shape     must stay            must stay. It is also refused beside --init_from
#   path      its files may move   inherited, unless it is typed
#   free      may change           inherited, unless it is typed
#   launch    is not recalled      is not inherited


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Flags):
    # Passes over the data, where neither --epochs nor --max_steps is given. Each script sets its own.
    EPOCHS: ClassVar[float] = 1
    SAMPLE_EPOCHS: ClassVar[float] = 1  # on the shipped sample, which is there to be learnt by heart
    MOST_EPOCHS: ClassVar[float] = 1  # under --hours
    MOST_REPEATS: ClassVar[float] = (
        math.inf
    )  # over any one source, however heavily --data_weights draws on it

    out_dir: Path | None = flag("launch", group="everyday")
    """The run's folder; a new one under out/ if left out. A folder that holds this run continues it."""
    init_from: str | None = flag("path", group="everyday")
    """Start from this run, checkpoint, Hugging Face folder or hub name."""
    resume: bool = flag("launch", False, group="everyday")
    """Continue the newest unfinished run, or the one in --out_dir, with its recorded settings."""
    continue_from: str | None = flag("length", group="everyday")
    """Go on, to a new length, from this run's last healthy checkpoint before its learning rate fell."""
    hours: float | None = flag("length", most=10**4, group="everyday")
    """A time budget, in place of --max_steps. It chooses the size, and the clock sets the length."""
    max_steps: int | None = flag("length", most=MAX_STEPS, group="everyday")
    """Updates in the run and its schedule; the data repeats as needed."""
    epochs: float | None = flag("length", most=10**6, group="everyday")
    """Passes over the data, when --max_steps is left out: 2 in SFT, otherwise 1; more for the sample."""
    preset: str | None = flag("shape", group="everyday")
    """The model's shape: tiny, mini, compact, small, medium, base, big, large, 1b or 7b.
    pretrain.py chooses from the corpus if left out."""
    batch_size: int | None = flag("launch", most=2**20, group="everyday")
    """The micro-batch: sequences per pass and device. Changes speed and memory only. Fitted if left out."""

    max_seq_len: int | None = flag("fixed", most=MAX_SEQ_LEN, group="data")
    """Tokens per sequence. Left out: the model's context up to 2048, or in tuning what holds most chats."""

    total_batch_size: int | None = flag("recipe", most=2**20, group="training")
    """Sequences per update, over all ranks. Chosen from the amount of data if left out."""
    gradient_accumulation_steps: int | None = flag("launch", most=2**20, group="training")
    """With --batch_size, stands in for the total: batch x steps x ranks."""
    learning_rate: float | None = flag("recipe", most=10**6, group="training")
    """The peak learning rate; chosen if left out. Muon's steps are scaled to the size of AdamW's.
    Embeddings that start from random values take a multiple of it, which the run prints."""
    optimizer: str = flag("fixed", "muon", group="training")
    """muon (on the layers' matrices, with AdamW on the rest), adamw, or yours in training/optimizer.py."""
    seed: int = flag("fixed", 0, least=0, most=2**32 - 1, group="training")
    """Sets the starting weights and the order of the data."""
    weight_decay: float | None = flag("recipe", least=0, most=MAX_WEIGHT_DECAY, group="training")
    """On the matrices. This and the flags below it are chosen if left out, and recorded in settings.json."""
    warmup_ratio: float | None = flag("length", least=0, most=1, group="training")
    """The share of the run over which the learning rate rises."""
    decay_ratio: float | None = flag("recipe", least=0, most=1, group="training")
    """The share of the run, at its end, over which the learning rate falls to zero."""
    grad_clip: float | None = flag(least=0, most=10**6, group="training")
    """The largest gradient norm; 0 for no clipping."""
    beta1: float | None = flag("recipe", least=0, most=0.999999, group="training")
    """Momentum, of Muon and AdamW. Beside Muon, AdamW keeps 0.8 for a new model with untied embeddings."""
    beta2: float | None = flag(least=0, most=0.999999, group="training")
    """The decay of AdamW's mean squared gradient."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag("free", "auto", group="speed_and_memory")
    """Mixed precision. auto: bfloat16 on an NVIDIA GPU that has it, else float16; float32 elsewhere."""
    recompute: Literal["auto", "on", "off"] = flag("free", "auto", group="speed_and_memory")
    """Gradient checkpointing: trades time for memory. auto: only if nothing fits without it."""
    compile: Literal["auto", "on", "off"] = flag("free", "auto", group="speed_and_memory")
    """torch.compile the layers and the loss. auto: on an NVIDIA GPU, for a run of over two minutes."""
    fsdp: bool = flag("free", False, group="speed_and_memory")
    """Under torchrun, shard weights, gradients and optimizer state over the ranks."""
    device: str = flag("free", "auto", group="speed_and_memory")
    """auto, cpu, cuda, cuda:N or mps (Apple's GPU, which auto never takes)."""
    memory_gb: float | None = flag("free", most=10**6, group="speed_and_memory")
    """The GPU's capacity in GiB. What is free, if left out."""
    int8: bool = flag("free", False, group="speed_and_memory")
    """Run the layers' matrix products in int8, for speed on a GeForce. Needs the int8 extra."""

    log_interval: int = flag("free", 10, most=MAX_STEPS, group="logging")
    """Updates between log lines."""
    eval_interval: int | None = flag("free", most=MAX_STEPS, group="logging")
    """Updates between validations. Left out: as between checkpoints, or fewer in a short run."""
    save_interval: int | None = flag("free", most=MAX_STEPS, group="logging")
    """Updates between checkpoints. Left out: 250, or five minutes' worth on a GPU if that is more."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag("free", (), group="logging")
    """Also send the metrics here."""

    dry_run: bool = flag("launch", False, group="dry_run")
    """Print the plan (memory, length, disk space and time) and exit. Needs no GPU or weights."""
    world_size: int | None = flag("launch", most=4096, group="dry_run")
    """With --dry_run: the number of GPUs."""
    vocab_size: int | None = flag("launch", most=2**19, group="dry_run")
    """With --dry_run: the vocabulary's size."""
    gpu: str | None = flag("launch", group="dry_run")
    """With --dry_run: plan for this GPU, such as "RTX 3090", T4 or A100, in place of this machine's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in (None, *PRESETS):
            raise UserError(f"--preset {self.preset} is not known. Use one of {', '.join(PRESETS)}.")
        if self.gradient_accumulation_steps and not self.batch_size:
            raise UserError("--gradient_accumulation_steps needs --batch_size. Or use --total_batch_size.")
        if not self.dry_run and (self.gpu or self.world_size or self.vocab_size):
            raise UserError(
                "--gpu, --world_size and --vocab_size go with --dry_run. A real run takes its GPU from "
                "--device cuda:N, its ranks from torchrun and its vocabulary from the tokenizer."
            )
