"""How badly a log fits a step model, as it is or after a repair.

A ridge regression predicts each feature's change from the observation and the action. A log's
misfit is a heavy-tailed loss of each feature's mean squared residual, plus a weak one of its
distance from training's range. Both need only the log's covariance, so trying a repair costs the
same for any length. `python -m benchmarks.diagnosis.slips` measures the result.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SENSOR_NOISE = 0.05  # as a share of a feature's spread
LEAST_RESIDUAL = 0.05
RIDGE = 0.03
WEIGHT_OF_RANGE = 0.3
WEIGHT_OF_MEANS = 0.3  # a joint at its limit has a steady residual, which says little


class Moments(NamedTuple):
    """Of an observation, the action, and the observation's change, side by side."""

    mean: np.ndarray
    covariance: np.ndarray
    features: int
    steps: int

    @property
    def inputs(self) -> int:
        return len(self.mean) - self.features

    @property
    def spread(self) -> np.ndarray:
        return np.asarray(np.sqrt(self.covariance.diagonal().clip(0)))

    def with_noise(self, share: float) -> "Moments":
        """As a sensor would add it to both ends of each step."""
        covariance, values = self.covariance.copy(), np.arange(self.features)
        changes, noise = values + self.inputs, share**2 * covariance[values, values]
        covariance[values, values] += noise
        covariance[changes, changes] += 2 * noise
        covariance[values, changes] -= noise
        covariance[changes, values] -= noise
        return self._replace(covariance=covariance)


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


class Misfit:
    """Looks only at `inputs`. It is quickest for repairs that differ little from its `base`."""

    def __init__(self, model: Moments, log: Moments, inputs: np.ndarray) -> None:
        self._model, self._log = model, log
        self.inputs, self.features = inputs, inputs[inputs < model.features]
        self._columns = np.concatenate([inputs, self.features + model.inputs])
        self._spread = model.spread[np.concatenate([inputs, self.features])]
        covariance = model.with_noise(SENSOR_NOISE).covariance[np.ix_(self._columns, self._columns)]
        covariance /= np.outer(self._spread, self._spread)
        given, predicted = len(inputs), len(self.features)
        known = covariance[:given, :given] + RIDGE * np.eye(given)
        self.slopes = np.linalg.solve(known, covariance[:given, given:]).T
        residuals = np.hstack([-self.slopes, np.eye(predicted)])
        variances = ((residuals @ covariance) * residuals).sum(1)
        self.explained = 1 - variances / covariance.diagonal()[given:]  # of each feature's change
        residuals /= np.sqrt(variances + LEAST_RESIDUAL**2)[:, None]
        self._rows = np.vstack([residuals, np.eye(predicted, given + predicted)]) / self._spread
        self._weights = np.repeat([1, WEIGHT_OF_RANGE], predicted)
        self.as_in_training = float(_loss(np.ones(2 * predicted)) @ self._weights)
        self._set_base(Repair.none(model.inputs))

    def only(self, inputs: np.ndarray) -> "Misfit":
        return Misfit(self._model, self._log, inputs)

    def around(self, base: Repair) -> "Misfit":
        moved = copy.copy(self)
        moved._set_base(base)
        return moved

    def _set_base(self, base: Repair) -> None:
        self.base, self._base_reading = base, self._reading(base)
        sources, gains = self._base_reading
        self._operator = np.zeros((len(self._rows), len(self._log.mean)))
        self._operator[:, sources] = self._rows * gains
        self._products = self._operator @ self._log.covariance
        self._variances = (self._products * self._operator).sum(1)

    def _reading(self, repair: Repair) -> tuple[np.ndarray, np.ndarray]:
        """The log's column, and the gain, for each of the model's columns."""
        sources, gains, features = repair.sources, repair.gains, self.features
        return (
            np.concatenate([sources[self.inputs], sources[features] + self._model.inputs]),
            np.concatenate([gains[self.inputs], gains[features] * repair.rate]),
        )

    def errors(self, repair: Repair) -> np.ndarray:
        """Each feature's mean squared residual, and then its distance. In training both are 1."""
        (sources, gains), (old_sources, old_gains) = self._reading(repair), self._base_reading
        changed = np.flatnonzero((sources != old_sources) | (gains != old_gains))
        columns = np.union1d(sources[changed], old_sources[changed])
        step = -self._operator[:, columns]
        step[:, columns.searchsorted(sources[changed])] += self._rows[:, changed] * gains[changed]
        growth = 2 * self._products[:, columns] + step @ self._log.covariance[columns][:, columns]
        means = self._log.mean[sources] * gains - self._model.mean[self._columns]
        means[: len(self.inputs)] += repair.shifts[self.inputs]
        steady = WEIGHT_OF_MEANS * (self._rows @ means) ** 2
        return np.asarray(self._variances + (growth * step).sum(1) + steady)

    def __call__(self, repair: Repair) -> float:
        return float(_loss(self.errors(repair)) @ self._weights - self._stretch(repair))

    def _stretch(self, repair: Repair) -> float:
        """Without this, shrinking a log would always fit better."""
        gains = np.log(np.abs(repair.gains[self.features])).sum()
        return float((1 + WEIGHT_OF_RANGE) * gains + len(self.features) * np.log(repair.rate))

    def best_of(self, family: Callable[[float], Repair], values: np.ndarray) -> Repair:
        """The family must be linear in its value, so that three members give all errors."""
        one, two, three = (self.errors(family(value)) for value in (1.0, 2.0, 3.0))
        offsets = values[:, None] - 2
        errors = two + offsets * (three - one) / 2 + offsets**2 * ((one + three) / 2 - two)
        stretch = (self._stretch(family(2.0)) - self._stretch(family(1.0))) / np.log(2)
        totals = _loss(errors) @ self._weights - stretch * np.log(np.abs(values))
        return family(float(values[totals.argmin()]))


def _loss(errors: np.ndarray) -> np.ndarray:
    """Below 1 it falls as a logarithm, so that a gentler gait is no sign of smaller units."""
    errors = errors.clip(1e-30)
    return np.where(errors > 1, np.log1p(errors), np.log(2) + np.log(errors) / 2)
