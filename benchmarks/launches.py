"""The host's time for a call on the Triton back end, beside rsl_rl's on tiny CPU tensors.

No GPU is used. Triton compiles for one and does all its usual work in Python, but its launcher does
nothing. rsl_rl's tensors are so small that its time, too, is that of dispatching its ops.
"""

import functools
import time

import torch
import triton

import torchnorm
from benchmarks import peers
from benchmarks.timing import race
from tests.support.absent_gpu import AbsentDriver
from torchnorm.kernels import dispatch, triton_backend

if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver("sm_90"))
    dispatch.backend_for = lambda device: triton_backend
    rival, tiny = peers.rsl_rl((17,), torch.device("cpu")), torch.randn(2, 17)
    calls = {
        ("observe", "rsl_rl"): functools.partial(rival.observe, tiny),
        ("norm(x)", "rsl_rl"): functools.partial(rival.apply, tiny),
    }
    for rows, features in ((1, 17), (4096, 48), (16384, 128)):
        norm, x = torchnorm.ObsNorm(features), torch.randn(rows, features)
        calls["observe", f"{rows} x {features}"] = functools.partial(norm.observe, x)
        calls["norm(x)", f"{rows} x {features}"] = functools.partial(norm, x)
    times = {
        key: result["median_us"] for key, result in race(calls, clock=time.thread_time).items()
    }
    print(f"| Triton {triton.__version__}, host µs | torchnorm | rsl_rl | Share | Target |")
    print("|---" * 5 + "|")
    for (verb, shape), ours in sorted(times.items()):
        theirs, target = times[verb, "rsl_rl"], 0.2 if verb == "observe" else 1
        if shape != "rsl_rl":
            print(
                f"| {verb} {shape} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {target} |"
            )
