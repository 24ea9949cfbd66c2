"""Speed where users meet it: in wrappers, at import and at scale."""

import statistics
import subprocess
import sys
import warnings
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro

import torchnorm
from benchmarks.machine import describe_machine
from benchmarks.peers import stand_in_vector_env
from benchmarks.timing import race
from torchnorm import wrappers


def medians(contenders: dict, rounds: int = 41) -> dict[str, float]:
    return {name: result["median_us"] for name, result in race(contenders, rounds).items()}


def wrapper_overhead() -> None:
    """Microseconds added to a step that itself does nothing."""
    for envs in (1, 64):
        x, done = np.random.default_rng(0).normal(size=(envs, 17)), np.zeros(envs, bool)
        if envs == 1:
            env, step = gym.Env(), (x[0], 1.0, False, False, {})
            libraries = wrappers, gym.wrappers
            env.observation_space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64)
        else:
            env, step = stand_in_vector_env((17,), envs), (x, x[:, 0].copy(), done, done, {})
            libraries = wrappers.vector, gym.wrappers.vector
        env.step = lambda action, step=step: step
        for kinds in (["Observation"], ["Reward"], ["Observation", "Reward"]):
            stacks = {"bare": env}
            for name, library in zip(("ours", "gymnasium"), libraries, strict=True):
                stacks[name] = env
                for kind in kinds:
                    stacks[name] = getattr(library, f"Normalize{kind}")(stacks[name])
            us = medians(
                {name: lambda stack=stack: stack.step(0) for name, stack in stacks.items()}
            )
            ours, theirs = us["ours"] - us["bare"], us["gymnasium"] - us["bare"]
            print(
                f"{envs} env, {' + '.join(kinds)}: {ours:.1f} µs, "
                f"gymnasium {theirs:.1f}, share {ours / theirs:.2f}"
            )


def import_time() -> None:
    code = "import time; a = time.time(); import torch; b = time.time(); import torchnorm; "
    code += "print((time.time() - b) / (b - a))"
    shares = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"import torchnorm takes {statistics.median(shares):.3f} of torch's import time")


def scaling() -> None:
    norm = torchnorm.ObsNorm(128)
    batches = [torch.randn(rows, 128) for rows in (131_072, 1_310_720)]
    small, large = medians({len(x): lambda x=x: norm.observe(x) for x in batches}, 9).values()
    print(f"ten times the rows (64 to 640 MiB) take {large / small:.1f} times as long")


PARTS = {f.__name__: f for f in (wrapper_overhead, import_time, scaling)}


@dataclass
class Args:
    parts: tuple[str, ...] = tuple(PARTS)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in tyro.cli(Args).parts:
        PARTS[part]()
    print(describe_machine())
