"""Checks that an environment does what a probe recorded, given the same seeds and actions."""

import dataclasses
import pickle
import random

import numpy as np
import torch

from torchnorm.envs.making import MakeEnv, new_or_same_env
from torchnorm.info.probe import Trace
from torchnorm.policy.base import Policy
from torchnorm.report import Finding, Report, Subject, passed, unchecked
from torchnorm.spaces import pick
from torchnorm.verification.column_changes import (
    already_normalized,
    are_about,
    explain_columns,
    is_normalized_as_it_runs,
)
from torchnorm.verification.replay import (
    TOLERANCE,
    Agreement,
    Trajectory,
    agree,
    agreements,
    errors,
    replay,
)

# Box2D's order of contacts depends on earlier episodes, and may take some plays to come round.
FURTHER_PLAYS = 3
HORIZONS = (64, 16, 4)  # where rounding has grown, only an episode's first steps can be compared


def check_environment(
    trace: Trace, policy: Policy, env: object, recipe: MakeEnv | str | None
) -> Report | None:
    """None if the environment does not repeat itself. `recipe` makes another like `env`."""

    def replay_in(env: object) -> Trajectory:
        return replay(trace, env, policy.info.obs_spec, policy.info.action_spec)

    generators, comparison, first = _global_generators(), _Comparison(trace, policy), replay_in(env)
    shares_randomness = _global_generators() != generators
    if (report := comparison.match(first)) and report.ok:
        return report
    if finding := comparison.normalization(first):  # a running normalizer never repeats itself
        return Report((finding,))
    with new_or_same_env(recipe, env) as second_env:
        replays = [first, second := replay_in(second_env)]
        repeats = agree(first, second)
        if _share_their_first_observation(replays) and not comparison.explain(first):
            replays += [replay_in(second_env) for _ in range(FURTHER_PLAYS)]
    if not _share_their_first_observation(replays):
        return None  # not even its reset follows from the seed
    rewards_repeat = errors(first.rewards, second.rewards).max() <= TOLERANCE
    for one in replays:
        if report := comparison.match(one, with_rewards=rewards_repeat):
            return report
    for one in replays:  # a few steps of a random environment could fit by chance
        if findings := comparison.explain(one, HORIZONS if repeats else HORIZONS[:1]):
            return Report(findings)
    # Others have drawn from such a generator during the recording, such as further environments.
    return None if shares_randomness else comparison.dynamics(replays)


def _global_generators() -> tuple[object, ...]:
    numpys = pickle.dumps(np.random.get_state())
    return random.getstate(), numpys, torch.get_rng_state().numpy().tobytes()


def _share_their_first_observation(replays: list[Trajectory]) -> bool:
    starts = (errors(replays[0].observations, replayed.observations)[0] for replayed in replays)
    return all(start.max() <= TOLERANCE for start in starts)


class _Comparison:
    """Compares replays with the recorded steps."""

    def __init__(self, trace: Trace, policy: Policy) -> None:
        self.recorded, self._trace, self._policy = Trajectory.of(trace), trace, policy
        self._features = policy.info.features

    def match(self, replayed: Trajectory, with_rewards: bool = True) -> Report | None:
        """None if the observations differ."""
        episodes = agreements(self.recorded, replayed)
        if any(episode.difference is not None for episode in episodes):
            return None
        rows = np.concatenate([episode.rows for episode in episodes])
        if len(rows) < len(replayed.steps) and (findings := self.explain(replayed, HORIZONS[:1])):
            return Report(findings)  # a feature that starts near 0 looks like rounding at first
        if with_rewards and (row := self._first_other_reward(replayed, rows)) is not None:
            then, now, step = (
                self.recorded.rewards[row],
                replayed.rewards[row],
                int(replayed.steps[row]),
            )
            message = (
                f"The observations are as recorded, but step {step} gives the reward {now:.6g}, "
                f"not {then:.6g}. The policy acts as before, and its returns are not comparable."
            )
            return Report((Finding("different_rewards", message, step=step),))
        if (finding := self._other_ending(replayed, rows)) is not None:
            return Report((finding,))
        gaps = []
        if left_out := len(replayed.steps) - len(rows):
            gaps.append(
                f"{left_out} of the {len(self._trace)} recorded steps. They differ after a start "
                "that looks like rounding, which can also hide a change."
            )
        if not with_rewards:
            gaps.append("The rewards, which do not repeat themselves from a seed.")
        if self.recorded.terminated is None and self.recorded.ended.any():
            gaps.append("Whether episodes terminate or time out, which this file lacks.")
        text = (
            f"The environment gives {'' if left_out else 'the '}{len(rows)} recorded observations."
        )
        skipped = (unchecked(Subject.PART_OF_REPLAY, gap) for gap in gaps)
        return Report._of(passed(Subject.REPLAY, text), *skipped)

    def _other_ending(self, replayed: Trajectory, rows: np.ndarray) -> Finding | None:
        then, now = self.recorded.terminated, replayed.terminated
        if then is None or now is None or not (differing := rows[(then != now)[rows]]).size:
            return None
        step, ways = int(replayed.steps[differing[0]]), ("is truncated", "terminates")
        was_terminal = bool(then[differing[0]])
        message = (
            f"At step {step} the episode {ways[not was_terminal]}, where in the recording it "
            f"{ways[was_terminal]}. The policy acts as before, but would train on other values."
        )
        return Finding("different_dynamics", message, step=step)

    def _first_other_reward(self, replayed: Trajectory, rows: np.ndarray) -> int | None:
        # A reward may be a small difference of large numbers, which magnifies their rounding.
        sizes = np.abs(recorded := self.recorded.rewards)
        usual = np.median(sizes[sizes > 0]) if sizes.any() else 0
        differs = ~(np.abs(replayed.rewards - recorded) <= 30 * TOLERANCE * (sizes + usual))[rows]
        return int(rows[differs.argmax()]) if differs.any() else None

    def normalization(self, replayed: Trajectory) -> Finding | None:
        rows = np.isfinite(replayed.observations).all(1)
        recorded, found = self.recorded.observations[rows], replayed.observations[rows]
        if not rows.any():
            return None
        if is_normalized_as_it_runs(recorded, found):
            return already_normalized("its observations are running z-scores")
        if (scores := self._normalized_by_the_policy()) is not None:
            moved = errors(recorded, scores[rows]) > TOLERANCE
            if moved.any() and are_about(scores[rows][moved], found[moved], recorded[moved]):
                return already_normalized("it applies the policy's own statistics")
        return None

    def _normalized_by_the_policy(self) -> np.ndarray | None:
        spec, by_path = self._policy.info.obs_spec, self._policy.entry_norms()
        batch, entries = self._trace.batch(spec), []
        for path, leaf in spec.leaves():
            values, norm = pick(batch, path).double(), by_path.get(path)
            if norm is not None and norm._sample().shape == leaf.shape:
                values = norm(values).cpu()
            entries.append(values.reshape(len(values), -1))
        return torch.cat(entries, 1).numpy() if by_path else None

    def explain(
        self, replayed: Trajectory, horizons: tuple[int, ...] = HORIZONS
    ) -> tuple[Finding, ...]:
        differs = errors(self.recorded.observations, replayed.observations).max(1) > TOLERANCE
        differs_from_the_start = differs[replayed.steps <= 1].any()
        for horizon in horizons if differs_from_the_start else horizons[:1]:
            rows = np.flatnonzero(replayed.steps <= horizon)
            # Under another gravity, a falling body's height is the recorded one in other units.
            starts_alike = not differs[replayed.steps == 0].any()
            if starts_alike and self._first_other_reward(replayed, rows) is not None:
                continue
            recorded, found = self.recorded.observations[rows], replayed.observations[rows]
            if findings := explain_columns(recorded, found, self._features):
                return findings
        return ()

    def dynamics(self, replays: list[Trajectory]) -> Report | None:
        """None if a difference may be the environment's own variation."""
        tries = zip(*(agreements(self.recorded, replayed) for replayed in replays), strict=True)
        rows = [row for row in map(_latest_difference, tries) if row is not None]
        row = min(rows, key=lambda row: self.recorded.steps[row], default=None)
        if row is None:
            return None
        # The less the replays agree with each other, the sooner a difference must show.
        agreeing = [agree(replays[0], replayed) for replayed in replays[1:]]
        if not (all(agreeing) or (agreeing[0] and self.recorded.steps[row] <= 1) or row == 0):
            return None
        step, replayed = int(self.recorded.steps[row]), replays[0]
        worst = errors(self.recorded.observations, replayed.observations)[row]
        columns = np.flatnonzero(worst > TOLERANCE).tolist()
        if columns:
            column = int(worst.argmax())
            then, now = self.recorded.observations[row, column], replayed.observations[row, column]
            what = (
                f"the environment differs in {self._features.listed(columns)}: "
                f"{self._features.text(column)} is {now:.6g}, not {then:.6g}"
            )
        else:
            what = (
                f"the episode {'ends, where it went on' if replayed.ended[row] else 'does not end'}"
            )
        when = f"At step {step}" if step else "Right after the reset"
        message = (
            f"{when}, with the same seed and actions, {what}. Check its version, its arguments, "
            "and wrappers such as a frame skip."
        )
        finding = self._features.finding("different_dynamics", message, columns)
        return Report((dataclasses.replace(finding, step=step),))


def _latest_difference(tries: tuple[Agreement, ...]) -> int | None:
    rows = [episode.difference for episode in tries if episode.difference is not None]
    return max(rows) if len(rows) == len(tries) else None
