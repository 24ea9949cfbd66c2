"""What a step model shows of a policy's features, and the log that is compared with it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchnorm.diagnosis.moments import Moments
from torchnorm.features import Features
from torchnorm.info.step_model import StepModel
from torchnorm.normalizers.state import MAX_ABS
from torchnorm.report import Check, Finding

Results = Iterator[Finding | Check]
Indices = Sequence[int] | np.ndarray
_COPY = 1e-4  # the share of a feature's changes that may be left, if it is a copy
_STEPS_THAT_SHOW_THE_RANGE = 5000


class Reference:
    """Columns count through all vectors of the observation, and then through the actions."""

    def __init__(self, model: StepModel, features: Features) -> None:
        mean, covariance = (buffer.cpu().numpy() for buffer in (model.mean, model.covariance))
        self.moments = moments = Moments(mean, covariance, model.observation_size, int(model.count))
        self.features, self.seconds_per_step = features, model.seconds_per_step
        self.mean, self.spread = mean[: moments.inputs], moments.spread[: moments.inputs]
        self.moves = self.spread > 1e-6 * np.abs(self.mean) + 1e-12
        self.knows_the_range = moments.steps >= _STEPS_THAT_SHOW_THE_RANGE
        # The column that each of these features takes its next value from.
        copies = _copies(moments, self.moves)
        self.history = {i: j for i, j in copies.items() if j < moments.features}
        self.last_actions = {
            i: j - moments.features for i, j in copies.items() if i not in self.history
        }
        is_newest = [
            one.frame == one.term and i not in copies for i, one in enumerate(features.columns)
        ]
        self.measured = np.flatnonzero(is_newest & self.moves[: moments.features])

    def term(self, *names: str) -> np.ndarray:
        """Gives the columns of the newest frame of the first of these terms that it has."""
        found = (
            [i for i, one in enumerate(self.features.columns) if one.frame == n] for n in names
        )
        return np.array(next(filter(None, found), []), int)

    def terms(self) -> list[np.ndarray]:
        """Gives the measured columns of each term. One without a name stands alone."""
        keys = np.array([self.features.columns[i].term or f"/{i}" for i in self.measured])
        return [self.measured[keys == key] for key in dict.fromkeys(keys)]

    def text(self, columns: Indices) -> str:
        """Names the columns by their term, if they are all of it."""
        frame = self.features.columns[columns[0]].frame
        is_whole = frame and len(columns) > 1 and np.array_equal(columns, self.term(frame))
        return f"all of {frame}" if is_whole else self.features.listed([*columns])

    def with_older_frames(self, column: int) -> list[int]:
        older, columns = {j: i for i, j in self.history.items()}, [int(column)]
        while columns[-1] in older and older[columns[-1]] not in columns:
            columns.append(older[columns[-1]])
        return columns

    def finding(self, cause: str, message: str, columns: Indices, sources: Indices = ()) -> Finding:
        """Makes a finding about these columns of the newest frame, and their history."""
        places, origins = (
            [i for c in part for i in self.with_older_frames(c)] for part in (columns, sources)
        )
        return self.features.finding(cause, message, places, origins)

    def rescaled(self, log: "Log", columns: Indices, factor: float) -> Finding:
        """Names one factor on these columns, and takes it out of the log."""
        log.observations[:, columns] /= factor
        return self.changed_units(f"{self.text(columns)}: {change_text(factor)}.", columns, factor)

    def changed_units(
        self, message: str, columns: Indices, factors: object, offsets: object = 0.0
    ) -> Finding:
        frames = [len(self.with_older_frames(column)) for column in columns]
        each = (
            np.broadcast_to(np.asarray(x, float), len(frames)).repeat(frames)
            for x in (factors, offsets)
        )
        factors, offsets = (tuple(values.tolist()) for values in each)
        finding = self.finding("changed_units", message, columns)
        return dataclasses.replace(finding, factors=factors, offsets=offsets)


def _copies(moments: Moments, moves: np.ndarray) -> dict[int, int]:
    covariance, own = moments.covariance, np.arange(moments.features)
    changes, inputs = own + moments.inputs, slice(moments.inputs)
    next_variance = (
        covariance[own, own] + 2 * covariance[own, changes] + covariance[changes, changes]
    )
    shared = covariance[own, inputs] + covariance[changes, inputs]
    gaps = (moments.mean[own] + moments.mean[changes])[:, None] - moments.mean[inputs]
    left = next_variance[:, None] - 2 * shared + covariance.diagonal()[inputs] + gaps**2
    left[own, own] = np.inf
    is_copy = moves[own] & (left.min(1) < _COPY * covariance[changes, changes])
    is_copy &= covariance[changes, changes] > _COPY * covariance[own, own]
    return {int(i): int(left[i].argmin()) for i in np.flatnonzero(is_copy)}


class Log(NamedTuple):
    """In time order, with a row for each step. A check that names a repair makes it, in place."""

    observations: np.ndarray
    actions: np.ndarray
    ended: np.ndarray  # the next row does not follow from this one
    doubtful: set[int]  # columns with a fault that has no repair, which later checks leave alone

    def bad_rows(self) -> np.ndarray:
        """Flags those with a NaN, an infinity or a huge value."""
        return np.asarray(~(abs(np.hstack([self.observations, self.actions])) <= MAX_ABS).all(1))

    def firsts(self, steps: int = 1) -> np.ndarray:
        """Gives the rows after which so many steps follow without a break."""
        breaks = np.concatenate([[0], self.ended.cumsum()])
        rows = np.arange(max(len(self.ended) - steps, 0))
        return rows[breaks[rows + steps] == breaks[rows]]

    def sums(self, per_step: np.ndarray, steps: int) -> np.ndarray:
        """Adds up what each step gives, over every run of so many."""
        firsts = self.firsts(steps)
        return np.asarray(sum(per_step[firsts + i] for i in range(steps)))

    def is_sound(self, columns: Indices) -> bool:
        return len(columns) > 0 and self.doubtful.isdisjoint(columns)


def about(factor: float) -> str:
    """Two digits, but 120 rather than 1.2e+02."""
    return f"about {float(f'{factor:.2g}'):g}"


def change_text(factor: float, offset: float = 0.0) -> str:
    times = "the sign is flipped" if factor == -1 else f"{about(factor)} times training's value"
    return " and ".join(
        [times] * bool(factor != 1) + [f"off by about {offset:+.2g}"] * bool(offset)
    )
