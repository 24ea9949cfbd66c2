"""Adds up a batch's episodes. Steps stay on the device until `read`, which fetches all at once."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Mapping
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs import source
from torchnorm.envs.simulators import Autoreset
from torchnorm.envs.source import CutEpisode, Episode
from torchnorm.normalizers.alerts import WarnedOnce

STUCK_AFTER = 30  # time-outs in a row; chance would not give as many
MANY_EPISODES = 20
MOST_LOGGED_STEPS = 1000
_NO_FINAL_OBS = (
    "The environment gives no last observation of an episode that times out. PPO uses the value "
    "of the step before, and off-policy algorithms leave that step out."
)


Column = TypeVar("Column", Tensor, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Outcome(Generic[Column]):
    """What happened in one step, with a value for each environment. Flags may be numbers."""

    reward: Column
    played: Column  # not a filler step
    ended: Column
    timed_out: Column
    bad: Column


@dataclasses.dataclass
class _Rewards:
    count: int = 0
    nonzero: int = 0

    def add(self, rewards: np.ndarray) -> None:
        self.count += len(rewards)
        self.nonzero += int(np.count_nonzero(rewards))


class EpisodeLog:
    def __init__(self, num_envs: int) -> None:
        self.skipped_steps = 0
        self.lacks_final_obs = False
        self.assumed: Autoreset | None = None  # a mode that the simulator does not state
        self._after_ends, self._others = _Rewards(), _Rewards()
        self._steps: list[Outcome[Tensor]] = []
        self.has_lost_values: Tensor | None = None  # set in place, by a cast to integers
        self._warned = WarnedOnce()
        self._num_envs = num_envs
        self.start_over()

    def start_over(self, in_mid_episode: np.ndarray | bool = False) -> None:
        """Episodes that are under way already are never reported."""
        self._totals = np.zeros(self._num_envs)
        self._lengths = np.zeros(self._num_envs, np.int64)
        self._is_partial = np.zeros(self._num_envs, bool) | in_mid_episode
        self._timeouts = np.zeros(self._num_envs, np.int64)  # in a row
        self._has_just_ended = np.zeros(self._num_envs, bool)
        self._steps.clear()

    def add(self, outcome: Outcome[Tensor]) -> None:
        self._steps.append(outcome)

    def read(self) -> list[Episode]:
        if not self._steps:
            return []
        on_device = zip(*(vars(step).values() for step in self._steps), strict=True)
        rewards, *flags = (torch.stack(column).cpu().numpy() for column in on_device)
        self._steps.clear()
        episodes = []
        for i, row in enumerate(zip(rewards, *np.array(flags, bool), strict=True)):
            episodes += self._add_up(Outcome(*row), steps_ago=len(rewards) - 1 - i)
        if self.has_lost_values:
            self._warned.warn("cast", source.LOSSY_CAST)
        return episodes

    def _add_up(self, step: Outcome[np.ndarray], steps_ago: int) -> list[Episode]:
        """The episodes that this step ends. What follows a bad value is not counted."""
        if self.assumed is not None:
            self._check_assumed_mode(step)
        self._totals += step.reward * (step.played & ~step.bad)
        self._lengths += step.played & ~step.bad
        self.skipped_steps += int(step.bad.sum())
        is_counting = (self._lengths > 1) | (self._timeouts > 0)  # episodes of one step are fine
        self._timeouts[:] = (self._timeouts + 1) * (step.timed_out & is_counting)
        if self._timeouts.max() >= STUCK_AFTER:
            raise RuntimeError(
                "Every step after a time-out times out too, so the environment does not reset "
                'itself. Say so with metadata = {"autoreset_mode": "Disabled"}, and give it '
                'reset(options={"reset_mask": mask}).'
            )
        if not (is_over := step.ended | step.bad).any():
            return []
        if self.lacks_final_obs and step.timed_out.any():
            self._warned.warn("final", _NO_FINAL_OBS, UserWarning)
        episodes = []
        for env in np.flatnonzero(is_over & ~self._is_partial).tolist():
            kind = CutEpisode if step.bad[env] else Episode
            episodes.append(kind(self._totals.item(env), self._lengths.item(env), env, steps_ago))
        self._totals[step.ended], self._lengths[step.ended] = 0, 0
        self._is_partial[:] = (self._is_partial | step.bad) & ~step.ended
        return episodes

    def _check_assumed_mode(self, step: Outcome[np.ndarray]) -> None:
        """A step that only resets has a reward of 0, and a real step of a dense task has not."""
        first, others = self._after_ends, self._others
        first.add(step.reward[self._has_just_ended])
        others.add(step.reward[~self._has_just_ended])
        self._has_just_ended = step.ended
        if self.assumed is Autoreset.NEXT_STEP and first.nonzero:
            seen, mode = "has a reward, so it does more than reset", Autoreset.SAME_STEP
        elif self.assumed is Autoreset.SAME_STEP and (
            first.count >= MANY_EPISODES
            and not first.nonzero
            and others.nonzero > 0.9 * others.count
        ):
            seen, mode = "never has a reward, as if it only resets", Autoreset.NEXT_STEP
        else:
            return
        self._warned.warn(
            "mode",
            f"The simulator does not say when it resets, and {self.assumed.value} is assumed. But "
            f"the step after an episode's end {seen}. If the assumption is wrong, so are the "
            f'transitions. Say which it is, as in metadata = {{"autoreset_mode": "{mode.value}"}}.',
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "totals": self._totals,
            "lengths": self._lengths,
            "is_partial": self._is_partial,
            "timeouts": self._timeouts,
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self._arrays().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._steps.clear()
        for name, array in self._arrays().items():
            array[:] = state[name].numpy()


class SimulatorLog:
    """A simulator's own figures. They stay on its device until `means` fetches all at once."""

    def __init__(self) -> None:
        self._steps: deque[dict[Any, Any]] = deque(maxlen=MOST_LOGGED_STEPS)

    def add(self, figures: Mapping[Any, Any]) -> None:
        if figures:
            self._steps.append(dict(figures))

    def means(self) -> dict[str, float]:
        """Of the steps since the last call. Whatever is no number is passed over."""
        tensors, on_host = defaultdict(list), defaultdict(list)
        while self._steps:
            for key, value in self._steps.pop().items():
                if isinstance(value, Tensor) and not value.is_complex():
                    tensors[str(key), value.device].append(value.detach().flatten())
                elif _is_real(value):
                    on_host[str(key)].append(np.ravel(value))
        for device in {device for _, device in tensors}:
            joined = {key: torch.cat(part) for (key, at), part in tensors.items() if at == device}
            fetched = torch.cat(list(joined.values())).float().cpu()
            for key, part in zip(joined, fetched.split([*map(len, joined.values())]), strict=True):
                on_host[key].append(part.numpy())
        series = {key: np.concatenate(parts, dtype=float) for key, parts in sorted(on_host.items())}
        return {key: float(np.nanmean(x)) for key, x in series.items() if not np.isnan(x).all()}


def _is_real(value: object) -> bool:
    return isinstance(value, Real | np.ndarray) and np.asarray(value).dtype.kind in "fiub"
