"""The mean and covariance of steps, and the linear relations that they show."""

from typing import NamedTuple

import numpy as np

SENSOR_NOISE = 0.05  # as a share of a feature's spread
RIDGE, RIDGE_OF_LINKS = 0.03, 0.3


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

    def columns(self, inputs: np.ndarray) -> np.ndarray:
        """These inputs, and then the changes of those that are features."""
        return np.concatenate([inputs, inputs[inputs < self.features] + self.inputs])

    def only(self, inputs: np.ndarray) -> "Moments":
        """Of these features and actions alone."""
        columns, features = self.columns(inputs), int((inputs < self.features).sum())
        return Moments(
            self.mean[columns], self.covariance[np.ix_(columns, columns)], features, self.steps
        )

    def midpoints(self, features: np.ndarray) -> np.ndarray:
        """The weights that give each of these features in the middle of a step."""
        identity = np.eye(len(self.mean))
        return np.asarray(identity[features] + identity[features + self.inputs] / 2)

    def variances(self, weights: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Of the sum of these columns, or of all, for each row of weights."""
        products = weights @ (
            self.covariance if columns is None else self.covariance[np.ix_(columns, columns)]
        )
        return np.asarray((products * weights).sum(1).clip(0))

    def correlations(self, columns: np.ndarray) -> np.ndarray:
        spread = self.spread[columns].clip(1e-30)
        return np.asarray(self.covariance[np.ix_(columns, columns)] / np.outer(spread, spread))

    def precision(self, columns: np.ndarray, ridge: float) -> np.ndarray:
        return np.linalg.inv(self.correlations(columns) + ridge * np.eye(len(columns)))

    def regression(
        self, inputs: np.ndarray, features: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each change's slopes on these inputs, in spreads, and the share that they explain.

        The changes are those of `features`, or else of the features among the inputs.
        """
        features = inputs[inputs < self.features] if features is None else features
        columns, given = np.append(inputs, features + self.inputs), len(inputs)
        spread = self.spread[np.append(inputs, features)]
        covariance = self.with_noise(SENSOR_NOISE).covariance[np.ix_(columns, columns)]
        covariance /= np.outer(spread, spread)
        known, shared = covariance[:given, :given], covariance[given:, :given]
        slopes = np.linalg.solve(known + RIDGE * np.eye(given), shared.T).T
        return slopes, (slopes * shared).sum(1) / covariance.diagonal()[given:]

    def _links(self, inputs: np.ndarray) -> np.ndarray:
        """The partial correlation of each input with each feature's change, given `inputs`."""
        columns = self.columns(inputs)
        precision = self.precision(columns, RIDGE_OF_LINKS)
        scale, links = np.sqrt(precision.diagonal()), np.zeros_like(self.covariance)
        links[np.ix_(columns, columns)] = -precision / np.outer(scale, scale)
        return links[: self.inputs, self.inputs :]
