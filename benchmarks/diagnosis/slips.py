"""The slips that people make at deployment, and how a report on one is judged."""

import dataclasses

import numpy as np

from benchmarks.diagnosis.walkers import GYRO_SCALE, SPEED_SCALE, Robot, Slip
from torchnorm.report import Report

SHARED_MAPS = [f"{order}, in both" for order in ("joints by depth", "sides swapped", "two joints")]
WHILE_HANGING = [*SHARED_MAPS, "two joints, in sensors", "gyro y flipped", "one motor reversed"]
WHILE_HANGING += ["gravity flipped", "joint_vel unscaled", "default angles", "actions unscaled"]


def slips_of(robot: Robot, random: np.random.Generator) -> dict[str, Slip]:
    """The joints and axes that a slip concerns are drawn."""
    none, count = Slip.none(robot), len(robot.joints)
    terms = "base_ang_vel", "projected_gravity", "joint_pos", "joint_vel", "actions"
    gyro, gravity, angles, speeds, last_actions = map(robot.columns, terms)
    joints, legs = (
        np.stack([angles, speeds]),
        np.arange(count).reshape(-1, 3 if robot.torque else count // 2),
    )
    default, scale = robot.each(robot.default_angles), robot.each(robot.action_scale)

    def slip(**changes: object) -> Slip:
        """A change of an array is the pair of its places and their values."""
        for name in changes.keys() & {"sources", "factors", "offsets", "strengths"}:
            (places, values), changes[name] = changes[name], getattr(none, name).copy()
            changes[name][places] = values
        return dataclasses.replace(none, **changes)

    pair, two = random.choice(count, 2, replace=False), np.arange(count)
    two[pair], one = pair[::-1], random.integers(count)
    orders = {
        "joints by depth": legs.T.ravel(),
        "sides swapped": legs[np.arange(len(legs)) ^ 1].ravel(),
        "two joints": two,
    }
    found = {}
    for name, order in orders.items():
        found[f"{name}, in both"] = slip(sources=(joints, joints[:, order]), driven=order)
        found[f"{name}, in sensors"] = slip(sources=(joints, joints[:, order]))
        found[f"{name}, in motors"] = slip(driven=order)
    found |= {
        "gyro y flipped": slip(factors=(gyro[1], -1)),
        "gyro z flipped": slip(factors=(gyro[2], -1)),
        "gravity flipped": slip(factors=(gravity, -1)),
        "gravity x flipped": slip(factors=(gravity[0], -1)),
        "gyro x and y swapped": slip(sources=(gyro[:2], gyro[1::-1])),
        "one motor reversed": slip(factors=(joints[:, one], -1), strengths=(one, -1)),
        "joint_vel unscaled": slip(factors=(speeds, 1 / SPEED_SCALE)),
        "gyro unscaled": slip(factors=(gyro, 1 / GYRO_SCALE)),
        "gyro in degrees": slip(factors=(gyro, 57.3)),
        "joint_pos in degrees": slip(factors=(angles, 57.3)),
        "gravity in m/s²": slip(factors=(gravity, 9.81)),
        "actions unscaled": slip(strengths=(slice(None), 4)),
        "default angles": slip(offsets=(angles, default)),
        "one encoder's zero": slip(offsets=(angles[one], 0.3)),
        "last action scaled": slip(factors=(last_actions, scale)),
        "last action as target": slip(
            factors=(last_actions, scale), offsets=(last_actions, default)
        ),
        "gyro frozen": slip(held=gyro),
        "encoder stops at 2 s": slip(held=joints[:, one], held_from=100),
        "IMU at 10 Hz": slip(held=[*gyro, *gravity], renewed_every=5),
    }
    others = ["quaternion as xyzw", "gyro in the world's frame"]
    others += ["history reversed", "history by term"] * (robot.frames > 1)
    return found | {name: slip(other=name) for name in others}


def verdict(report: Report, slip: Slip, robot: Robot) -> str:
    """Gives `exact`, `noticed`, `silent`, or `wrong` if any statement is, even beside a true one.

    A factor is right within 1.5 times, and an offset within 0.1 or 35%.
    """
    frame, order = len(slip.sources), slip.history_order(robot)
    size, dead = len(order), set()
    true = {
        "sources": (slip.sources + frame * np.arange(robot.frames)[:, None]).ravel()[order],
        "factors": np.tile(slip.factors, robot.frames),
        "offsets": np.tile(slip.offsets, robot.frames),
        "driven": slip.driven,
        "strengths": slip.strengths,
    }
    blank = vars(Slip.none(robot)) | {"sources": np.arange(size)}
    blank |= {"factors": np.ones(size), "offsets": np.zeros(size)}
    said = {name: blank[name].copy() for name in true}
    for finding in report.findings:
        places = list(finding.features)
        if finding.cause in ("permuted", "permuted_actions"):
            said["sources" if finding.cause == "permuted" else "driven"][places] = finding.sources
        elif finding.cause == "changed_units":
            said["factors"][places], said["offsets"][places] = finding.factors, finding.offsets
        elif finding.cause in ("scaled_actions", "flipped_actions"):
            said["strengths"][places] *= finding.factors
        elif finding.cause == "dead_sensor":
            dead |= {place % frame for place in places}
        elif finding.cause == "different_actions":  # every log is from the file's own policy
            return "wrong"
    is_exact = dead == set(slip.held) and (slip.other or "history").startswith("history")
    for name, values in said.items():
        is_right = values == true[name]
        if name == "offsets":
            is_right = np.abs(values - true[name]) <= np.maximum(0.1, 0.35 * np.abs(true[name]))
        elif name in ("factors", "strengths"):
            is_right = (values / true[name] > 1 / 1.5) & (values / true[name] < 1.5)
        if ((values != blank[name]) & (~is_right | (true[name] == blank[name]))).any():
            return "wrong"
        is_exact &= bool(is_right.all())
    if dead - set(slip.held):
        return "wrong"
    return "silent" if report.ok else "exact" if is_exact else "noticed"
