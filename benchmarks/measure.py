"""Interleaved timing, and peak memory from the allocator's own records."""

import ctypes
import itertools
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def _now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved(jobs, repeats, warm_up=1):
    """Each job's median seconds and spread (range over median). Jobs take turns, so drift hits all alike."""
    seconds = {name: [] for name in jobs}
    for _, (name, job) in itertools.product(range(warm_up + repeats), jobs.items()):
        start = _now()
        job()
        seconds[name].append(_now() - start)
    kept = {name: times[warm_up:] for name, times in seconds.items()}
    return {
        name: (m := statistics.median(times), (max(times) - min(times)) / m) for name, times in kept.items()
    }


class _MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("after", ctypes.c_size_t * 5)]


def _peak_mapped(job):
    """Polls glibc's count of large blocks. Needs MALLOC_MMAP_THRESHOLD_ set low when the process starts."""
    info = ctypes.PyDLL(None).mallinfo2
    info.restype = _MallocInfo
    before, running = info().mapped, True

    def poll():
        peak = before
        while running:
            peak = max(peak, info().mapped)
            time.sleep(0.0005)
        return peak - before

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(poll)
        try:
            job()
        finally:
            running = False
    return peak.result()


def peak_bytes(job, device, files=()):
    """The most that tensors made during `job` held at once. `files` are those that it maps into memory."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    if "RANK" in os.environ:  # the profiler misses what gloo's threads free
        return _peak_mapped(job)
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    mapped = {file.stat().st_size for file in files}  # the profiler counts a whole file for each tensor in it
    return max(itertools.accumulate(change for change in changes if abs(change) not in mapped))
