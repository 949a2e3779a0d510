"""Interleaved timing, and peak memory from the allocator's own records."""

import itertools
import statistics
import sys
import time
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


def peak_bytes(job, device):
    """The most that tensors made during `job` held at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
