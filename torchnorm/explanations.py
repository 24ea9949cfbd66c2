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
COST_PER_NORMALIZED_COLUMN = 0.35
WORST_NORMALIZED = 8.0  # the mean cost per feature past which input is no z-score
COST_OF_PERMUTATION = 3.0
COST_PER_BLOCK = 0.75  # times the logarithm of the number of columns
COST_OF_UNITS = 7.1  # per feature
COST_OF_WIDENING = 1.45
NEARLY_AS_LIKELY = 3.0  # a factor of 20
# Statistics of a few rollouts describe a policy that has since changed completely.
YOUNG_SAMPLES, BENEFIT_OF_YOUTH = 10_000, 2.0
# How far a healthy log(spread ratio) strays from the common one, and a mean from its own.
SPREAD_SCALE, SPREAD_TAIL = 0.56, 1.25
SHIFT_SCALE, SHIFT_TAIL = 1.7, 1.0
COMMON_RATIOS = np.array([0.2, 0, -0.2, -0.4, -0.7, -1, -1.4, -1.9, -2.5, -3.2, -4, -5, -6])
COMMON_COSTS = np.where(COMMON_RATIOS > 0, 4 * COMMON_RATIOS, np.log1p(COMMON_RATIOS**2))


@dataclasses.dataclass(frozen=True)
class Explanation:
    already_normalized: bool = False
    sources: dict[int, int] = dataclasses.field(default_factory=dict)  # column: what it looks like
    rescaled: list[int] = dataclasses.field(default_factory=list)
    alternatives: tuple[str, ...] = ()  # causes that explain a fault nearly as well


class _Columns:
    def __init__(self, x: np.ndarray) -> None:
        self.mean, self.std = np.nanmean(x, 0), np.nanstd(x, 0)
        quantiles = np.nanquantile(x, [0, 0.1, 0.5, 0.9, 1], axis=0)
        self.least, self.low, self.median, self.high, self.most = quantiles
        self.bulk = (self.high - self.low) / 2.56  # the spread without rare spikes
        # Features such as contact forces rest for whole episodes, and then say nothing.
        self.moving = self.bulk > 0

    def log_ratio(self, std: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.where(self.moving, self.std, std) / std))

    def cost(self, mean: np.ndarray, std: np.ndarray, common: np.ndarray) -> np.ndarray:
        """Of each column (the last axis) under statistics that broadcast with it."""
        ratio, shift = self.log_ratio(std), (self.mean - mean) / std
        scale = SPREAD_SCALE * (1 + 0.3 * np.abs(common))
        spread = SPREAD_TAIL * np.log1p(((ratio - common) / scale) ** 2) + np.log(
            scale / SPREAD_SCALE
        )
        place = SHIFT_TAIL * np.log1p((shift / SHIFT_SCALE) ** 2)
        return np.asarray(
            np.where(self.moving, spread + COST_OF_WIDENING * np.maximum(ratio, 0), 0) + place
        )

    def outside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Often a little, or ever by far. Some environments overstep their bounds now and then."""
        width = np.where(np.isfinite(high - low), high - low, 0)
        often = (self.low < low - 0.02 * width) | (self.high > high + 0.02 * width)
        far = (self.least < low - width) | (self.most > high + width)
        return np.asarray(often | (far & (width > 0)))


def explain(
    x: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    count: float,
) -> Explanation:
    """`x` is (samples, features), every `std` is above 0, and the bounds are the space's."""
    seen, commons = _Columns(x), COMMON_RATIOS[:, None]
    if not seen.moving.any():
        return Explanation()
    outside = seen.outside(low, high)
    own = np.minimum(seen.cost(mean, std, commons) + COST_OF_UNITS * outside, COST_OF_UNITS)
    in_place = own.sum(1) + COMMON_COSTS
    permuted, sources = np.inf, dict[int, int]()
    if 1 < len(mean) <= MAX_PERMUTED_FEATURES:
        permuted, sources = _best_permutation(seen, mean, std, low, high, own)
    healthy = in_place.min() - (BENEFIT_OF_YOUTH if count < YOUNG_SAMPLES else 0)
    if permuted >= healthy:
        sources = {}

    # The logarithms make densities in raw and in normalized units comparable.
    moving = seen.moving
    as_z = seen.cost(mean * 0, std * 0 + 1, commons)[:, moving].sum(1) + COMMON_COSTS
    resting = own[in_place.argmin(), ~moving].sum()
    normalized = as_z.min() + resting - np.log(std[moving]).sum()
    normalized += COST_OF_NORMALIZED + COST_PER_NORMALIZED_COLUMN * len(mean)
    if as_z.min() >= WORST_NORMALIZED * moving.sum():
        normalized = np.inf
    if normalized < min(healthy, permuted):
        return Explanation(already_normalized=True)

    ratio = seen.log_ratio(std)
    stray = np.where(seen.moving, ratio - np.median(ratio[seen.moving]), 0)
    far = np.abs(seen.median - mean) > 10 * std
    wide = (seen.bulk > 10 * std) | ((stray > 3) & (ratio > -1.5))
    # A joint may rest by itself. Smaller units shrink the mean too, and leave the others moving.
    same_shape = np.abs(seen.mean - mean * np.exp(ratio)) < seen.std
    narrow = (stray < -3.7) & (ratio - stray > -1) & (ratio < -3.7) & same_shape
    rescaled = [int(i) for i in np.flatnonzero(outside | far | wide | narrow) if i not in sources]
    rivals = {"already_normalized": normalized, "permuted": np.inf if sources else permuted}
    close = (c for c, cost in rivals.items() if cost < min(healthy, permuted) + NEARLY_AS_LIKELY)
    return Explanation(False, sources, rescaled, tuple(close) if sources or rescaled else ())


def _best_permutation(
    seen: _Columns,
    mean: np.ndarray,
    std: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    own: np.ndarray,
) -> tuple[float, dict[int, int]]:
    """Its total cost, and where the moved columns go."""
    columns, best = np.arange(len(mean)), (np.inf, dict[int, int]())
    per_block = COST_PER_BLOCK * np.log(len(mean))
    misfits = COST_OF_UNITS * seen.outside(low[:, None], high[:, None])
    overall = seen.log_ratio(std)[seen.moving].mean()  # the same in any order
    for i in np.argsort(np.abs(COMMON_RATIOS - overall))[:2]:
        costs = (seen.cost(mean[:, None], std[:, None], COMMON_RATIOS[i]) + misfits).T
        np.fill_diagonal(costs, own[i])
        free = cheapest_assignment(costs + per_block * (columns[:, None] != columns))
        for order in (free, columns[::-1], *(np.roll(columns, shift) for shift in columns[1:])):
            # Dict entries move as blocks, so a block costs no more than a single column.
            blocks = 1 + np.count_nonzero(np.abs(np.diff(order)) != 1)
            moved = np.flatnonzero(order != columns)
            total = costs[columns, order].sum() + COMMON_COSTS[i] + COST_OF_PERMUTATION
            if moved.size and (total := total + per_block * min(blocks, moved.size)) < best[0]:
                best = total, dict(zip(moved.tolist(), order[moved].tolist(), strict=True))
    return best


def cheapest_assignment(costs: np.ndarray) -> np.ndarray:
    """The column for each row, by shortest augmenting paths. SciPy is too large a dependency."""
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
