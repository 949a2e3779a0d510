"""The device that a run is planned for, which in a dry run need not be here, and its speed by arithmetic."""

import functools
import math
import re
import timeit
from typing import NamedTuple

import torch

from cli import UserError
from corpus.rows import Data
from model import ModelConfig
from training.config import TrainConfig
from training.devices import has_bf16, pick_device, pick_dtype
from training.distributed import all_gather, world_size
from training.recipe import sequence_length
from training.settings import TrainSettings


class Gpu(NamedTuple):
    name: str
    tflops: float  # dense, in 16 bits with fp32 sums
    memory_gib: float  # of the usual model; a name may give another
    has_bf16: bool = True


GPUS = [
    Gpu("RTX 2080 Ti", 53.8, 11, has_bf16=False),
    Gpu("RTX 3060", 25.5, 12),
    Gpu("RTX 3060 Ti", 32.4, 8),
    Gpu("RTX 3070", 40.6, 8),
    Gpu("RTX 3070 Ti", 43.5, 8),
    Gpu("RTX 3080", 59.5, 10),
    Gpu("RTX 3080 Ti", 68.2, 12),
    Gpu("RTX 3090", 71, 24),
    Gpu("RTX 3090 Ti", 80, 24),
    Gpu("RTX 4060", 30.2, 8),
    Gpu("RTX 4060 Ti", 44.1, 16),
    Gpu("RTX 4070", 58.3, 12),
    Gpu("RTX 4070 Super", 71, 12),
    Gpu("RTX 4070 Ti", 80.2, 12),
    Gpu("RTX 4070 Ti Super", 88.2, 16),
    Gpu("RTX 4080", 97.5, 16),
    Gpu("RTX 4080 Super", 104.4, 16),
    Gpu("RTX 4090", 165, 24),
    Gpu("RTX 4090 D", 147, 24),
    Gpu("RTX 5060", 38.4, 8),
    Gpu("RTX 5060 Ti", 47.4, 16),
    Gpu("RTX 5070", 61.7, 12),
    Gpu("RTX 5070 Ti", 87.9, 16),
    Gpu("RTX 5080", 112.6, 16),
    Gpu("RTX 5090", 209.5, 32),
    Gpu("T4", 65, 15, has_bf16=False),
    Gpu("V100", 125, 16, has_bf16=False),
    Gpu("V100 PCIe", 112, 16, has_bf16=False),
    Gpu("A100", 312, 40),
    Gpu("H100", 989, 80),
    Gpu("H100 PCIe", 756, 80),
    Gpu("H200", 989, 140),
]


def find_gpu(name: str) -> Gpu | None:
    """By the driver's name for it, or as people type it. Any other word, such as Mobile, is another GPU."""
    name = name.lower()
    size = re.search(r"(\d+) ?gi?b?\b", name)  # as in "RTX 4060 Ti 8GB"
    words = _words(name.replace(size[0], " ") if size else name)
    known = {_words(gpu.name): gpu for gpu in GPUS}
    gpu = known.get(words) or known.get(words - {"pcie"})
    if gpu and size:
        return gpu._replace(memory_gib=int(size[1]))
    return gpu


def _words(name: str) -> frozenset[str]:
    """Those that tell one GPU from another, with or without spaces between them."""
    name = re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\d?e?", " ", name.lower())
    return frozenset(re.findall(r"[a-z]?\d+|[a-z]+", name))


class Hardware(NamedTuple):
    device: torch.device  # has no index if it is a GPU that is not here
    dtype: torch.dtype
    ranks: int
    gpu: Gpu | None  # if it is one whose peak we know

    @property
    def utilisation(self) -> float:
        """The share of its peak that estimates assume. A GeForce's peak is low, and so easier to near."""
        return 0.55 if self.gpu and self.gpu.name.startswith("RTX") else 0.4

    def runs_flash(self, head_dim: int) -> bool:
        """Flash attention needs 16 bits and Ampere, as bf16 does; and torch's Windows builds lack it."""
        if self.device.type != "cuda" or self.dtype == torch.float32 or head_dim % 8 or head_dim > 192:
            return False
        if self.device.index is None:
            return bool(self.gpu and self.gpu.has_bf16)
        return has_bf16(self.device) and torch.backends.cuda.is_flash_attention_available()

    def peak_flops(self) -> float:
        """Of all the ranks together."""
        if not self.gpu:
            return self.ranks * all_gather(_timed_flops(self.device, self.dtype))[0]  # all take rank 0's
        in_16_bits = self.ranks * self.gpu.tflops * 1e12
        if self.dtype != torch.float32:
            return in_16_bits
        return in_16_bits / (2 if self.gpu.has_bf16 else 8)  # TF32 came with bf16, and has half its speed


def target_hardware(settings: TrainSettings) -> Hardware:
    ranks = settings.world_size or world_size()
    name = settings.gpu
    if settings.dry_run and settings.memory_gb and settings.device != "cpu" and not torch.cuda.is_available():
        name = name or "RTX 4090"  # --memory_gb alone asks about some GPU, which is not here
    if not name:
        device = pick_device(settings.device)
        gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        return Hardware(device, pick_dtype(settings.dtype, device), ranks, gpu)
    gpu = find_gpu(name)
    if not gpu:
        raise UserError(f"--gpu {name} is not known. Use one of {', '.join(known.name for known in GPUS)}.")
    best = torch.bfloat16 if gpu.has_bf16 else torch.float16
    dtype = best if settings.dtype == "auto" else getattr(torch, settings.dtype)
    return Hardware(torch.device("cuda"), dtype, ranks, gpu)


def flops_per_token(shape: ModelConfig, length: int, lora: bool = False, scored: float = 1.0) -> float:
    """Of a forward and backward pass, if the share `scored` of the tokens are targets."""
    hidden = shape.hidden_size
    kv_size = shape.num_key_value_heads * shape.head_dim
    layer_weights = hidden * (2 * hidden + 2 * kv_size + 3 * shape.intermediate_size)
    weights = shape.num_hidden_layers * layer_weights + scored * shape.vocab_size * hidden
    per_weight = 4 if lora else 6  # a frozen weight needs no gradient of its own
    attention = 6 * shape.num_hidden_layers * hidden * length  # causal, so half of the full square
    return per_weight * weights + attention


def tokens_per_second(settings: TrainSettings, shape: ModelConfig, length: int) -> float:
    """An estimate. It chooses a run's size, and the clock then decides its length."""
    hardware = target_hardware(settings)
    lora = bool(getattr(settings, "lora_rank", None))
    return hardware.utilisation * hardware.peak_flops() / flops_per_token(shape, length, lora)


def speed_under_hours(config: TrainConfig, data: Data) -> float:
    """The tokens a second that a recipe plans with. Without --hours, time is no limit."""
    if not config.settings.hours:
        return math.inf
    length = data.length or sequence_length(config.settings, config.shape)
    return tokens_per_second(config.settings, config.shape, length)


@functools.cache
def _timed_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The peak of a device that is not in the table, from a few matrix products."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1)  # `item` waits for a GPU
    return 2 * size**3 / min(seconds)
