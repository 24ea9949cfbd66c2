"""Compares how a log's features answer the actions with a step model, on the rows before a fall."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchnorm.diagnosis.misfit import Misfit, Repair
from torchnorm.diagnosis.moments import SENSOR_NOISE, Moments
from torchnorm.diagnosis.reference import Log, Reference
from torchnorm.diagnosis.repair_texts import findings_of
from torchnorm.diagnosis.repairs import Outcome, anatomy_of, best_repair
from torchnorm.report import Diagnosis, FeatureFit, Subject, passed, unchecked

LEAST_STEPS, BLOCK = 100, 25  # blocks of steps go to the two halves in turn
SLOW_STEPS = 4  # of the moving average
LEAST_TRAINED, STEPS_PER_COLUMN = 500, 3  # the steps that a model must have seen
STILL = 0.1  # the share of training's spread below which a feature is at rest
LEAST_EFFECT = 0.2  # of the actions, as a share of training's, for a log to pass on them
# In the misfit's units: the gain of a lead, and that on the other half of a finding.
LEAST_GAIN, CLEAR_GAIN = 1.0, 3.0
LEAST_RELIEF = 0.1  # by which the repair of a finding must lower the excess of the residuals
MARGIN_OF_AN_ORDER, MARGIN_OF_UNITS = 0.5, 1.6  # a body's mirror image fits a flipped sign too
HEALTHY_FIT, BAD_FIT = 0.75, 1.5  # excesses per feature. A sound robot that shakes lies between
BAD_FEATURE = 4.0  # a feature's squared residual, where training has 1
BEYOND_ANY_LOAD = 3.0  # spreads. A smaller offset may be a joint that carries another weight
IN_RANGE = 2.0  # spreads. A model of few steps says nothing beyond that


def check_dynamics(reference: Reference, log: Log, firsts: np.ndarray) -> Diagnosis:
    """Judges the steps that start at the rows `firsts`. If it can, the result has `fits`."""
    whole = reference.moments
    actions = np.flatnonzero(reference.moves[whole.features :])
    if len(firsts) < LEAST_STEPS:
        return _not_checked(f"the log has {len(firsts)} usable steps, and it takes {LEAST_STEPS}")
    needed = max(LEAST_TRAINED, STEPS_PER_COLUMN * (2 * len(reference.measured) + len(actions)))
    if whole.steps < needed:
        return _not_checked(f"the step model has seen only {whole.steps} usable steps of {needed}")
    is_moving = np.ptp(log.observations[firsts][:, reference.measured], axis=0) > 0
    columns = reference.measured[is_moving]
    inputs, x = np.append(columns, actions + whole.features), log.observations[:, columns]
    rows = np.hstack([x[firsts], log.actions[firsts][:, actions], x[firsts + 1] - x[firsts]])
    if _stands_still(trained := whole.only(inputs), rows):
        return _not_checked("the robot stands still, or hardly a feature follows from the last")

    names = [reference.features.actions[i] for i in actions] if reference.features.actions else []
    anatomy = anatomy_of(trained, [reference.features.columns[i] for i in columns], names)
    is_first = np.arange(len(rows)) // BLOCK % 2 == 0
    misfit, *halves = (_misfit(trained, part) for part in (rows, rows[is_first], rows[~is_first]))
    first, second = (best_repair(half, anatomy, trained.spread, LEAST_GAIN) for half in halves)
    if first.repair.rate != 1 and second.repair.rate != 1:
        rate = np.sqrt(first.repair.rate * second.repair.rate)
        return _not_checked(f"the log's rate seems to be {rate:.2g} times that of training")
    repairs = [one.repair.at_rate(1) for one in (first, second)]
    gains = [
        other(other.base) - other(repair)
        for other, repair in zip(halves[::-1], repairs, strict=True)
    ]
    repair = repairs[int(np.argmax(gains))] if min(gains) > LEAST_GAIN else misfit.base
    found, fits = findings_of(repair, inputs, reference), _fits(misfit, repair, columns, reference)
    # A gain alone can be an illusion: actions that only follow the features seem to act on them.
    relief = misfit.excess(misfit.base) - misfit.excess(repair)
    is_clear = min(gains) > CLEAR_GAIN and relief > LEAST_RELIEF
    if is_clear and _is_confirmed(first, second, misfit, trained):
        return Diagnosis((*found,), fits=fits)

    residuals = misfit.residuals(misfit.base)
    excess = misfit.excess(misfit.base) / misfit.weights.sum()
    if is_clear or excess > BAD_FIT:
        if not reference.knows_the_range and misfit.distances().mean() > IN_RANGE:
            return _not_checked(f"the log lies outside the step model's {whole.steps} steps")
        ranks = misfit.residuals(repair) - residuals if found else -residuals
        worst = columns[np.argsort(ranks)[:3]]
        message = (
            f"The log does not move as the reference did, above all in {reference.text(worst)}. "
            "Check the joints' order, gains and delays, and that both robots hang or both stand."
        )
        finding = reference.finding("different_dynamics", message, worst)
        return Diagnosis((finding,), fits=fits, leads=(*found,))
    if excess > HEALTHY_FIT:
        report = _not_checked("the log fits poorly, as that of a sound robot can if it shakes")
        return Diagnosis((), report.checks, fits=fits, leads=(*found,))
    checks, others = [], "each other and the actions"
    if (unfit := columns[residuals > BAD_FEATURE]).size:
        reason = f"{reference.text(unfit)}, which fit worse than in training. Noise does that too."
        checks.append(unchecked(Subject.DYNAMICS, reason))
    if misfit.effect_of_actions(misfit.base) < LEAST_EFFECT:
        others = "each other"
        reason = (
            "the actions, since the log hardly shows the effect that they had in training. A "
            "steady gait hides it, and so do actions that are delayed, or from other columns."
        )
        checks.append(unchecked(Subject.DYNAMICS, reason))
    if not found:
        which = "The other features" if unfit.size else "The features"
        reason = f"{which} answer {others} as in training, in {len(rows)} steps."
        checks.append(passed(Subject.DYNAMICS, reason))
    return Diagnosis((), (*checks,), fits=fits, leads=(*found,))


def _not_checked(reason: str) -> Diagnosis:
    reason = f"how the features answer the actions, since {reason}."
    return Diagnosis._of(unchecked(Subject.DYNAMICS, reason))


def _misfit(trained: Moments, rows: np.ndarray) -> Misfit:
    seen = Moments(rows.mean(0), np.cov(rows.T), trained.features, len(rows))
    slow = np.cov(sliding_window_view(rows, SLOW_STEPS, axis=0).mean(-1).T)
    return Misfit(trained, seen.with_noise(SENSOR_NOISE / 2), slow)  # so that no relation is exact


def _is_confirmed(first: Outcome, second: Outcome, misfit: Misfit, trained: Moments) -> bool:
    """Both halves must give one repair, without a near rival, and it must leave a healthy fit."""
    one, other = first.repair, second.repair
    is_same = (
        np.array_equal(one.sources, other.sources)
        and np.allclose(one.gains, other.gains, rtol=0.3, atol=0)
        and np.allclose(one.shifts, other.shifts, rtol=0.3, atol=0)
    )
    shifts = np.abs(one.shifts) / trained.spread[: trained.inputs]
    is_order = (one.gains == 1).all() and not shifts.any()
    return bool(
        is_same
        and min(first.margin, second.margin) > (MARGIN_OF_AN_ORDER if is_order else MARGIN_OF_UNITS)
        and (shifts[shifts > 0] > BEYOND_ANY_LOAD).all()
        and misfit.excess(one) < HEALTHY_FIT * misfit.weights.sum()
        and misfit.around(one).distances().mean() < IN_RANGE
    )


def _fits(
    misfit: Misfit, repair: Repair, columns: np.ndarray, reference: Reference
) -> tuple[FeatureFit, ...]:
    names = (reference.features.columns[i].name or reference.features.text(i) for i in columns)
    before, after = (np.sqrt(misfit.residuals(one)).tolist() for one in (misfit.base, repair))
    return tuple(map(FeatureFit, names, before, after))


def _stands_still(trained: Moments, rows: np.ndarray) -> bool:
    """At rest, a feature is constant or shows only its sensor's noise, which no step follows."""
    values, changes, spread = slice(trained.features), slice(trained.inputs, None), rows.std(0)
    is_small = spread[values] < STILL * trained.spread[values]
    was_smooth = trained.spread[changes] < trained.spread[values]
    is_noise = was_smooth & (spread[changes] > 1.3 * spread[values])
    return bool(is_small.sum() >= 0.8 * trained.features or is_noise.sum() > 0.8 * was_smooth.sum())
