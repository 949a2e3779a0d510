"""The flags that all trainers take. Each script adds its own."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from cli import Flags, UserError, flag
from corpus.examples import MAX_SEQ_LEN
from model import PRESETS

MAX_STEPS = 10**9

# What a later launch does with a flag that the run has recorded, by its scope. A plain field has "run".
#            on a resume                      with --continue_from
#   run      must stay                        inherited unless it is typed
#   length   must stay                        decided anew
#   fixed    must stay                        must stay
#   shape    must stay                        must stay; nor can a model from --init_from take it
#   path     may move, as content is compared inherited unless it is typed
#   free     may change                       inherited unless it is typed
#   launch   is not recalled                  is not inherited


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Flags):
    # Passes over the data: by default, on the sample (which is there to be learnt by heart), under --hours.
    EPOCHS: ClassVar[float] = 1
    SAMPLE_EPOCHS: ClassVar[float] = 1
    MOST_EPOCHS: ClassVar[float] = 1

    out_dir: Path | None = flag("launch")
    """The run's folder; a new one under out/ if left out. A folder that holds this run continues it."""
    init_from: str | None = flag("path")
    """Start from this run, checkpoint, Hugging Face folder or hub name."""
    resume: bool = flag("launch", False)
    """Continue the newest unfinished run, or the one in --out_dir, with its recorded settings."""

    total_batch_size: int | None = flag(most=2**20)
    """Sequences per update, over all ranks. Chosen from the amount of data if left out."""
    gradient_accumulation_steps: int | None = flag("launch", most=2**20)
    """With --batch_size, stands in for the total: batch x steps x ranks."""
    max_seq_len: int | None = flag("fixed", most=MAX_SEQ_LEN)
    """Tokens per sequence. Left out: the model's context up to 2048, or in tuning what holds most chats."""
    max_steps: int | None = flag("length", most=MAX_STEPS)
    """Updates in the run and its schedule; the data repeats as needed."""
    epochs: float | None = flag("length", most=10**6)
    """Passes over the data, when --max_steps is left out: 2 in SFT, otherwise 1; more for the sample."""
    learning_rate: float | None = flag("length", most=10**6)
    """The peak learning rate; chosen if left out. Muon's steps are scaled to the size of AdamW's.
    Embeddings that start from random values take a multiple of it, which the run prints."""
    optimizer: str = flag("fixed", "muon")
    """muon (on the layers' matrices, with AdamW on the rest), adamw, or yours in training/optimizer.py."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag("free", "auto")
    """Mixed precision. auto: bfloat16 on an NVIDIA GPU that has it, else float16; float32 elsewhere."""
    seed: int = flag("fixed", 0, least=0, most=2**32 - 1)
    """Sets the starting weights and the order of the data."""

    batch_size: int | None = flag("launch", most=2**20)
    """The micro-batch: sequences per pass and device. Changes speed and memory only. Fitted if left out."""
    recompute: Literal["auto", "on", "off"] = flag("free", "auto")
    """Gradient checkpointing: trades time for memory. auto: only if nothing fits without it."""
    compile: Literal["auto", "on", "off"] = flag("free", "auto")
    """torch.compile the layers and the loss. auto: on an NVIDIA GPU."""
    fsdp: bool = flag("free", False)
    """Under torchrun, shard weights, gradients and optimizer state over the ranks."""
    device: str = flag("free", "auto")
    """auto, cpu, cuda, cuda:N or mps (Apple's GPU, which auto never takes)."""
    memory_gb: float | None = flag("free", most=10**6)
    """The GPU's capacity in GiB. What is free, if left out."""

    log_interval: int = flag("free", 10, most=MAX_STEPS)
    """Updates between log lines."""
    eval_interval: int | None = flag("free", most=MAX_STEPS)
    """Updates between validations. Left out: as between checkpoints, or fewer in a short run."""
    save_interval: int | None = flag("free", most=MAX_STEPS)
    """Updates between checkpoints. Left out: 250, or five minutes' worth on a GPU if that is more."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag("free", ())
    """Also send the metrics here."""

    dry_run: bool = flag("launch", False)
    """Print the plan (memory, length, disk space and time) and exit. Needs no GPU or weights."""
    world_size: int | None = flag("launch", most=4096)
    """With --dry_run: the number of GPUs."""
    vocab_size: int | None = flag("launch", most=2**19)
    """With --dry_run: the vocabulary's size."""
    preset: str | None = flag("shape")
    """The model's shape: tiny, mini, compact, small, medium, base, big, large, 1b or 7b.
    pretrain.py chooses from the corpus if left out."""

    hours: float | None = flag("length", most=10**4)
    """A time budget, in place of --max_steps. It chooses the size, and the clock sets the length."""
    continue_from: str | None = flag("length")
    """Go on, to a new length, from this run's last healthy checkpoint before its learning rate fell."""
    weight_decay: float | None = flag(least=0, most=100)
    """On the matrices. This and the next five are chosen if left out, and recorded in settings.json."""
    warmup_ratio: float | None = flag("length", least=0, most=1)
    """The share of the run over which the learning rate rises."""
    decay_ratio: float | None = flag("length", least=0, most=1)
    """The share of the run, at its end, over which the learning rate falls to zero."""
    grad_clip: float | None = flag(least=0, most=10**6)
    """The largest gradient norm; 0 for no clipping."""
    beta1: float | None = flag(least=0, most=0.999999)
    """Momentum, of Muon and AdamW. Beside Muon, AdamW keeps 0.8 for a new model with untied embeddings."""
    beta2: float | None = flag(least=0, most=0.999999)
    """The decay of AdamW's mean squared gradient."""
    int8: bool = flag("free", False)
    """Run the layers' matrix products in int8, for speed on a GeForce. Needs the int8 extra."""
    gpu: str | None = flag("launch")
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


def as_json(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, as they come back from JSON."""
    named = {spec.name: getattr(instance, spec.name) for spec in fields(instance) if spec.name != "typed"}
    return json.loads(json.dumps(named, default=str))


def from_json(kind: Any, values: dict[str, Any]) -> Any:
    """A dataclass, from those of `values` that it has a field for."""
    return kind(**{spec.name: values[spec.name] for spec in fields(kind) if spec.name in values})
