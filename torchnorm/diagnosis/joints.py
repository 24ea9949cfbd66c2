"""The laws of joints: a velocity is the change of its angle, and a motor drives its own joint."""

import numpy as np

from torchnorm.diagnosis.assignment import cheapest_assignment
from torchnorm.diagnosis.reference import Log, Reference, Results, about
from torchnorm.diagnosis.sensors import clipping_limit, joint_pairs
from torchnorm.report import Subject, listing, passed, unchecked

WINDOW, LEAST_WINDOWS = 3, 12  # steps, over which an angle's noise cancels
OBEYED, RELATED, UNRELATED = 0.8, 0.7, 0.25  # correlations. The first is for the reference
MOVING = 0.2  # the share of the reference's motion from which a joint can be judged
SAME_FACTOR = 1.6
USUAL_MOTION, IMPOSSIBLE_MOTION = (0.15, 4.0), (0.06, 6.0)  # of angles, in the reference's spreads
LEAST_MOTOR_STEPS, CLEAR_EFFECT, CLEARLY_STRONGER = 100, 0.5, 0.5  # partial correlations
FIRST_ROWS, FAR_OFF = 25, 2.5  # the second in spreads


def check_velocities(reference: Reference, log: Log, pace: float) -> Results:
    """`pace` is the length of the log's steps, in the reference's."""
    moments, pairs = reference.moments, joint_pairs(reference)
    speeds, angles = pairs[:, [log.is_sound(pair) for pair in pairs.T]]
    if not speeds.size or len(log.firsts(WINDOW)) < LEAST_WINDOWS:
        return
    mean_speed = moments.midpoints(speeds)
    shared = (mean_speed @ moments.covariance)[range(len(angles)), angles + moments.inputs]
    variance, usual = moments.variances(mean_speed), moments.spread[angles + moments.inputs]
    x = log.observations
    is_clipped = np.abs(x[:, [*speeds, *angles]]) >= clipping_limit(reference, x)
    is_free = (
        log.sums(is_clipped[:-1] | is_clipped[1:], WINDOW).reshape(-1, 2, len(angles)).sum(1) == 0
    )
    expected = is_free * log.sums(
        (x[:-1, speeds] + x[1:, speeds]) / 2 * pace * shared / variance, WINDOW
    )
    found = is_free * log.sums(np.diff(x[:, angles], axis=0), WINDOW)
    sizes = np.sqrt([(expected**2).mean(0), (found**2).mean(0)]).clip(1e-30)
    alike, factors = (expected * found).mean(0) / sizes.prod(0), sizes[0] / sizes[1]
    is_judged = (shared > OBEYED * usual * np.sqrt(variance)) & (
        sizes.max(0) > MOVING * WINDOW * usual
    )
    is_rescaled = (alike > RELATED) & (np.abs(np.log(factors)) > np.log(SAME_FACTOR))
    is_off = is_judged & ((alike < UNRELATED) | is_rescaled)
    if not is_judged.any():
        yield unchecked(Subject.JOINTS, "the joints' velocities, since they hardly move.")
    elif not is_off.any():
        yield passed(Subject.JOINTS, "The joints' velocities are the changes of their angles.")
    if not is_off.any():
        return
    factor = float(np.median(factors[is_off]))
    is_all = is_off.sum() > 1 and not (is_judged & ~is_off & (alike > RELATED)).any()
    speeds, angles = (columns if is_all else columns[is_off] for columns in (speeds, angles))
    related = is_off & (alike > RELATED)
    if related.sum() > 0.7 * is_off.sum() and np.ptp(np.log(factors[related])) < np.log(2):
        # The law does not say which of the two has other units, but angles have a limited range.
        motion = float(np.median(x[:, angles].std(0) / reference.spread[angles]))
        for columns, scale, own, other in (
            (speeds, factor, motion, motion * factor),
            (angles, 1 / factor, motion * factor, motion),
        ):
            if (
                USUAL_MOTION[0] < own < USUAL_MOTION[1]
                and not IMPOSSIBLE_MOTION[0] < other < IMPOSSIBLE_MOTION[1]
            ):
                yield reference.rescaled(log, columns, scale)
                return
        what = f"are {about(factor)} times the angles' changes. Check their units, and the rate"
    else:
        what = "are not the changes of their angles. Check the order and the signs of both"
    log.doubtful.update(columns := [*angles, *speeds])
    yield reference.finding(
        "inconsistent", f"The velocities in {reference.text(speeds)} {what}.", columns
    )


def _driven_joints(reference: Reference, log: Log) -> np.ndarray:
    """Gives rows of velocities' columns, angles' columns, and the actions that have their names."""
    actions, pairs = reference.features.actions, joint_pairs(reference).T
    parts = (reference.features.columns[angle].part for _, angle in pairs)
    found = [
        (*pair, actions.index(p))
        for pair, p in zip(pairs, parts, strict=True)
        if p in actions and log.is_sound(pair)
    ]
    return np.array(found, int).reshape(-1, 3).T


def check_motors(reference: Reference, log: Log) -> Results:
    """Finds joints that answer each other's actions. Under load, a sound one may answer none."""
    speeds, angles, motors = _driven_joints(reference, log)
    if len(motors) < 2 or len(firsts := log.firsts()) < LEAST_MOTOR_STEPS:
        return
    x, moments = log.observations, reference.moments
    columns = np.concatenate([speeds, angles, motors + moments.features, speeds + moments.inputs])
    usual = _effects(moments.covariance[np.ix_(columns, columns)])
    rows = (
        x[firsts][:, speeds],
        x[firsts][:, angles],
        log.actions[firsts][:, motors],
        (x[firsts + 1] - x[firsts])[:, speeds],
    )
    effects, joints = _effects(np.cov(np.hstack(rows).T)), np.arange(len(motors))
    if (usual.argmax(1) != joints).any():
        return
    order, crossed = cheapest_assignment(-effects), []
    for joint in joints[order != joints]:
        cycle = [joint]
        while order[cycle[-1]] != joint:
            cycle.append(order[cycle[-1]])
        other = effects[cycle, order[cycle]].mean()
        if other > CLEAR_EFFECT and other > effects[cycle, cycle].mean() + CLEARLY_STRONGER:
            crossed.append(joint)
    if crossed:
        joint_text, action_text = reference.features.text, reference.features.action_text
        texts = [
            f"{joint_text(angles[j])} answers {action_text(motors[order[j]])}" for j in crossed
        ]
        message = f"Sensors and motors have different orders of the joints: {listing(texts)}."
        yield reference.finding("inconsistent", message, [*angles[crossed], *speeds[crossed]])


def _effects(covariance: np.ndarray) -> np.ndarray:
    """Gives the correlation of each joint's acceleration with each action, given the joint's state.

    The covariance is that of velocities, angles, actions and the velocities' changes.
    """
    count, effects = len(covariance) // 4, []
    for joint in range(count):
        given, others = [joint, count + joint], [3 * count + joint, *range(2 * count, 3 * count)]
        shared = covariance[np.ix_(others, given)]
        left = (
            covariance[np.ix_(others, others)]
            - shared @ np.linalg.pinv(covariance[np.ix_(given, given)]) @ shared.T
        )
        effects.append(left[0, 1:] / np.sqrt((left[0, 0] * left.diagonal()[1:]).clip(1e-30)))
    return np.array(effects)


def check_zeros(reference: Reference, log: Log) -> Results:
    """Finds angles that start far from their place of rest, and that the motors leave that far."""
    speeds, angles, motors = _driven_joints(reference, log)
    if len(motors) < 2 or len(log.firsts(FIRST_ROWS)) < 1:
        return
    moments, gains = reference.moments, []
    for speed, angle, motor in zip(speeds, angles, motors + moments.features, strict=True):
        causes = [angle, motor, speed]
        slopes = np.linalg.lstsq(
            moments.covariance[np.ix_(causes, causes)],
            moments.covariance[causes, speed + moments.inputs],
            rcond=None,
        )[0]
        gains.append(-slopes[1] / slopes[0] if slopes[0] < 0 < slopes[1] else np.nan)
    at_rest = reference.mean[angles] - gains * reference.mean[motors + moments.features]
    rows = log.firsts(FIRST_ROWS)[0] + np.arange(FIRST_ROWS)
    offsets = log.observations[rows[0], angles] - at_rest
    later = log.observations[rows + 1][:, angles] - at_rest - gains * log.actions[rows][:, motors]
    is_off = (np.abs(offsets) > FAR_OFF * reference.spread[angles]) & (
        np.abs(np.median(later, 0) - offsets) < 0.4 * np.abs(offsets)
    )
    if is_off.sum() >= max(2, len(angles) / 4):
        columns, offsets = angles[is_off], offsets[is_off]
        log.observations[:, columns] -= offsets
        texts = [
            f"{reference.features.text(i)} by {offset:+.2g}"
            for i, offset in zip(columns, offsets, strict=True)
        ]
        message = f"Angles are off from the start: {listing(texts)}. Subtract the default angles."
        yield reference.changed_units(message, columns, 1.0, offsets)
