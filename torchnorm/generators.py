"""Reads and writes the states of random generators, the global ones among them."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


class Access(NamedTuple):
    """How the state of an object is read and written."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def generator_access(value: object) -> Access | None:
    """Gives the way to a random generator's state, or None if `value` is no generator."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Access(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Access(value.getstate, value.setstate)
    return None


def global_generators() -> dict[str, Access]:
    found = {
        "python": Access(random.getstate, random.setstate),
        "numpy": Access(np.random.get_state, np.random.set_state),
        "torch": Access(torch.get_rng_state, torch.set_rng_state),
    }
    for i, generator in enumerate(torch.cuda.default_generators):  # none before CUDA is used
        found[f"cuda:{i}"] = Access(generator.get_state, generator.set_state)
    return found


@contextlib.contextmanager
def restoring(accesses: Iterable[Access]) -> Iterator[None]:
    """Puts these states back as they were on entering."""
    with contextlib.ExitStack() as undo:
        for access in accesses:
            undo.callback(access.set, access.get())
        yield


@contextlib.contextmanager
def own_randomness(seed: int | None = None) -> Iterator[None]:
    """Restores the global generators afterwards. With `seed`, it seeds torch's first."""
    with restoring(global_generators().values()):
        if seed is not None:
            for generator in torch.default_generator, *torch.cuda.default_generators:
                generator.manual_seed(seed)
        yield
