"""Finds the likeliest reason why columns of observations don't match their statistics.

A healthy agent never matches them exactly, since they mix all of its past policies. A trained one
is often far narrower in all features at once, and each feature strays from that by a heavy-tailed
amount. Every hypothesis gets a negative log-likelihood under this model, plus a cost for assuming
a fault, and the cheapest wins. The constants were fitted to PPO rollouts, and favour silence.
"""

import dataclasses

import numpy as np

MAX_PERMUTED_FEATURES = 400
COST_OF_NORMALIZED = 2.5
COST_OF_PERMUTATION = 3.0
COST_PER_MOVED_COLUMN = 0.6  # times the logarithm of their number
COST_OF_UNITS = 9.0  # per feature
SPREAD_SCALE = 0.35  # how far a healthy log(spread ratio) strays from the common one
SHIFT_SCALE = 0.45  # how far a healthy mean strays, in standard deviations
SPREAD_TAIL = 2.5
SHIFT_TAIL = 2.0
COST_OF_WIDENING = 1.0
WORST_NORMALIZED = 4.0  # mean cost per feature
COMMON_RATIOS = np.array([0.2, 0, -0.2, -0.4, -0.7, -1, -1.4, -1.9, -2.5, -3.2, -4, -5, -6])
COMMON_COSTS = np.where(COMMON_RATIOS > 0, 4 * COMMON_RATIOS, np.log1p(COMMON_RATIOS**2))


@dataclasses.dataclass(frozen=True)
class Explanation:
    already_normalized: bool = False
    sources: dict[int, int] = dataclasses.field(default_factory=dict)  # column: what it looks like
    rescaled: list[int] = dataclasses.field(default_factory=list)


class _Columns:
    def __init__(self, x: np.ndarray) -> None:
        self.mean, self.std = np.nanmean(x, 0), np.nanstd(x, 0)
        self.low, self.median, self.high = np.nanquantile(x, [0.1, 0.5, 0.9], axis=0)
        self.bulk = (self.high - self.low) / 2.56  # the spread without rare spikes
        # Features such as contact forces rest for whole episodes, and then say nothing.
        self.moving = self.bulk > 0

    def log_ratio(self, std: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.where(self.moving, self.std, std) / std))

    def cost(self, mean: np.ndarray, std: np.ndarray, common: np.ndarray) -> np.ndarray:
        """Of each column (the last axis) under statistics that broadcast with it."""
        ratio, shift = self.log_ratio(std), (self.mean - mean) / std
        scale = SPREAD_SCALE * (1 + 0.3 * np.abs(common))
        spread = SPREAD_TAIL * np.log1p(((ratio - common) / scale) ** 2) + np.log(scale / SPREAD_SCALE)
        place = SHIFT_TAIL * np.log1p((shift / SHIFT_SCALE) ** 2)
        return np.asarray(np.where(self.moving, spread + COST_OF_WIDENING * np.maximum(ratio, 0), 0) + place)

    def outside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        slack = 0.02 * np.where(np.isfinite(high - low), high - low, 0)
        return np.asarray((self.low < low - slack) | (self.high > high + slack))


def explain(
    x: np.ndarray, mean: np.ndarray, std: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Explanation:
    """`x` is (samples, features), every `std` is above 0, and the bounds are the space's."""
    seen, commons = _Columns(x), COMMON_RATIOS[:, None]
    if not seen.moving.any():
        return Explanation()
    outside = seen.outside(low, high)
    own = np.minimum(seen.cost(mean, std, commons) + COST_OF_UNITS * outside, COST_OF_UNITS)
    in_place = own.sum(1) + COMMON_COSTS
    best, sources = float(in_place.min()), dict[int, int]()
    if 1 < len(mean) <= MAX_PERMUTED_FEATURES:
        misfits = COST_OF_UNITS * seen.outside(low[:, None], high[:, None])
        for i in np.argsort(in_place)[:3]:
            costs = (seen.cost(mean[:, None], std[:, None], commons[i]) + misfits).T
            saving, moved = _best_permutation(costs, own[i])
            if (total := in_place[i] - saving + COST_OF_PERMUTATION) < best:
                best, sources = total, moved

    # The logarithms make densities in raw and in normalized units comparable.
    as_z = (seen.cost(mean * 0, std * 0 + 1, commons).sum(1) + COMMON_COSTS).min()
    if as_z + COST_OF_NORMALIZED < best + np.log(std[seen.moving]).sum() and as_z < WORST_NORMALIZED * len(mean):
        return Explanation(already_normalized=True)

    ratio = seen.log_ratio(std)
    stray = np.where(seen.moving, ratio - np.median(ratio[seen.moving]), 0)
    far = np.abs(seen.median - mean) > 10 * std
    wide = (seen.bulk > 10 * std) | ((stray > 3) & (ratio > -1.5))
    narrow = (stray < -3.7) & (ratio < -3.7)
    rescaled = [int(i) for i in np.flatnonzero(outside | far | wide | narrow) if i not in sources]
    return Explanation(sources=sources, rescaled=rescaled)


def _best_permutation(costs: np.ndarray, staying: np.ndarray) -> tuple[float, dict[int, int]]:
    """What moving columns saves, and where they go. Swaps that hardly matter are left out."""
    costs = costs + COST_PER_MOVED_COLUMN * np.log(len(costs))
    np.fill_diagonal(costs, staying)
    assignment, total, moved = cheapest_assignment(costs), 0.0, {}
    for cycle in _cycles(assignment):
        saving = float(staying[cycle].sum() - costs[cycle, assignment[cycle]].sum())
        if saving > 1:
            total += saving
            moved |= {column: int(assignment[column]) for column in cycle}
    return total, dict(sorted(moved.items()))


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
