"""Faults to plant in an agent's rollouts. Columns, orders and factors are drawn blindly."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchnorm import ObsNorm


class Fault(NamedTuple):
    kind: str
    cause: str  # the one that `diagnose` should name
    norm: ObsNorm
    observations: np.ndarray
    columns: tuple[int, ...] = ()  # the ones that it should name, where there are only a few


def in_the_observations(
    norm: ObsNorm, x: np.ndarray, rng: np.random.Generator, draws: int
) -> Iterator[Fault]:
    """Those that only statistics can find."""
    features, moving = x.shape[1], np.flatnonzero(x.std(0) > 0)
    yield Fault("normalized twice", "already_normalized", norm, norm(x).double().numpy())
    yield Fault("columns reversed", "permuted", norm, x[:, ::-1])
    yield Fault("all columns divided by 255", "changed_units", norm, x / 255)
    for _ in range(draws):
        order = np.arange(features)
        while (order[moving] == moving).all():
            order = rng.permutation(features)
        yield Fault("columns shuffled", "permuted", norm, x[:, order])
        pair, order = np.sort(rng.choice(moving, 2, replace=False)), np.arange(features)
        order[pair] = pair[::-1]
        yield Fault("two columns swapped", "permuted", norm, x[:, order], tuple(pair))
        column = rng.choice(moving)
        for kind, factor in {
            "times 10 to 1000": 10 ** rng.uniform(1, 3),
            "divided by 10 to 1000": 10 ** -rng.uniform(1, 3),
            "times 0.9 or 1.1": rng.choice([0.9, 1.1]),
        }.items():
            scaled = x * np.where(np.arange(features) == column, factor, 1)
            yield Fault(f"one column {kind}", "changed_units", norm, scaled, (column,))


def plain_to_see(norm: ObsNorm, x: np.ndarray, rng: np.random.Generator) -> Iterator[Fault]:
    """Those that a rule finds, with no fitted constant."""
    column = rng.choice(np.flatnonzero(x.std(0) > 0))
    yield Fault("never updated", "never_updated", ObsNorm(x.shape[1]), x)
    stuck = copy.deepcopy(norm)
    stuck.running_var[column] = 0
    yield Fault("a constant that now moves", "constant_now_moves", stuck, x, (column,))
    tight = copy.deepcopy(norm)
    tight.clip = 0.99 * float(norm(x).abs().quantile(0.4, 0).max())
    yield Fault("a clip that is too tight", "heavy_clipping", tight, x)
    spoiled = x.copy()
    spoiled[3, column] = np.nan
    yield Fault("one NaN", "skipped_values", norm, spoiled, (column,))
