"""Which device and precision to use, and what the device can do."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cli import UserError, notice

GIB = 2**30
_INSTALL_PAGE = "https://pytorch.org/get-started/locally"


def unusable_gpu(number: int) -> str | None:
    """Why torch cannot use a GPU that this machine seems to have, and the cure."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        if not shutil.which("nvidia-smi"):
            return None
        return f"{build} is a CPU build, so it cannot use a GPU. Install a CUDA build: see {_INSTALL_PAGE}"
    if number >= torch.cuda.device_count():
        return None
    is_cuda_12 = str(torch.version.cuda).startswith("12.")
    if not torch.cuda.is_available():
        fault = f"{build} is built for CUDA {torch.version.cuda}, which the NVIDIA driver does not support"
        if is_cuda_12:  # no torch that we run on has an older CUDA
            return f"{fault}. Update the driver"
        return f"{fault}. Update the driver or, if nvidia-smi shows CUDA 12, run: {_install_cuda_12()}"

    capability = torch.cuda.get_device_capability(number)
    architectures = torch.cuda.get_arch_list()
    if not architectures or any(_runs_on(capability, architecture) for architecture in architectures):
        return None
    gpu = f"{torch.cuda.get_device_name(number)} (sm_{capability[0]}{capability[1]})"
    fault = f"{build} has no kernels for the {gpu}, only {' '.join(architectures)}"
    if (7, 0) <= capability <= (12, 0):
        return f"{fault}. Install a build that has: {_install_cuda_12()}"
    return f"{fault}. Look for a build that has at {_INSTALL_PAGE}"


def _install_cuda_12() -> str:
    """PyPI's torch 2.9 for Linux is CUDA 12.8, with sm_70 to sm_120. For Windows it is a CPU build."""
    command = "pip install torch==2.9.1"
    if sys.platform == "win32":
        return f"{command} --index-url https://download.pytorch.org/whl/cu128"
    return command


def _runs_on(capability: tuple[int, int], architecture: str) -> bool:
    """A kernel ("sm_86") runs on later GPUs of its generation. PTX ("compute_86") runs on any later one."""
    found = re.match(r"(sm|compute)_(\d+)(\d)", architecture)
    if not found:  # not NVIDIA's, so we cannot tell
        return True
    built_for = (int(found[2]), int(found[3]))
    same_generation = built_for[0] == capability[0]
    return built_for <= capability and (same_generation or found[1] == "compute")


@functools.cache
def _warn_once(message: str) -> None:
    notice(f"warning: {message}")


def pick_device(name: str = "auto") -> torch.device:
    kind, _, index = name.partition(":")
    if name == "mps":
        # Before macOS 15, MPS may copy into a copy of a strided tensor, and the loss copies into such views.
        mps = torch.backends.mps
        if not (mps.is_available() and mps.is_macos_or_newer(15, 0)):
            raise UserError("--device mps needs Apple silicon and macOS 15 or later. Leave it out.")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("--device mps takes one process. Launch it with python, not torchrun.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if name != "auto" and (kind != "cuda" or (index and not index.isdigit())):
        raise UserError(f"--device {name} is not known. Use auto, cpu, cuda, cuda:N or mps.")
    number = int(os.environ.get("LOCAL_RANK", index or 0))  # under torchrun each rank takes its own GPU
    fault = unusable_gpu(number)
    if name == "auto" and (fault or not torch.cuda.is_available()):
        if fault:
            _warn_once(f"running on the CPU, which is far slower. {fault}")
        return torch.device("cpu")
    if number >= (count := torch.cuda.device_count()):
        cure = "Check the driver and the torch build, or pass --device cpu."
        cause = fault or f"torch {torch.__version__} sees {count}. {cure}"
        raise UserError(f"--device {name}: there is no GPU {number}; {cause}")
    if fault:
        raise UserError(f"--device {name}: {fault}")
    return torch.device("cuda", number)


def has_bf16(device: torch.device) -> bool:
    # Not is_bf16_supported(): it counts emulation, and so is true on a T4.
    return device.type in ("cpu", "mps") or torch.cuda.get_device_capability(device)[0] >= 8


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "bfloat16" and not has_bf16(device):
        _warn_once("this GPU only emulates bfloat16, slowly. Leave out --dtype, or use float32.")
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_bf16(device) else torch.float16


def autocast(model: nn.Module) -> AbstractContextManager:
    """Mixed precision (AMP): matrix products in the run's --dtype, while weights and sums stay in fp32."""
    dtype = getattr(model, "autocast_dtype", torch.float32)
    kind = next(model.parameters()).device.type
    # Autocast's cache would keep a 16-bit copy of every weight, also under gradient checkpointing.
    return torch.autocast(kind, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def widest_float(device: torch.device) -> torch.dtype:
    """MPS has no float64, and other devices need not."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def any_length_attention() -> AbstractContextManager:
    """For generation and scoring: cuDNN's attention would make a new plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def free_memory(device: torch.device) -> float:
    """Bytes that this process may count on, those of the tensors that it already has included."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def allocated_memory(device: torch.device) -> int:
    """Bytes of the tensors that this process already has on a GPU, such as a teacher model's."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else 0


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on an NVIDIA GPU, and otherwise by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextmanager
def cap_memory(device: torch.device) -> Iterator[None]:
    """Make a full GPU raise OOM, which we handle. Windows' driver would spill into system RAM, and crawl."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    free = 0.97 * free_memory(device) / torch.cuda.mem_get_info(device)[1]  # the rest is for CUDA's kernels
    torch.cuda.set_per_process_memory_fraction(min(before, free), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
