"""How badly a log fits a step model, as it is or after a repair.

A faulty robot moves otherwise than in training, so the misfit asks mostly whether features go
together, and little how much they move. It is a sum of heavy-tailed losses of:

- how far each feature's change is from what a ridge regression on all other columns predicts,
  relative to the size of both, step by step and over a few steps, where sensor noise cancels;
- the steady part of that residual;
- each feature's distance from training's range;
- how much each action bears on the changes that it bore on in training.

All need only the log's moments, so trying a repair costs the same for any length.
`python -m benchmarks.diagnosis` measures the result.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchnorm.diagnosis.moments import RIDGE, SENSOR_NOISE, Moments

LEAST_RESIDUAL = 0.05  # as a share of a feature's spread
LEAST_LINK = 0.05  # an action that bore less on the changes counts for less
LEAST_MISMATCH = 0.05  # where unrelated values have 1
WIDEST_RANGE = 2.0  # in multiples of training's spread
WEIGHT_OF_LINKS = 11.0
WEIGHT_OF_SHRINKING, WEIGHT_OF_SPREADS = 0.5, 0.2
MOST_ALIKE = 3.0  # features that move as one, such as a scan's heights, count as so many
WEIGHT_OF_MEANS = 0.3  # in a residual: a joint at its limit has a steady one, which says little


@dataclasses.dataclass(frozen=True)
class Repair:
    """Training's input `j`, a feature or an action, is `log[sources[j]] * gains[j] + shifts[j]`."""

    sources: np.ndarray
    gains: np.ndarray
    shifts: np.ndarray
    rate: float = 1.0  # multiplies every change

    @staticmethod
    def none(inputs: int) -> "Repair":
        return Repair(np.arange(inputs), np.ones(inputs), np.zeros(inputs))

    def moved(self, slots: np.ndarray, order: np.ndarray) -> "Repair":
        """With each row of `slots` taken from the log in this order."""
        places = np.arange(len(self.sources))
        places[slots] = slots[:, order]
        return Repair(self.sources[places], self.gains[places], self.shifts[places], self.rate)

    def scaled(self, inputs: np.ndarray, gain: float) -> "Repair":
        factors = np.ones_like(self.gains)
        factors[inputs] = gain
        return dataclasses.replace(self, gains=self.gains * factors, shifts=self.shifts * factors)

    def shifted(self, inputs: np.ndarray, shift: float) -> "Repair":
        shifts = self.shifts.copy()
        shifts[inputs] += shift
        return dataclasses.replace(self, shifts=shifts)

    def at_rate(self, rate: float) -> "Repair":
        return dataclasses.replace(self, rate=rate)


class Squares(NamedTuple):
    """For each feature. Each is quadratic in a repair's gain, shift or rate."""

    residual: np.ndarray  # the variance of change less prediction, where training has 1
    total: np.ndarray  # and of their sum
    slow_residual: np.ndarray
    slow_total: np.ndarray
    steady: np.ndarray  # the residual's mean
    distance: np.ndarray  # of the feature's mean from training's, in spreads
    variance: np.ndarray


class Misfit:
    """It is quickest for repairs that differ little from its `base`.

    `slow` is the covariance of the log's moving average.
    """

    def __init__(self, model: Moments, log: Moments, slow: np.ndarray) -> None:
        inputs = np.arange(model.inputs)
        self._model, self._log_mean = model, log.mean
        self._covariances = np.stack([log.covariance, slow])
        self._links = model.with_noise(SENSOR_NOISE)._links(inputs)
        self._log_links = log._links(inputs)
        self._select_inputs(inputs)

    def only(self, inputs: np.ndarray) -> "Misfit":
        narrower = copy.copy(self)
        narrower._select_inputs(inputs)
        return narrower

    def around(self, base: Repair) -> "Misfit":
        moved = copy.copy(self)
        moved._set_base(base)
        return moved

    def _select_inputs(self, inputs: np.ndarray) -> None:
        """Takes the features and actions with these indices, and drops the repair so far."""
        model, given = self._model, len(inputs)
        self.inputs, self._columns = inputs, model.columns(inputs)
        self.features = inputs[inputs < model.features]
        self.actions = inputs[inputs >= model.features]
        self._spread = model.spread[self.features]
        alike = (model.correlations(self.features) ** 2).sum(1)
        self.weights = (MOST_ALIKE / alike).clip(max=1)
        links = self._links[np.ix_(self.actions, self.features)]
        self._action_links = links / np.linalg.norm(links, axis=1, keepdims=True).clip(LEAST_LINK)
        self._own_agreement = float((links * self._action_links).sum())

        spread = model.spread[self._columns].clip(1e-30)
        precision = model.precision(self._columns, RIDGE)
        residuals = precision[given:] / precision.diagonal()[given:, None] / spread
        totals = 2 * np.eye(len(spread))[given:] / spread - residuals
        unexplained = model.variances(residuals, self._columns)  # the share of each change
        squared_unit = unexplained + (LEAST_RESIDUAL * self._spread / spread[given:]) ** 2
        self._rows = np.vstack([residuals, totals]) / np.tile(np.sqrt(squared_unit), 2)[:, None]
        self._explained = (1 - unexplained).clip(0)
        with_noise = model.with_noise(SENSOR_NOISE).variances(residuals, self._columns)
        self._usual_residual = (with_noise / squared_unit).clip(1)
        self._set_base(Repair.none(model.inputs))

    def _set_base(self, base: Repair) -> None:
        self.base, self._base_reading = base, self._reading(base)
        sources, gains = self._base_reading
        self._operator = np.zeros((len(self._rows), len(self._log_mean)))
        self._operator[:, sources] = self._rows * gains
        self._products = self._operator @ self._covariances
        self._variances = (self._products * self._operator).sum(-1)

    def _reading(self, repair: Repair) -> tuple[np.ndarray, np.ndarray]:
        """The log's column, and the gain, for each of the model's columns."""
        sources, gains, features = repair.sources, repair.gains, self.features
        return (
            np.concatenate([sources[self.inputs], sources[features] + self._model.inputs]),
            np.concatenate([gains[self.inputs], gains[features] * repair.rate]),
        )

    def _squares(self, repair: Repair) -> Squares:
        (sources, gains), (old_sources, old_gains) = self._reading(repair), self._base_reading
        changed = np.flatnonzero((sources != old_sources) | (gains != old_gains))
        columns = np.union1d(sources[changed], old_sources[changed])
        step = -self._operator[:, columns]
        step[:, columns.searchsorted(sources[changed])] += self._rows[:, changed] * gains[changed]
        among = self._covariances[:, columns[:, None], columns]
        growth = ((2 * self._products[:, :, columns] + step @ among) * step).sum(-1)
        count, own = len(self.features), sources[: len(self.features)]
        means = self._log_mean[sources] * gains - self._model.mean[self._columns]
        means[: len(self.inputs)] += repair.shifts[self.inputs]
        residual, total, slow_residual, slow_total = (self._variances + growth).reshape(4, count)
        return Squares(
            residual,
            total,
            slow_residual,
            slow_total,
            steady=(self._rows[:count] @ means) ** 2,
            distance=(means[:count] / self._spread) ** 2,
            variance=self._covariances[0, own, own] * (gains[:count] / self._spread) ** 2,
        )

    def residuals(self, repair: Repair) -> np.ndarray:
        """Each feature's mean squared residual, where training has 1 with a noisy sensor."""
        squares = self._squares(repair)
        residuals = squares.residual.clip(0) + WEIGHT_OF_MEANS * squares.steady
        return np.asarray(residuals / self._usual_residual)

    def excess(self, repair: Repair) -> float:
        """How much larger the residuals are than in training. Unlike the misfit, it has a zero."""
        return float(self.weights @ np.log((1 + self.residuals(repair)) / 2))

    def distances(self) -> np.ndarray:
        """Each feature's mean squared distance from training's mean, where training has 1."""
        squares = self._squares(self.base)
        return np.asarray(squares.variance + WEIGHT_OF_MEANS * squares.distance)

    def effect_of_actions(self, repair: Repair) -> float:
        """How clearly the log shows what they did in training, where that has 1 and chance 0."""
        return self._agreement(repair) / self._own_agreement if self._own_agreement else 0.0

    def __call__(self, repair: Repair) -> float:
        # Shrinking a feature always brings it nearer to a mean of 0.
        shrinking = self.weights @ -np.log(np.abs(repair.gains[self.features])).clip(max=0)
        return float(
            self._loss(self._squares(repair))
            + WEIGHT_OF_SHRINKING * shrinking
            - WEIGHT_OF_LINKS * self._agreement(repair)
        )

    def _loss(self, squares: Squares) -> np.ndarray:
        squares = Squares(*(values.clip(1e-30) for values in squares))
        mismatch = _mismatch(squares.residual, squares.total)
        slow_mismatch = _mismatch(squares.slow_residual, squares.slow_total)
        usual_steady = squares.residual / 3 + 0.1  # where residuals are large, so is their mean
        losses = (
            np.sqrt(self._explained) * (mismatch + slow_mismatch)
            + np.log1p(squares.steady / usual_steady)
            + np.log1p(squares.distance)
            + np.log(squares.variance / WIDEST_RANGE**2).clip(0)
        )
        return np.asarray(losses @ self.weights)

    def _agreement(self, repair: Repair) -> float:
        sources, signs = repair.sources, np.sign(repair.gains)
        seen = self._log_links[sources[self.actions, None], sources[self.features]]
        return float(signs[self.actions] @ (seen * self._action_links) @ signs[self.features])

    def best_of(self, family: Callable[[float], Repair], values: np.ndarray) -> Repair:
        """The family must be linear in its value, so that three members give all squares."""
        one, two, three = (np.array(self._squares(family(value)))[:, None] for value in (1, 2, 3))
        offsets = values[:, None] - 2
        slope, curve = (three - one) / 2, (one + three) / 2 - two
        squares = Squares(*(two + offsets * slope + offsets**2 * curve))
        # Where no relation fixes a factor, training's spread is the best guess.
        other_spread = np.abs(np.log(squares.variance.clip(1e-30))) @ self.weights
        totals = self._loss(squares) + WEIGHT_OF_SPREADS * other_spread
        return family(float(values[totals.argmin()]))


def _mismatch(residual: np.ndarray, total: np.ndarray) -> np.ndarray:
    """It does not change with the units that a change and its prediction share."""
    return np.asarray(np.log(2 * residual / (residual + total) + LEAST_MISMATCH))
