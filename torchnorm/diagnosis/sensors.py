"""Finds sensors that are stuck or slow, and features that are far outside their range."""

import numpy as np

from torchnorm.diagnosis.reference import Log, Reference, Results, about
from torchnorm.report import Diagnosis, Subject, passed, unchecked

GYRO = "base_ang_vel", "imu_ang_vel"
JOINT_POS, JOINT_VEL = ("joint_pos", "joint_pos_rel"), ("joint_vel", "joint_vel_rel")
GRAVITY = ("projected_gravity",)
LEAST_STEPS = 20
MOVING = 0.15  # the share of the reference's changes from which the rest of a robot is moving
LEAST_EXPLAINED = 0.3  # of a feature's change, for its standing still to be a fault
LEAST_CHANGES, MOSTLY = 6, 0.85  # a slow sensor changes so often, and so often only for one step
FAR_OUTSIDE, FIRST_ROWS = 8.0, 10  # the first in spreads
AT_A_LIMIT = 2.5  # spreads from its mean, where a joint may rest against its stop


def check_sensors(reference: Reference, log: Log) -> Results:
    """A sensor's noise, or its robot's motion, must change its value."""
    columns = np.array([i for i in reference.measured if i not in log.doubtful], int)
    if not columns.size or len(firsts := log.firsts()) < LEAST_STEPS:
        return
    x, moments = log.observations, reference.moments
    changes = np.abs(x[firsts + 1][:, columns] - x[firsts][:, columns])
    repeats, sizes = changes == 0, changes / moments.spread[columns + moments.inputs].clip(1e-30)
    named = np.concatenate(
        [reference.term(*names) for names in (GYRO, GRAVITY, JOINT_POS, JOINT_VEL)]
    )
    is_sensor = np.isin(columns, named)
    is_command = np.array(["command" in reference.features.columns[i].term for i in columns])
    # An unknown feature, such as a contact force, may rest unless what does move would move it.
    actions = np.flatnonzero(reference.moves[moments.features :]) + moments.features
    _, explained = moments.regression(np.append(columns[~repeats.all(0)], actions), columns)
    follows_others = ~is_command & (explained > LEAST_EXPLAINED) & repeats.all(0)

    faults: dict[str, list[int]] = {}
    for i in np.flatnonzero(is_sensor | follows_others):
        changed = np.flatnonzero(~repeats[:, i])
        since = changed[-1] + 1 if changed.size else 0
        if len(changed) >= LEAST_CHANGES and (np.diff(changed) > 1).mean() > MOSTLY:
            if np.median(sizes[changed, i]) > 2 * sizes[changed, i].min():  # not an encoder's ticks
                faults.setdefault("Renewed only every few steps", []).append(columns[i])
        elif len(firsts) - since >= LEAST_STEPS:
            others = sizes[since:, ~repeats[since:].all(0) & ~is_command].mean(0)
            is_moving = others.size and np.quantile(others, 0.75) > MOVING
            is_clipped = abs(x[firsts[-1], columns[i]]) >= clipping_limit(reference, x)
            if is_moving and not (
                is_clipped or _may_rest(reference, x[firsts[since:]], columns[i])
            ):
                when = f" from row {firsts[since]} on" if since else ""
                faults.setdefault(f"Stuck at one value{when}", []).append(columns[i])
    for what, dead in faults.items():
        log.doubtful.update(dead)
        yield reference.finding(
            "dead_sensor", f"{what}: {reference.text(dead)}. Check the sensor.", dead
        )
    idle = [i for i in columns[repeats.all(0) & ~is_command] if i not in log.doubtful]
    if idle:
        yield unchecked(Subject.LAWS, f"{reference.text(idle)}, which the log has at one value.")
    elif is_sensor.any() and not faults:
        yield passed(Subject.LAWS, "No sensor is stuck or slow.")


def clipping_limit(reference: Reference, x: np.ndarray) -> float:
    """Gives the largest size in the log, if that is often reached and far from any usual value."""
    sizes, usual = np.abs(x), np.abs(reference.mean) + FAR_OUTSIDE * reference.spread
    largest = sizes.max()
    return float(largest) if largest > usual.max() and (sizes == largest).sum() > 2 else np.inf


def _may_rest(reference: Reference, x: np.ndarray, column: int) -> bool:
    """A body may be clamped, and a joint may lie against its stop, with a speed of exactly 0."""
    body = reference.term(*GYRO), reference.term(*GRAVITY)
    for speeds, places in (body, *joint_pairs(reference).T[:, :, None]):
        if speeds.size and column in (*speeds, *places):
            distances = np.abs(x[0, places] - reference.mean[places])
            is_held = len(speeds) > 1 or (distances > AT_A_LIMIT * reference.spread[places]).all()
            is_slow = np.abs(x[:, speeds]).mean() < MOVING * reference.spread[speeds].mean()
            return bool(is_held and is_slow and not np.ptp(x[:, places], axis=0).any())
    return False


def joint_pairs(reference: Reference) -> np.ndarray:
    """Gives a row with the columns of the joints' velocities, and one with their angles'."""
    columns = reference.features.columns
    speeds, angles = (
        {columns[i].part: i for i in reference.term(*names) if reference.moves[i]}
        for names in (JOINT_VEL, JOINT_POS)
    )
    pairs = [(speeds[part], i) for part, i in angles.items() if part in speeds]
    return np.array(pairs, int).reshape(-1, 2).T


def check_ranges(reference: Reference, x: np.ndarray) -> Diagnosis:
    """Gives leads in place of findings if the reference is too short to show all of the range."""
    far = Diagnosis._of(*_far_terms(reference, x))
    if far.ok or reference.knows_the_range:
        return far
    reason = (
        f"the ranges, since the log lies outside the step model's {reference.moments.steps} steps."
    )
    return Diagnosis((), (unchecked(Subject.DISTRIBUTIONS, reason),), leads=far.findings)


def _far_terms(reference: Reference, x: np.ndarray) -> Results:
    """Finds terms that are far outside the reference's range, in the first rows and in most."""
    for columns in reference.terms():
        distances = np.linalg.norm(x[:, columns] - reference.mean[columns], axis=1)
        distances /= np.linalg.norm(reference.spread[columns])
        if (distance := min(np.median(distances), distances[:FIRST_ROWS].mean())) > FAR_OUTSIDE:
            message = (
                f"Far outside training's range, by {about(distance)} standard deviations: "
                f"{reference.text(columns)}. Check its units and its zero."
            )
            yield reference.finding("out_of_range", message, columns)
