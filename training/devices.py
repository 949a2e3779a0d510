"""Which device and precision to use, and what the device can do."""

import os

import torch

from cli import UserError

GIB = 2**30
# Dense 16-bit TFLOP/s with fp32 accumulation, by the maker's name for the card; the first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 80GB": 989, "H200": 989, "A100": 312, "RTX 4090": 165, "RTX 3090": 71}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (index and not index.isdigit()):
        raise UserError(f"--device {name} is not known. Use auto, cpu, cuda or cuda:N.")
    number = int(os.environ.get("LOCAL_RANK", index or 0))  # under torchrun each rank takes its own card
    if number >= torch.cuda.device_count():
        raise UserError(
            f"--device {name}: there is no card {number}; torch {torch.__version__} sees "
            f"{torch.cuda.device_count()}. Check the driver and the torch build, or pass --device cpu."
        )
    return torch.device("cuda", number)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    # Not is_bf16_supported(): it counts emulation, and so is true on a T4.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def free_memory(device: torch.device) -> float:
    """Bytes that this process may count on."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / sharers


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if card in name), None)
