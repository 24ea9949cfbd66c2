"""Finds the likeliest reason why columns of observations don't match their statistics.

A healthy agent never matches them exactly: they mix all of its past policies, so a trained one is
often far narrower, and somewhat wider or shifted. `surprise` scores a mismatch by that pattern,
roughly in nats, and a fault is named only if assuming it removes much more surprise than it costs.
"""

import dataclasses

import numpy as np

MAX_PERMUTED_FEATURES = 512
COST_OF_NORMALIZED = 3.0
COST_OF_PERMUTATION = 3.5
COST_PER_MOVED_COLUMN = 1.0
COST_OF_UNITS = 9.0


@dataclasses.dataclass(frozen=True)
class Explanation:
    already_normalized: bool = False
    sources: dict[int, int] = dataclasses.field(default_factory=dict)  # column: what it looks like
    rescaled: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Columns:
    centre: np.ndarray
    std: np.ndarray
    bulk: np.ndarray  # the spread without rare spikes

    @staticmethod
    def of(x: np.ndarray) -> "Columns":
        low, centre, high = np.nanquantile(x, [0.1, 0.5, 0.9], axis=0)
        return Columns(centre, np.nanstd(x, axis=0), (high - low) / 2.56)


def surprise(seen: Columns, mean: np.ndarray, std: np.ndarray, usual_narrowing: float) -> np.ndarray:
    """For every column (last axis) against statistics that broadcast with it."""
    wider = np.log(np.maximum(seen.bulk / std, 1))
    # A column that stands still says nothing: many features rest for whole episodes.
    narrowing = np.where(seen.std > 0, np.log(np.maximum(std / np.maximum(seen.std, 1e-300), 1)), 0)
    narrower = np.maximum(narrowing - usual_narrowing, 0)
    shift = np.abs(seen.centre - mean) / np.maximum(std, seen.bulk)
    return np.asarray(4 * wider + 1.5 * narrower + 2 * np.log1p((shift / 1.5) ** 4) / 1.5)


def explain(x: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Explanation:
    """`x` is (samples, features), and every `std` is above 0."""
    seen = Columns.of(x)
    moving = seen.std > 0
    if not moving.any():
        return Explanation()
    usual = max(float(np.median(np.log(std[moving] / seen.std[moving]))), 0)
    own = surprise(seen, mean, std, usual)
    by_units = np.minimum(own, COST_OF_UNITS)

    as_z = surprise(seen, np.zeros_like(mean), np.ones_like(std), 0)
    unadjusted = surprise(seen, mean, std, 0)
    gain = unadjusted - as_z
    if as_z.mean() < 2.5 and gain.sum() - gain.max() > COST_OF_NORMALIZED + 0.5 * len(mean):
        return Explanation(already_normalized=True)

    sources: dict[int, int] = {}
    if 1 < len(mean) <= MAX_PERMUTED_FEATURES:
        costs = surprise(seen, mean[:, None], std[:, None], usual).T
        costs += COST_PER_MOVED_COLUMN * (1 - np.eye(len(mean)))
        assignment = cheapest_assignment(costs)
        for cycle in _cycles(assignment):
            saving = by_units[cycle].sum() - costs[cycle, assignment[cycle]].sum()
            if saving > COST_OF_PERMUTATION:
                sources |= {column: int(assignment[column]) for column in cycle}
    rescaled = [int(i) for i in np.flatnonzero(own > COST_OF_UNITS) if i not in sources]
    return Explanation(sources=dict(sorted(sources.items())), rescaled=rescaled)


def cheapest_assignment(costs: np.ndarray) -> np.ndarray:
    """The column for each row, by shortest augmenting paths. SciPy is too large to need for this."""
    size = len(costs)
    row_of, column_of, prices = np.full(size, -1), np.full(size, -1), np.zeros(size)
    for new_row in range(size):
        distance, came_from = costs[new_row] - prices, np.full(size, new_row)
        settled = np.zeros(size, bool)
        while (row := row_of[column := int(np.where(settled, np.inf, distance).argmin())]) >= 0:
            settled[column] = True
            reduced = costs[row] - prices
            onwards = distance[column] + reduced - reduced[column]
            shorter = ~settled & (onwards < distance)
            distance[shorter], came_from[shorter] = onwards[shorter], row
        prices[settled] += distance[settled] - distance[column]
        while column >= 0:
            row = came_from[column]
            row_of[column], column_of[row], column = row, column, column_of[row]
    return column_of


def _cycles(assignment: np.ndarray) -> list[list[int]]:
    cycles, left = [], set(range(len(assignment)))
    while left:
        cycle = [min(left)]
        while (following := int(assignment[cycle[-1]])) != cycle[0]:
            cycle.append(following)
        left -= set(cycle)
        cycles.append(cycle)
    return [cycle for cycle in cycles if len(cycle) > 1]
