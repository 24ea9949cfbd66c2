"""Takes a log in time order through the laws, the dynamics and the ranges, most certain first."""

import dataclasses

import numpy as np

from torchnorm.diagnosis import body, copies, joints, sensors
from torchnorm.diagnosis.dynamics import check_dynamics
from torchnorm.diagnosis.reference import Log, Reference
from torchnorm.normalizers.state import MAX_ABS
from torchnorm.report import Diagnosis, Finding, Status, Subject, unchecked

MOST_REPEATS = 0.3  # the share of steps in which nothing changes
SAME_RATE, GAP = 1.25, 1.6  # ratios of steps' lengths


def check_steps(
    reference: Reference, log: Log, times: np.ndarray | None, trusts_actions: bool
) -> tuple[Diagnosis, np.ndarray]:
    """Also gives the flags of the rows that belong to a fall."""
    report, none = _leave_out_bad_rows(reference, log), np.zeros(len(log.ended), bool)
    pace = None if times is None else _pace(reference, log, times)
    firsts, x = log.firsts(), log.observations
    if firsts.size and (x[firsts] == x[firsts + 1]).all(1).mean() > MOST_REPEATS:
        reason = (
            "the steps, since rows repeat: the robot stands still, or the rate is above training's."
        )
        report += Diagnosis._of(unchecked(Subject.DYNAMICS, reason))
        return report + sensors.check_ranges(reference, x), none
    is_same_rate = pace is None or 1 / SAME_RATE < pace < SAME_RATE
    if is_same_rate:
        report += Diagnosis._of(*copies.check_history(reference, log))
        report += Diagnosis._of(*copies.check_last_actions(reference, log, trusts_actions))
    report += Diagnosis._of(*sensors.check_sensors(reference, log))
    report += Diagnosis._of(*joints.check_velocities(reference, log, pace or 1))
    knows_rate = pace is not None or any(
        c.subject is Subject.JOINTS and c.status is Status.PASSED for c in report.checks
    )
    report += Diagnosis._of(*body.check_body(reference, log, pace or 1, knows_rate))
    if (is_down := body.fallen_rows(reference, log)).any():
        reason = f"the dynamics of {is_down.sum()} rows in a fall, from row {is_down.argmax()} on."
        report += Diagnosis._of(unchecked(Subject.DYNAMICS, reason))
    if not is_same_rate:
        reason = f"the actions' effect, since steps take {pace:.2g} times as long as in training."
        report += Diagnosis._of(unchecked(Subject.DYNAMICS, reason))
    elif not log.doubtful:
        report += Diagnosis._of(*joints.check_zeros(reference, log))
        report = _with_dynamics(report, reference, log, firsts[~is_down[firsts + 1]])
    if all(finding.cause == "different_dynamics" for finding in report.findings):
        upright = x[:1] if is_down.all() else x[~is_down]
        far = sensors.check_ranges(reference, upright)
        report = report + far if far.ok else far + dataclasses.replace(report, findings=())
    return report, is_down


def _leave_out_bad_rows(reference: Reference, log: Log) -> Diagnosis:
    is_bad, steps = log.bad_rows(), len(log.firsts())
    log.observations[is_bad], log.actions[is_bad] = reference.mean[: reference.moments.features], 0
    log.ended[:] |= is_bad | np.append(is_bad[1:], False)
    reason = f"{steps - len(log.firsts())} steps with NaN or infinity, which are left out."
    return Diagnosis._of(*[unchecked(Subject.DYNAMICS, reason)] * bool(is_bad.any()))


def _pace(reference: Reference, log: Log, times: np.ndarray) -> float | None:
    """Gives the length of a step, in the reference's, and breaks the log where rows are missing."""
    lengths = np.diff(np.where(np.abs(times) <= MAX_ABS, times, np.nan))
    if not (lengths > 0).any() or not (usual := float(np.nanmedian(lengths))) > 0:
        return None
    log.ended[:-1] |= (lengths > GAP * usual) | (lengths < 0)
    if reference.seconds_per_step is None or usual == 1:  # which only counts the rows
        return None
    ratio = usual / reference.seconds_per_step
    return float(ratio / 1000 ** max(round(np.log10(ratio) / 3), 0))  # it may count in ms, us or ns


def _with_dynamics(
    laws: Diagnosis, reference: Reference, log: Log, firsts: np.ndarray
) -> Diagnosis:
    """A confirmed repair explains a broken law. A known slip explains a bad fit."""
    dynamics = check_dynamics(reference, log, firsts)
    if repairs := [found for found in dynamics.findings if found.cause != "different_dynamics"]:
        kept = (found for found in laws.findings if not _is_explained(found, repairs))
        return dataclasses.replace(laws, findings=(*kept,)) + dynamics
    laws += Diagnosis._of(*joints.check_motors(reference, log))
    return laws + (dynamics if laws.ok else dataclasses.replace(dynamics, findings=()))


def _is_explained(finding: Finding, repairs: list[Finding]) -> bool:
    of_features = (one for one in repairs if not one.cause.endswith("actions"))
    is_near = any(
        one.key == finding.key and set(one.features) & set(finding.features) for one in of_features
    )
    return finding.cause == "inconsistent" and is_near
