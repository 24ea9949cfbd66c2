"""Checks a log of observations and actions against a step model, and says what it finds."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchnorm.diagnosis.misfit import Misfit, Repair
from torchnorm.diagnosis.moments import SENSOR_NOISE, Moments
from torchnorm.diagnosis.repair_texts import findings_of
from torchnorm.diagnosis.repairs import anatomy_of, best_repair
from torchnorm.features import Features
from torchnorm.info.step_model import LARGEST_VALUE, StepModel
from torchnorm.report import Diagnosis, FeatureFit, Subject, passed, unchecked

MIN_STEPS, MAX_STEPS = 100, 1_000_000
SLOW_STEPS = 4  # of the moving average
LEAST_TRAINED, STEPS_PER_COLUMN = 500, 3  # the steps that a model must have seen
MOST_REPEATS = 0.3  # the share of steps in which nothing changes
STILL = 0.1  # the share of training's spread below which a feature is at rest
LEAST_EXPLAINED = 0.05  # of a feature's change, for its standing still to be a fault
LEAST_EFFECT = 0.2  # of the actions, as a share of training's, for a log to pass on them
ECHO = 0.99  # the correlation of a feature with the action that it repeats
# What a repair must gain. The last two are divided by the steps of the log and of the model.
LEAST_GAIN, CHANCE_IN_LOG, CHANCE_IN_MODEL = 0.25, 30.0, 500.0
WELL_TRAINED, IN_RANGE = 10_000, 2.0  # a model of fewer steps says nothing beyond this range
SAME_RATE = 0.3  # the largest logarithm of a ratio of rates that may be chance
BAD_FIT = 0.5  # the excess per feature of other dynamics
LEAST_SHARE = 0.25  # of that excess, which a repair must remove


class Log(NamedTuple):
    """In time order, with a row for each step."""

    observations: np.ndarray
    actions: np.ndarray
    ended: np.ndarray


def check_log(model: StepModel, log: Log, features: Features) -> Diagnosis:
    """If the log could be judged, the result has `fits`."""
    rows = np.hstack([log.observations[:-1], log.actions[:-1], np.diff(log.observations, axis=0)])
    is_step, is_finite = ~log.ended[:-1], (np.abs(rows) <= LARGEST_VALUE).all(1)
    rows, notes = rows[is_step & is_finite], []
    if lost := np.count_nonzero(is_step & ~is_finite):
        reason = f"{lost} steps with NaN or infinity, which are left out."
        notes.append(unchecked(Subject.DYNAMICS, reason))
    mean, covariance = (buffer.cpu().numpy() for buffer in (model.mean, model.covariance))
    trained = Moments(mean, covariance, model.observation_size, int(model.count))
    needed = max(LEAST_TRAINED, STEPS_PER_COLUMN * len(mean))
    if len(rows) < MIN_STEPS:
        result = _not_checked(f"the log has {len(rows)} usable steps, and it takes {MIN_STEPS}")
    elif (~rows[:, trained.inputs :].any(1)).mean() > MOST_REPEATS:
        result = _not_checked(
            "rows repeat: the robot stands still, or the rate is above training's"
        )
    elif trained.steps < needed or not np.isfinite(covariance).all():
        result = _not_checked(
            f"the step model has seen only {trained.steps} usable steps of {needed}"
        )
    else:
        seen = Moments(rows.mean(0), np.cov(rows.T), trained.features, len(rows))
        slow = np.cov(sliding_window_view(rows, SLOW_STEPS, axis=0).mean(-1).T)
        result = _compare(trained, seen, slow, np.ptp(rows, axis=0) == 0, features)
    return dataclasses.replace(result, checks=(*notes, *result.checks))


def _not_checked(reason: str) -> Diagnosis:
    reason = f"how the features answer the actions, since {reason}."
    return Diagnosis._of(unchecked(Subject.DYNAMICS, reason))


def _compare(
    trained: Moments, seen: Moments, slow: np.ndarray, is_constant: np.ndarray, features: Features
) -> Diagnosis:
    echoes = _echoes(trained)
    is_telling = _telling_inputs(trained, echoes, features)
    is_stuck = is_constant[: trained.inputs] & (np.arange(trained.inputs) < trained.features)
    columns = np.flatnonzero(is_telling[: trained.features])
    if _stands_still(trained, seen, columns, is_stuck):
        return _not_checked("the robot stands still, or hardly a feature follows from the last")
    seen_with_noise = seen.with_noise(SENSOR_NOISE / 2)  # so that no relation is exact
    misfit = Misfit(trained, seen_with_noise, slow, np.flatnonzero(is_telling & ~is_stuck))
    _, explained = trained.regression(np.flatnonzero(is_telling))
    dead = columns[is_stuck[columns] & (explained > LEAST_EXPLAINED)].tolist()
    if dead:  # the policy then misbehaves, which a repair would only seem to explain
        message = f"Stuck at one value: {features.listed(dead)}. Check the sensor."
        finding = features.finding("dead_sensor", message, dead)
        return Diagnosis((finding,), fits=_fits(misfit, misfit.base, features))

    least = LEAST_GAIN + CHANCE_IN_LOG / seen.steps + CHANCE_IN_MODEL / trained.steps
    anatomy = anatomy_of(trained, misfit.inputs, features)
    repair, gain, rival = best_repair(misfit, anatomy, trained.spread, least)
    excess = misfit.excess(misfit.base)
    rate = repair.rate
    other_rate = _not_checked(f"the log's rate seems to be {rate:.2g} times that of training")
    if abs(np.log(rate)) > SAME_RATE:
        return other_rate
    if rate != 1 or gain < LEAST_SHARE * excess:
        repair, rival = misfit.base, None
    findings = findings_of(_with_echoes(repair, echoes, _echoes(seen)), rival, features)
    if not findings and excess > BAD_FIT * misfit.weights.sum():
        if trained.steps < WELL_TRAINED and misfit.distances().mean() > IN_RANGE:
            return _not_checked(
                f"the log lies outside the {trained.steps} steps that the step model has seen. "
                "Update it during training"
            )
        worst = misfit.features[np.argsort(-misfit.residuals(misfit.base))[:3]].tolist()
        message = (
            "The log does not move as training did, and no swap, sign, scale or offset explains "
            f"that. It fits worst in {features.listed(worst)}. Check gains and delays."
        )
        findings = [features.finding("different_dynamics", message, worst)]
    if rate != 1 and not findings:  # it has ended the search, and may hide a slip
        return other_rate
    checks, others = [], "each other and the actions"
    if idle := np.flatnonzero(is_telling & is_stuck).tolist():
        reason = f"{features.listed(idle)}, which the log has at one value."
        checks.append(unchecked(Subject.DYNAMICS, reason))
    if not findings and misfit.effect_of_actions(repair) < LEAST_EFFECT:
        others = "each other"
        reason = (
            "the actions, since the log hardly shows the effect that they had in training. Are "
            "they delayed, or from other columns?"
        )
        checks.append(unchecked(Subject.DYNAMICS, reason))
    if not findings:
        reason = f"The features answer {others} as in training, in {seen.steps} steps."
        checks.append(passed(Subject.DYNAMICS, reason))
    return Diagnosis((*findings,), (*checks,), fits=_fits(misfit, repair, features))


def _fits(misfit: Misfit, repair: Repair, features: Features) -> tuple[FeatureFit, ...]:
    names = (features.columns[i].name or features.text(i) for i in misfit.features)
    before, after = (np.sqrt(misfit.residuals(one)).tolist() for one in (misfit.base, repair))
    return tuple(map(FeatureFit, names, before, after))


def _telling_inputs(trained: Moments, echoes: dict[int, int], features: Features) -> np.ndarray:
    """Flags the inputs that moved in training, and are no action's copy or history."""
    inputs = slice(trained.inputs)
    moves = trained.spread[inputs] > 1e-6 * np.abs(trained.mean[inputs]) + 1e-12
    copies = {features.columns[column].term for column in echoes} - {""}
    moves[[i for i, one in enumerate(features.columns) if i in echoes or one.term in copies]] = (
        False
    )
    return np.asarray(moves)


def _echoes(moments: Moments) -> dict[int, int]:
    """The features that only repeat the last action, with that action. They say nothing of it."""
    values, covariance = np.arange(moments.features), moments.covariance
    changes, actions = values + moments.inputs, slice(moments.features, moments.inputs)
    variances = (
        covariance[values, values] + 2 * covariance[values, changes] + covariance[changes, changes]
    )
    with np.errstate(all="ignore"):
        spreads = np.outer(np.sqrt(variances), moments.spread[actions])
        alike = np.nan_to_num(
            (covariance[values, actions] + covariance[changes, actions]) / spreads, posinf=0
        )
    return {i: int(row.argmax()) for i, row in enumerate(alike) if row.max() > ECHO}


def _with_echoes(repair: Repair, trained: dict[int, int], seen: dict[int, int]) -> Repair:
    places = {seen[feature]: feature for feature in trained if feature in seen}
    if len(places) < len(trained) or places.keys() != set(trained.values()):
        return repair
    sources = repair.sources.copy()
    sources[list(trained)] = [places[action] for action in trained.values()]
    return dataclasses.replace(repair, sources=sources)


def _stands_still(
    trained: Moments, seen: Moments, features: np.ndarray, is_stuck: np.ndarray
) -> bool:
    """At rest, a feature is constant or shows only its sensor's noise, which no step follows."""
    if not features.size:
        return True
    changes = features + trained.inputs
    is_small = seen.spread[features] < STILL * trained.spread[features]
    was_smooth = trained.spread[changes] < trained.spread[features]
    is_noise = was_smooth & (seen.spread[changes] > 1.3 * seen.spread[features])
    return bool(
        (is_small | is_stuck[features]).mean() > 0.8 or is_noise.sum() > 0.8 * was_smooth.sum()
    )
