"""`diagnose` on a walking body: the policy's own actions, the laws, and falls."""

import functools
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm

JOINTS = ["left_hip", "left_knee", "right_hip", "right_knee"]
TERMS = {"base_ang_vel": "xyz", "projected_gravity": "xyz"}
TERMS |= dict.fromkeys(["joint_pos", "joint_vel", "actions"], JOINTS)
FRAME = [f"{term}/{part}" for term, parts in TERMS.items() for part in parts]
GYRO, GRAVITY, ANGLES, SPEEDS, ECHOES = np.split(np.arange(len(FRAME)), [3, 6, 10, 14])
SECONDS = 0.02


def walk(steps, seed=0, falls_at=None, pull=0):
    """Gives observations and actions of joints on springs, and of a body that sways."""
    random, rows = np.random.default_rng(seed), []
    pose, spin, (angles, speeds, action) = np.eye(3), np.zeros(3), np.zeros((3, 4))
    for step in range(steps):
        sensors = np.hstack([spin, -pose[2], angles, speeds])
        obs = np.hstack([random.normal(sensors, 0.001), action])
        rows.append((obs, action := 0.7 * action + random.normal(pull, 0.5, 4)))
        aim = [0.9, 0, 0] if falls_at and step > falls_at else [0, 0, 0]
        push = random.normal(0, 8, 3)
        for _ in range(4):
            speeds = speeds + SECONDS / 4 * (
                [200, 300, 250, 350] * (action / 4 - angles) - 20 * speeds
            )
            spin = spin + SECONDS / 4 * (
                push + 40 * (aim - (pose - pose.T)[[2, 0, 1], [1, 2, 0]] / 2) - 6 * spin
            )
            angles = angles + SECONDS / 4 * speeds
            half_turn = np.cross(np.eye(3), SECONDS / 8 * spin)
            pose = pose @ np.linalg.solve(np.eye(3) - half_turn, np.eye(3) + half_turn)
    return [np.array(column) for column in zip(*rows, strict=True)]


def stacked(obs, frames):
    return np.hstack([obs[(np.arange(len(obs)) - age).clip(0)] for age in range(frames)])


@functools.cache
def step_model(frames):
    obs, actions = walk(2500, seed=1)
    obs, model = stacked(obs, frames), torchnorm.StepModel(frames * len(FRAME), 4)
    model.update(obs[:-1], actions[:-1], obs[1:])
    model.seconds_per_step = SECONDS
    return model


def diagnosed(obs, actions, **options):
    frames = obs.shape[1] // len(FRAME)
    older = (name.replace("/", f"[-{age}]/") for age in range(1, frames) for name in FRAME)
    names = {"observations": [*FRAME, *older], "actions": JOINTS}
    return torchnorm.diagnose(
        nn.Identity(), obs, actions=actions, model=step_model(frames), names=names, **options
    )


def causes(report):
    return [(finding.cause, list(finding.features)) for finding in report.findings]


@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("steps,falls_at", [(40, None), (300, None), (300, 30), (300, 150)])
def test_a_sound_robot_raises_no_alarm_even_if_it_falls(seed, steps, falls_at):
    report = diagnosed(*walk(steps, seed, falls_at))
    assert report.ok and "Gravity turns as the gyro says." in report.passed
    assert ("in a fall" in str(report)) == bool(falls_at)


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize(
    "columns,factor",
    [(GYRO, 57.3), (GYRO[1:2], -1), (GRAVITY, 9.81), (GRAVITY, -1), (SPEEDS, 20), (ECHOES, 0.25)],
)
def test_a_law_gives_a_terms_factor_from_a_short_log(columns, factor, frames):
    obs, actions = walk(60)
    obs[:, columns] *= factor
    (finding,) = diagnosed(stacked(obs, frames), actions).findings
    expected = {i + age * len(FRAME) for i in columns for age in range(frames)}
    assert (finding.cause, set(finding.features)) == ("changed_units", expected)
    assert finding.factors == pytest.approx([factor] * len(expected), rel=0.15)
    assert not any(finding.offsets)


def test_a_factor_of_the_last_action_is_named_despite_a_few_bad_rows():
    obs, actions = walk(200)
    obs[:, ECHOES] *= 0.25
    obs[50:53, ECHOES] += 0.02
    (finding,) = diagnosed(obs, actions).findings
    assert finding.factors == pytest.approx([0.25] * 4, rel=0.02)


def test_a_fall_ends_with_its_episode():
    (fallen, tried), (obs, actions) = walk(150, falls_at=30), walk(150, seed=2)
    alone = re.search(r"of \d+ rows in a fall", str(diagnosed(fallen, tried)))[0]
    logs = np.vstack([fallen, obs]), np.vstack([tried, actions])
    assert alone in str(diagnosed(*logs, ended=np.arange(300) == 149))


def test_a_clamped_body_may_rest_but_a_joint_only_at_its_stop():
    obs, actions = walk(60)
    obs[:, GYRO], obs[:, GRAVITY] = 0, [0, 0, -1]
    assert diagnosed(obs, actions).ok
    obs[:, [ANGLES[0], SPEEDS[0]]] = 0
    assert causes(diagnosed(obs, actions)) == [("dead_sensor", [ANGLES[0], SPEEDS[0]])]


@pytest.mark.parametrize("noise", [0.02, 0.05])
def test_a_noisy_direction_of_gravity_is_no_fault_of_the_gyro(noise):
    for seed in range(3):
        obs, actions = walk(90, seed)
        obs[:, GRAVITY] += np.random.default_rng(seed).normal(0, noise, (90, 3))
        assert diagnosed(obs, actions).ok


@pytest.mark.parametrize("pull", [0, 0.5, -0.5])
def test_default_angles_that_were_not_subtracted_are_named(pull):
    obs, actions = walk(60, pull=pull)
    obs[:, ANGLES] += (defaults := [0.8, -1.5, 0.8, -1.5])
    (finding,) = diagnosed(obs, actions).findings
    assert finding.offsets == pytest.approx(defaults, abs=0.05)


def test_a_sensor_that_stops_or_is_slow_is_dead():
    obs, actions = walk(200)
    stopped, slow = obs.copy(), obs.copy()
    stopped[120:, SPEEDS[1]] = obs[120, SPEEDS[1]]
    slow[:, GYRO] = obs[::4, GYRO].repeat(4, 0)
    assert causes(report := diagnosed(stopped, actions)) == [("dead_sensor", [SPEEDS[1]])]
    assert "from row 120 on" in str(report)
    assert causes(diagnosed(slow, actions)) == [("dead_sensor", [*GYRO])]


def test_a_history_in_another_layout_is_named_with_its_repair():
    obs, actions = walk(30)
    right = stacked(obs, 3)
    wrong = np.hstack(np.split(right, 3, axis=1)[::-1])
    (finding,) = diagnosed(wrong, actions).findings
    assert finding.cause == "permuted" and "the oldest first" in finding.message
    assert (wrong[:, finding.features] == right[:, finding.sources]).all()


@pytest.mark.parametrize("per_second", [1, 1000])
def test_times_explain_another_rate_and_missing_rows(per_second):
    obs, actions = walk(400)
    times = np.arange(400) * SECONDS * per_second
    assert not diagnosed(obs[::2], actions[::2]).ok
    report = diagnosed(obs[::2], actions[::2], times=times[::2])
    assert report.ok and "2 times as long" in str(report)
    damaged = np.where(np.arange(400) < 10, np.inf, times)[::2]
    assert "2 times as long" in str(diagnosed(obs[::2], actions[::2], times=damaged))
    kept = np.arange(400) % 50 < 40
    assert "in 312 steps" in str(diagnosed(obs[kept], actions[kept], times=times[kept]))


@pytest.mark.parametrize("as_file", [False, True])
def test_the_policy_is_run_on_the_log(as_file, tmp_path):
    obs = torch.tensor(walk(200)[0], dtype=torch.float32)
    policy, other = (nn.Sequential(torchnorm.ObsNorm(18), nn.Linear(18, 4)) for _ in range(2))
    for module in policy, other:
        module[0].update(obs)
        module.eval().requires_grad_(False)
    source, own = policy, policy(obs)
    if as_file:
        torchnorm.export(policy, source := tmp_path / "policy.onnx", observation_space=18)

    def said(actions):
        report = torchnorm.diagnose(source, obs[: len(actions)], actions=actions)
        return [finding.cause for finding in report.findings], str(report)

    assert "gives the log's actions on 200 rows" in said(own.half())[1]
    for wrong in other(obs), other(obs[:1]), own / 4, policy[1](obs):
        assert said(wrong)[0] == ["different_actions"]
    assert as_file or "without its normalizer" in said(policy[1](obs))[1]
    found, text = said(own + 0.3 * torch.randn_like(own))
    assert not found and "Not checked: the policy's actions" in text


class Held(gym.ObservationWrapper):
    """Renews the last feature only at every so many steps."""

    def __init__(self, every):
        super().__init__(gym.make("Pendulum-v1"))
        self.every = every

    def reset(self, **options):
        self.count = 0
        return super().reset(**options)

    def observation(self, obs):
        self.held = self.held if self.count % self.every else obs[2]
        self.count += 1
        return np.append(obs[:2], self.held)


@pytest.mark.parametrize("every", [3, 1000])
def test_verify_calls_a_slow_or_frozen_sensor_dead(every, tmp_path):
    torchnorm.save(policy := nn.Linear(3, 1), tmp_path / "p.pt", env="Pendulum-v1")
    report = torchnorm.verify(tmp_path / "p.pt", lambda: Held(every), into=policy)
    assert causes(report) == [("dead_sensor", [2])]


def spoiled(values, random):
    """Damages some rows and columns in one of the ways in which logs are damaged."""
    rows = (
        slice(*sorted(random.integers(len(values) + 1, size=2))) if random.random() < 0.6 else ...
    )
    part, columns = values[rows], random.random(values.shape[1]) < random.choice([0.1, 0.5, 1])
    chosen = part[:, columns]
    part[:, columns] = [
        lambda: random.choice([0, 1, np.nan, np.inf, 1e19, 1e-300, 1e300]),
        lambda: chosen * random.choice([-1, 1e-9, 1e9, 57.3]),
        lambda: chosen.round(random.integers(3)),
        lambda: random.permutation(chosen, random.integers(2)),
        lambda: chosen[np.arange(len(chosen)) // 3 * 3],
    ][random.integers(5)]()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("logs", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_any_damaged_log_gets_a_report_with_finite_repairs(logs):
    whole = walk(150, seed=2)
    for seed in range(logs):
        random = np.random.default_rng(seed)
        obs, actions = (x[: [1, 2, 3, 25, 60, 150, 150][seed % 7]].copy() for x in whole)
        obs, times = stacked(obs, random.choice([1, 3])), SECONDS * np.arange(len(obs))[:, None]
        for _ in range(random.integers(1, 4)):
            with np.errstate(all="ignore"):
                spoiled([obs, obs, actions, times][random.integers(4)], random)
        ended = random.random(len(obs)) < random.choice([0, 0, 0.05, 1])
        report = diagnosed(obs, actions, ended=ended, times=times[:, 0] if seed % 2 else None)
        for found in (*report.findings, *report.leads):
            assert np.isfinite([*found.factors, *found.offsets]).all(), (seed, found)
            assert "nan" not in found.message.split(), (seed, found)
        assert np.isfinite(np.hstack([obs, actions])).all() or not report.ok, seed
