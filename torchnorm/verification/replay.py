"""Plays a trace again, and tells a difference from rounding."""

import dataclasses

import numpy as np
import torch

from torchnorm.envs.episodes import EpisodeSource
from torchnorm.info.probe import NO_RESET, Trace
from torchnorm.spaces import Spec, pick

# Errors are shares of a feature's largest value.
TOLERANCE = 1e-4
# Another processor leaves errors in this band for some steps, until a contact blows them up.
# A changed constant passes the band at once, or climbs through it within two steps.
LEAST_ROUNDING, MOST_ROUNDING = 1e-10, 3e-5
STEPS_OF_ROUNDING = 3
JUMP = 100


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """A trace's rows as plain numbers. They are NaN once an episode has ended too early."""

    observations: np.ndarray  # (rows, features of all entries)
    rewards: np.ndarray
    ended: np.ndarray
    steps: np.ndarray  # since the last reset
    terminated: np.ndarray | None

    @staticmethod
    def of(trace: Trace) -> "Trajectory":
        flat = [entry.double().reshape(len(trace), -1) for entry in trace.observations]
        rows = np.arange(len(trace))
        last_reset = np.maximum.accumulate(np.where(trace.seeds.numpy() == NO_RESET, 0, rows))
        rewards, ended = trace.rewards.double().numpy(), trace.ended.bool().numpy()
        terminated = None if trace.terminated is None else trace.terminated.bool().numpy()
        return Trajectory(torch.cat(flat, 1).numpy(), rewards, ended, rows - last_reset, terminated)

    def episodes(self) -> list[np.ndarray]:
        return np.split(np.arange(len(self.steps)), np.flatnonzero(self.steps == 0)[1:])


def replay(trace: Trace, env: object, obs_spec: Spec, action_spec: Spec) -> Trajectory:
    """Gives the environment the trace's seeds and actions."""
    recorded = Trajectory.of(trace)
    observations = np.full_like(recorded.observations, np.nan)
    rewards, ended = np.full(len(trace), np.nan), np.ones(len(trace), bool)
    terminated = np.zeros(len(trace), bool)
    for first, *later in recorded.episodes():
        source, row = EpisodeSource(env, obs_spec, action_spec, [int(trace.seeds[first])]), first
        try:
            source.observation()
            observations[row], rewards[row], ended[row] = _flat(source.batch, obs_spec), 0, False
            for row in later:
                step = source.step(trace.actions[row][None].clone())
                observations[row], rewards[row] = _flat(step.next_obs, obs_spec), step.reward.item()
                # A reward of NaN cuts the replay off, but is not the environment's own ending.
                ended[row] = step.ended.item() if step.valid else recorded.ended[row]
                terminated[row] = step.terminated.item()
                if step.ended:
                    break
        except Exception as error:
            raise RuntimeError(
                f"The environment failed at step {row - first} of the probe's replay, where it had "
                f"worked when the probe was made. {type(error).__name__}: {error}"
            ) from error
    return Trajectory(observations, rewards, ended, recorded.steps, terminated)


def _flat(batch: object, spec: Spec) -> np.ndarray:
    entries = []
    for path, leaf in spec.leaves():
        values = pick(batch, path).double().numpy()
        is_float = np.dtype(leaf.dtype).kind == "f"  # those were rounded when they were recorded
        entries.append((values.astype(leaf.dtype) if is_float else values).ravel())
    return np.concatenate(entries, dtype=float)


def scale_of(values: np.ndarray) -> np.ndarray:
    """Each column's size. One that is nearly 0 has the rounding of the others."""
    largest = np.abs(np.where(np.isfinite(values), values, 0)).max(0)
    return np.asarray(largest + 0.01 * np.clip(np.max(largest), 1e-30, 1))


def errors(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        distance = np.abs(expected - found) / scale_of(expected)
    is_same = (expected == found) | (np.isnan(expected) & np.isnan(found))
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How far two plays of one episode go together."""

    rows: np.ndarray  # up to the first that differs
    difference: int | None  # that row, unless there is none or rounding explains it


def agreements(expected: Trajectory, found: Trajectory) -> list[Agreement]:
    worst = errors(expected.observations, found.observations).max(1)
    worst[expected.ended != found.ended] = np.inf
    is_rounded = (worst > LEAST_ROUNDING) & (worst <= MOST_ROUNDING)
    episodes: list[Agreement] = []
    for rows in expected.episodes():
        if not (differing := rows[worst[rows] > TOLERANCE]).size:
            episodes.append(Agreement(rows, None))
            continue
        row = int(differing[0])
        before = rows[rows < row]
        has_lingered = is_rounded[before].sum() >= STEPS_OF_ROUNDING
        has_jumped = len(before) > 1 and is_rounded[row - 1] and worst[row] > JUMP * worst[row - 1]
        # Rounding in one episode can change the order of Box2D's contacts in the next.
        is_inherited = (
            is_rounded[: rows[0]].sum() >= STEPS_OF_ROUNDING
            and len(before) > 0
            and worst[row] > JUMP * MOST_ROUNDING
        )
        episodes.append(
            Agreement(before, None if has_lingered or has_jumped or is_inherited else row)
        )
    return episodes


def agree(expected: Trajectory, found: Trajectory) -> bool:
    return all(episode.difference is None for episode in agreements(expected, found))
