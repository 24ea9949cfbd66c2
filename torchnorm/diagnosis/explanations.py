"""Finds the likeliest reason why columns of observations don't match their statistics.

A healthy agent never matches them exactly, since they mix all of its past policies. A trained one
is often far narrower in all features at once, and each feature strays from that by a heavy-tailed
amount. Every hypothesis gets a negative log-likelihood under this model, plus a cost for assuming
a fault, and the cheapest wins. `python -m benchmarks.diagnosis.fit` fits `Constants` to PPO
rollouts, with a heavy price on false alarms.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

MAX_PERMUTED_FEATURES = 400
WORST_NORMALIZED = 8.0  # the mean cost per feature past which input is no z-score
NEARLY_AS_LIKELY = 4.0  # a factor of about 50
YOUNG_SAMPLES = 10_000  # statistics of a few rollouts describe a policy that is long gone
COMMON_RATIOS = np.array([0.2, 0, -0.2, -0.4, -0.7, -1, -1.4, -1.9, -2.5, -3.2, -4, -5, -6])
COMMON_COSTS = np.where(COMMON_RATIOS > 0, 4 * COMMON_RATIOS, np.log1p(COMMON_RATIOS**2))


@dataclasses.dataclass(frozen=True)
class Constants:
    cost_of_normalized: float = 3.1
    cost_per_normalized_column: float = 0.44
    cost_of_permutation: float = 3.0
    cost_per_block: float = 0.75  # times the logarithm of the number of columns
    cost_of_units: float = 7.1  # per feature
    cost_of_widening: float = 1.8
    benefit_of_youth: float = 2.0
    # How far a healthy log(spread ratio) strays from the common one, and a mean from its own.
    spread_scale: float = 0.56
    spread_tail: float = 1.25
    shift_scale: float = 1.7
    shift_tail: float = 1.0
    # The log(spread ratio), against the other features', past which units have changed.
    widest: float = 3.0
    narrowest: float = 4.6


FITTED = Constants()


class Learned(NamedTuple):
    """The statistics of training. Every `std` is above 0, and the bounds are the space's."""

    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    samples: float


@dataclasses.dataclass(frozen=True)
class Explanation:
    already_normalized: bool = False
    factor: float | None = None  # by which all features have been multiplied
    sources: dict[int, int] = dataclasses.field(default_factory=dict)  # column: what it looks like
    rescaled: list[int] = dataclasses.field(default_factory=list)
    alternatives: tuple[str, ...] = ()  # causes that explain a fault nearly as well
    compared: bool = True  # False if no feature moves


class Seen:
    """What matters of observations that are shaped (samples, features)."""

    def __init__(self, x: np.ndarray) -> None:
        self.mean, self.std = np.nanmean(x, 0), np.nanstd(x, 0)
        quantiles = np.nanquantile(x, [0, 0.1, 0.5, 0.9, 1], axis=0)
        self.least, self.low, self.median, self.high, self.most = quantiles
        self.bulk = (self.high - self.low) / 2.56  # the spread without rare spikes
        # Features such as contact forces rest for whole episodes, and then say nothing.
        self.moving = self.bulk > 0

    def log_ratio(self, std: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.where(self.moving, self.std, std) / std))

    def cost(
        self, mean: np.ndarray, std: np.ndarray, common: np.ndarray, fit: Constants
    ) -> np.ndarray:
        """Of each column (the last axis) under statistics that broadcast with it."""
        ratio, shift = self.log_ratio(std), (self.mean - mean) / std
        leeway = 1 + 0.3 * np.abs(common)
        stray = (ratio - common) / (fit.spread_scale * leeway)
        spread = fit.spread_tail * np.log1p(stray**2) + np.log(leeway)
        spread += fit.cost_of_widening * np.maximum(ratio, 0)
        place = fit.shift_tail * np.log1p((shift / fit.shift_scale) ** 2)
        return np.asarray(np.where(self.moving, spread, 0) + place)

    def misfit(self, mean: np.ndarray, std: np.ndarray, fit: Constants) -> float:
        """The cost of all moving columns, under the common ratio that suits them best."""
        costs = self.cost(mean, std, COMMON_RATIOS[:, None], fit)[:, self.moving]
        return float((costs.sum(1) + COMMON_COSTS).min())

    def outside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Often a little, or ever by far. Some environments overstep their bounds now and then."""
        width = np.where(np.isfinite(high - low), high - low, 0)
        often = (self.low < low - 0.02 * width) | (self.high > high + 0.02 * width)
        far = (self.least < low - width) | (self.most > high + width)
        return np.asarray(often | (far & (width > 0)))


def explain(seen: Seen, known: Learned, fit: Constants = FITTED) -> Explanation:
    moving, features = seen.moving, len(known.mean)
    if not moving.any():
        return Explanation(compared=False)
    outside = seen.outside(known.low, known.high)
    own = seen.cost(known.mean, known.std, COMMON_RATIOS[:, None], fit)
    own = np.minimum(own + fit.cost_of_units * outside, fit.cost_of_units)
    in_place = own.sum(1) + COMMON_COSTS
    permuted, sources = np.inf, dict[int, int]()
    if 1 < features <= MAX_PERMUTED_FEATURES:
        permuted, sources = _best_permutation(seen, known, own, fit)
    healthy = in_place.min() - (fit.benefit_of_youth if known.samples < YOUNG_SAMPLES else 0)
    if permuted >= healthy:
        sources = {}

    as_z_scores = seen.misfit(np.zeros(features), np.ones(features), fit)
    normalized = np.inf
    if as_z_scores < WORST_NORMALIZED * moving.sum():
        resting = own[in_place.argmin(), ~moving].sum()
        # The logarithms make densities in raw and in normalized units comparable.
        normalized = as_z_scores + resting - np.log(known.std[moving]).sum()
        normalized += fit.cost_of_normalized + fit.cost_per_normalized_column * features
    if normalized < min(healthy, permuted):
        return _normalized_or_scaled(seen, known, as_z_scores, fit)

    in_other_units = outside | _far_off(seen, known, fit)
    rescaled = [int(i) for i in np.flatnonzero(in_other_units) if i not in sources]
    if not (sources or rescaled):
        return Explanation()
    rivals = {"already_normalized": normalized, "permuted": np.inf if sources else permuted}
    close = (c for c, cost in rivals.items() if cost < min(healthy, permuted) + NEARLY_AS_LIKELY)
    return Explanation(sources=sources, rescaled=rescaled, alternatives=tuple(close))


def _normalized_or_scaled(
    seen: Seen, known: Learned, as_z_scores: float, fit: Constants
) -> Explanation:
    """Pixels divided by 255 are near 1 in size too, but they keep the statistics' proportions."""
    now, then = (np.hypot(side.mean, side.std)[seen.moving] for side in (seen, known))
    factor = float(np.median(now / then))
    as_scaled = seen.misfit(known.mean * factor, known.std * factor, fit)
    # Normalized values fall on both sides of 0.
    is_one_sided = ((seen.least >= 0) | (seen.most <= 0))[seen.moving].mean() > 0.5
    if is_one_sided and as_scaled < as_z_scores:
        return Explanation(factor=factor)
    is_close = as_scaled < as_z_scores + NEARLY_AS_LIKELY
    return Explanation(already_normalized=True, alternatives=("changed_units",) * is_close)


def _far_off(seen: Seen, known: Learned, fit: Constants) -> np.ndarray:
    ratio = seen.log_ratio(known.std)
    stray = np.where(seen.moving, ratio - np.median(ratio[seen.moving]), 0)
    far = np.abs(seen.median - known.mean) > 10 * known.std
    wide = (seen.bulk > 10 * known.std) | ((stray > fit.widest) & (ratio > -1.5))
    # A joint may rest by itself. Smaller units shrink the mean too, and leave the others moving.
    same_shape = np.abs(seen.mean - known.mean * np.exp(ratio)) < seen.std
    narrow = (np.maximum(stray, ratio) < -fit.narrowest) & (ratio - stray > -1) & same_shape
    return np.asarray(far | wide | narrow)


def _best_permutation(
    seen: Seen, known: Learned, own: np.ndarray, fit: Constants
) -> tuple[float, dict[int, int]]:
    """Its total cost, and where the moved columns go."""
    mean, std = known.mean[:, None], known.std[:, None]
    columns, best = np.arange(len(mean)), (np.inf, dict[int, int]())
    per_block = fit.cost_per_block * np.log(len(mean))
    misfits = fit.cost_of_units * seen.outside(known.low[:, None], known.high[:, None])
    overall = seen.log_ratio(known.std)[seen.moving].mean()  # the same in any order
    for i in np.argsort(np.abs(COMMON_RATIOS - overall))[:2]:
        costs = (seen.cost(mean, std, COMMON_RATIOS[i], fit) + misfits).T
        np.fill_diagonal(costs, own[i])
        free = cheapest_assignment(costs + per_block * (columns[:, None] != columns))
        for order in (free, columns[::-1], *(np.roll(columns, shift) for shift in columns[1:])):
            # Dict entries move as blocks, so a block costs no more than a single column.
            blocks = 1 + np.count_nonzero(np.abs(np.diff(order)) != 1)
            moved = np.flatnonzero(order != columns)
            total = costs[columns, order].sum() + COMMON_COSTS[i] + fit.cost_of_permutation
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
