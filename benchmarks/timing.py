"""Interleaved timing: every round runs each contender briefly, so that drift hits all alike."""

import gc
import random
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SLICE_SECONDS = 0.01
Clock = Callable[[], float]


def seconds_per_call(
    function: Callable[[], object], calls: int, clock: Clock = time.perf_counter
) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = clock()
    for _ in range(calls):
        function()
    wait()
    return (clock() - start) / calls


def race(
    contenders: dict[Any, Callable[[], object]], rounds: int = 21, clock: Clock = time.perf_counter
) -> dict[Any, dict]:
    """Microseconds per call: the median and the quartiles over rounds."""
    calls, samples = {}, {name: [] for name in contenders}
    for name, function in contenders.items():
        seconds_per_call(function, 2)
        calls[name] = max(1, int(SLICE_SECONDS / seconds_per_call(function, 2, clock)))
    order, shuffler = list(contenders), random.Random(0)
    gc.disable()
    try:
        for _ in range(rounds):
            shuffler.shuffle(order)
            for name in order:
                samples[name].append(1e6 * seconds_per_call(contenders[name], calls[name], clock))
    finally:
        gc.enable()
    labels = "q1_us", "median_us", "q3_us"
    return {
        name: dict(zip(labels, np.percentile(values, [25, 50, 75]).tolist(), strict=True))
        for name, values in samples.items()
    }


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most memory that one call holds, its output included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()  # sees NumPy and numba; torch's profiler sees torch
    function()
    outside_torch = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.collect()  # or an earlier call's garbage would be subtracted from this one's memory
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return outside_torch + int(np.cumsum([0, *changes]).max())
