"""A stand-in GPU, which runs real training code on `meta` tensors and notes what CUDA would have to do.

As on a GPU, mixing in a CPU tensor is an error. Whatever is read back to the host is 1.
Only what our code calls is stood in for.
"""

import contextlib
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE, aten = torch.device("meta"), torch.ops.aten

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


@dataclass
class Operation:
    name: str
    flops: float = 0
    reads: dict = field(default_factory=dict)  # bytes, by storage and offset
    outputs: list = field(default_factory=list)  # each one's shape and dtype
    optimizer: bool = False


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _sizes(tensors):
    """A broadcast dimension is read once."""
    return {
        (StorageWeakRef(t.untyped_storage()), t.storage_offset()): t.element_size()
        * math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride)
        for t in tensors
    }


class StandIn(TorchDispatchMode):
    def __init__(self, major):
        super().__init__()
        self._major = major
        self.operations, self.syncs = [], []
        self._in_optimizer = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = _tensors(args, kwargs)
        on_gpu, on_cpu = any(t.is_meta for t in given), any(t.is_cpu and t.ndim for t in given)
        if on_gpu and name == "_local_scalar_dense":
            self.syncs.append("item")
            return torch.ones((), dtype=args[0].dtype).item()
        if name == "_to_copy" and kwargs.get("device") not in (None, args[0].device):
            if on_gpu:
                self.syncs.append("a copy to the CPU")
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            self.syncs += [] if kwargs.get("non_blocking") else ["a blocking copy to the GPU"]
        elif on_gpu and on_cpu:
            raise RuntimeError(f"{name} was given a tensor that is still on the CPU")
        if on_gpu and name in _PRODUCTS and "out" in kwargs and not kwargs["out"].is_contiguous():
            raise RuntimeError(f"{name} was given a strided out=, which MPS gets wrong")
        if on_gpu and name.startswith(("_foreach", "_fused")) and not func._schema.returns:
            result = None  # no shapes to work out
        elif on_gpu and name in _PRODUCTS and func._overloadname.startswith("dtype"):  # CUDA's alone
            a, b, dtype = args[-3:]
            if a.dtype == torch.bfloat16 and self._major < 8:
                raise RuntimeError("before Ampere, cuBLAS has no bf16 product with an fp32 result")
            result = kwargs["out"] if "out" in kwargs else a.new_empty(len(a), b.shape[1], dtype=dtype)
        else:
            result = func(*args, **kwargs)
        if not func.is_view and name not in _FREE and (on_gpu or any(t.is_meta for t in _tensors(result))):
            self._note(func, name, args, result)
        return result

    def _note(self, func, name, args, result):
        read = _tensors(args)
        note = Operation(name, reads=_sizes(read), optimizer=self._in_optimizer)
        if not func._schema.is_mutable:
            note.outputs = [(t.shape, t.dtype) for t in _tensors(result)]
        if name in _PRODUCTS:
            note.flops = 2 * read[-2].numel() * read[-1].shape[-1]
        self.operations.append(note)


def _mixed(*tensors):
    """Autocast has no `meta` kernels, so the CPU's switch serves, and the casts are made here."""
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    return [t if t is None else t.to(torch.get_autocast_dtype("cpu")) for t in tensors]


def _attention(major, q, k, v, attn_mask=None, is_causal=False, enable_gqa=False):
    """SDPA's choice on CUDA, cuDNN aside. Where it would fall back on the math kernel, this refuses."""
    q, k, v = _mixed(q, k, v)
    if attn_mask is None and q.dtype != torch.float32 and major >= 8:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]
    if k.shape[1] != q.shape[1]:
        raise RuntimeError("only the math kernel takes these grouped heads")
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, q.new_full((), -math.inf)).expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True, 0.0, is_causal)[0]


@contextlib.contextmanager
def stand_in(major=8):
    """Inside, DEVICE acts as a GPU of this compute capability. Yields the `StandIn` with the notes."""
    gpu, linear, cross_entropy, addcmul = StandIn(major), F.linear, F.cross_entropy, torch.addcmul

    def for_cpu(function):
        return lambda kind="cuda", *args, **kwargs: function(kind.replace("meta", "cpu"), *args, **kwargs)

    def widened(*tensors, **options):
        wide = torch.is_autocast_enabled("cpu") and any(t.dtype == torch.float32 for t in tensors)
        return addcmul(*(t.float() if wide else t for t in tensors), **options)

    def loss(logits, targets, **options):
        if not torch.is_autocast_enabled("cpu"):
            return cross_entropy(logits, targets, **options)
        return F.nll_loss(logits.log_softmax(1).float(), targets, **options)

    def from_python(function):
        def make(data, *args, **options):
            made = function(data, *args, **options)
            gpu.syncs += ["a blocking copy to the GPU"] * (made.is_meta and not isinstance(data, Tensor))
            return made

        return make

    def in_optimizer(value):
        return lambda *_: setattr(gpu, "_in_optimizer", value)

    replacements = {
        "torch.autocast": for_cpu(torch.autocast),
        "torch.is_autocast_enabled": for_cpu(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": for_cpu(torch.get_autocast_dtype),
        "torch.nn.functional.linear": lambda *tensors: linear(*_mixed(*tensors)),
        "torch.nn.functional.cross_entropy": loss,
        "torch.nn.functional.scaled_dot_product_attention": lambda *a, **k: _attention(major, *a, **k),
        "torch.addcmul": widened,
        "torch.tensor": from_python(torch.tensor),
        "torch.as_tensor": from_python(torch.as_tensor),
        "torch.compile": lambda function, **_: function,
        "torch.Tensor.is_cuda": property(lambda tensor: tensor.is_meta),
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(major=major),
        "torch.cuda.get_device_capability": lambda device: (major, 0),
        "torch.optim.optimizer._get_fused_kernels_supported_devices": lambda: ["meta"],
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
        "model._HAS_FLASH": True,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(register_optimizer_step_pre_hook(in_optimizer(True)))
        stack.enter_context(register_optimizer_step_post_hook(in_optimizer(False)))
        yield stack.enter_context(gpu)
