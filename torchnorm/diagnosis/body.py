"""The laws of the body: gravity keeps its length, starts as usual, and turns as the gyro says."""

import itertools
from typing import NamedTuple

import numpy as np

from torchnorm.diagnosis.reference import Log, Reference, Results, change_text
from torchnorm.diagnosis.sensors import GRAVITY, GYRO
from torchnorm.report import Check, Subject, listing, passed, unchecked

SAME_LENGTH = 1.2
UPRIGHT = 0.8  # the length of gravity's mean in a reference whose robot mostly keeps its pose
LEANING, FALLEN, FALLING_STEPS = 0.25, 0.8, 10  # two angles from that pose, in radians
WINDOW, LEAST_WINDOWS, ENOUGH_ROWS, MOST_ROWS = 5, 12, 100, 3000
OBEYED = 0.7  # the correlation of gravity's changes with the gyro's, in the reference
ABOVE_NOISE, MOVING = 4.0, 0.1  # powers: in the sensor's noise, and in the reference's motion
FITS, BROKEN = 0.1, 0.3  # mismatches, where unrelated values have 1
CLEARLY_BETTER, SAME_FACTOR, NO_RATE = 2.5, 1.6, 8.0
_AXES = [
    np.diag(signs)[[*order]]
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def _length(reference: Reference, gravity: np.ndarray) -> float:
    return float(np.linalg.norm([reference.mean[gravity], reference.spread[gravity]]))


def _tilts(reference: Reference, log: Log) -> np.ndarray | None:
    """Gives each row's angle from the usual pose, if the reference has one."""
    if len(gravity := reference.term(*GRAVITY)) != 3 or not log.is_sound(gravity):
        return None
    usual, found = reference.mean[gravity], log.observations[:, gravity]
    if (size := np.linalg.norm(usual)) < UPRIGHT * _length(reference, gravity):
        return None
    return np.asarray(
        np.arccos((found @ usual / size / np.linalg.norm(found, axis=1).clip(1e-30)).clip(-1, 1))
    )


def fallen_rows(reference: Reference, log: Log) -> np.ndarray:
    """Flags the rows from the beginning of a fall to the end of its episode."""
    is_down = np.zeros(len(log.ended), bool)
    if (tilts := _tilts(reference, log)) is not None:
        for rows in np.split(np.arange(len(tilts)), np.flatnonzero(log.ended[:-1]) + 1):
            if (down := np.flatnonzero(tilts[rows] > FALLEN)).size:
                upright = np.flatnonzero(tilts[rows[: down[0]]] < LEANING)
                is_down[rows[max(upright.max(initial=0) - FALLING_STEPS, 0) :]] = True
    return is_down


def check_body(reference: Reference, log: Log, pace: float, knows_rate: bool) -> Results:
    """Unless it `knows_rate`, a gyro's factor may as well be another rate."""
    gravity, x = reference.term(*GRAVITY), log.observations
    if len(gravity) != 3 or not log.is_sound(gravity):
        return
    text, lengths = reference.text(gravity), np.linalg.norm(x[:, gravity], axis=1)
    low, factor, high = np.quantile(lengths, [0.1, 0.5, 0.9]) / _length(reference, gravity)
    if high > SAME_LENGTH * low or not factor:
        log.doubtful.update(gravity)
        yield reference.finding(
            "inconsistent", f"Gravity does not keep its length, in {text}.", gravity
        )
        return
    factor = 1.0 if 1 / SAME_LENGTH < factor < SAME_LENGTH else factor
    x[:, gravity] /= factor
    # An impact can be too much for a gyro, so a fall is judged only for want of other rows.
    is_down = fallen_rows(reference, log)
    judged = log._replace(ended=log.ended | is_down) if (~is_down).sum() >= ENOUGH_ROWS else log
    turning = list(_check_gyro(reference, judged, pace, knows_rate))
    tilts = _tilts(reference, log)
    start = 0 if tilts is None else np.median(tilts[:3])
    obeys_gyro = any(isinstance(one, Check) and one.subject is Subject.BODY for one in turning)
    if start > np.pi - LEANING and obeys_gyro:
        factor, start = -factor, 0
        x[:, gravity] *= -1
    if factor != 1:
        yield reference.changed_units(f"{text}: {change_text(factor)}.", gravity, factor)
    if start > FALLEN:
        log.doubtful.update(gravity)
        message = (
            f"Gravity starts {np.degrees(start):.0f} degrees from its direction in training. "
            "Unless the robot lay down at first, check its sign and the order of the quaternion."
        )
        yield reference.finding("inconsistent", message, gravity)
    yield from turning


class _Turning(NamedTuple):
    """Gravity's changes over some steps, and those that each reading of the gyro would give."""

    found: np.ndarray  # (windows, 3)
    by_axes: np.ndarray  # (windows, 3, true axis, the gyro's axis)
    noise: np.ndarray  # the power that the sensor's own noise gives each of the three

    def expected(self, axes: np.ndarray) -> np.ndarray:
        return np.asarray((self.by_axes * axes).sum((2, 3)))

    def error(self, axes: np.ndarray) -> np.ndarray:
        return np.asarray(((self.found - self.expected(axes)) ** 2).mean(0))

    def power(self, axes: np.ndarray) -> np.ndarray:
        return np.asarray((self.found**2 + self.expected(axes) ** 2).mean(0))


def _check_gyro(reference: Reference, log: Log, pace: float, knows_rate: bool) -> Results:
    gyro, gravity, moments = reference.term(*GYRO), reference.term(*GRAVITY), reference.moments
    if len(gyro) != 3 or not log.is_sound(gyro) or len(log.firsts(2 * WINDOW)) < LEAST_WINDOWS:
        return
    turned = np.cross(reference.mean[gravity], np.eye(3)).T @ moments.midpoints(gyro)
    shared = (turned @ moments.covariance)[range(3), gravity + moments.inputs].sum()
    variance = moments.variances(turned).sum()
    usual = (moments.spread[gravity + moments.inputs] ** 2).sum()
    if shared <= OBEYED * np.sqrt(variance * usual):
        return
    turning, same = _turning(log, gyro, gravity, pace * shared / variance), np.eye(3)
    least = np.maximum(ABOVE_NOISE * turning.noise, MOVING * WINDOW * usual)

    def moves(axes: np.ndarray) -> np.ndarray:
        return np.asarray(turning.power(axes) > 2 * least)

    def mismatch(axes: np.ndarray) -> float:
        shares = turning.error(axes) / turning.power(axes).clip(1e-30)
        return float(shares[moves(axes)].max(initial=0))

    if not moves(same).any():
        yield unchecked(Subject.LAWS, "the gyro, since the body hardly turns.")
        return
    if mismatch(same) < BROKEN:
        yield passed(Subject.BODY, "Gravity turns as the gyro says.")
        return
    factor = np.linalg.norm(turning.expected(same)) / np.linalg.norm(turning.found).clip(1e-30)
    is_other_unit = abs(np.log(factor + 1e-30)) > np.log(SAME_FACTOR if knows_rate else NO_RATE)
    if is_other_unit and moves(same / factor).any() and mismatch(same / factor) < 2 * FITS:
        yield reference.rescaled(log, gyro, factor)
        return
    best, second = sorted(_AXES, key=lambda axes: turning.error(axes).sum())[:2]
    is_clear = turning.error(second).sum() > CLEARLY_BETTER * turning.error(best).sum()
    if is_clear and mismatch(best) < FITS:
        # A mirror image of the gyro is no mirror image of gravity, but a turned one can be.
        mirror = best * np.sign(reference.mean[gravity] @ best @ reference.mean[gravity])
        if np.linalg.det(best) < 0:
            yield from _other_axes(reference, log, gyro, best)
            return
        if (mirror != same).sum() == 1:
            yield from _other_axes(reference, log, gravity, mirror)
            return
    message = (
        "Gravity does not turn as the gyro says. Check the axes of both, the gyro's frame and "
        "units, and the rate."
    )
    yield reference.finding("inconsistent", message, [*gyro, *gravity])


def _turning(log: Log, gyro: np.ndarray, gravity: np.ndarray, step: float) -> _Turning:
    x = log.observations[:MOST_ROWS]
    spin, down = ((x[:-1, columns] + x[1:, columns]) / 2 for columns in (gyro, gravity))
    crossed = np.cross(down[:, None], np.eye(3)).transpose(0, 2, 1)
    by_axes = step * crossed[..., None] * spin[:, None, None]
    changes, firsts = np.diff(x[:, gravity], axis=0), log.firsts(2 * WINDOW - 1)
    firsts = firsts[firsts + 2 * WINDOW <= len(x)]
    # These weights give the difference of two neighbouring means, in which noise mostly cancels.
    weights = np.convolve(np.ones(WINDOW), np.ones(WINDOW)) / WINDOW
    windows = firsts[:, None] + np.arange(len(weights))
    found, by_axes = (np.tensordot(weights, steps[windows], (0, 1)) for steps in (changes, by_axes))
    roughness = np.median(np.abs(changes[firsts + 1] - changes[firsts]), 0) / 0.675
    return _Turning(found, by_axes, roughness**2 / 6 * 2 / WINDOW)


def _other_axes(reference: Reference, log: Log, columns: np.ndarray, axes: np.ndarray) -> Results:
    """Training's vector is `axes` times the log's."""
    sources, signs = columns[np.abs(axes).argmax(0)], axes.sum(0)
    log.observations[:, columns] = log.observations[:, columns] @ axes.T
    if (moved := sources != columns).any():
        pairs = zip(columns[moved], sources[moved], strict=True)
        text = listing([" holds ".join(map(reference.features.text, pair)) for pair in pairs])
        message = f"Axes have changed places: {text}."
        yield reference.finding("permuted", message, columns[moved], sources[moved])
    if (flipped := columns[signs < 0]).size:
        yield reference.changed_units(
            f"{reference.text(flipped)}: the sign is flipped.", flipped, -1.0
        )
