"""What a trainer counts: its steps, its evaluations, its recent episodes and its learning curve."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from torchnorm.envs.source import CutEpisode, Episode

RECENT_EPISODES = 100
CURVE_RESOLUTION = 200  # a new point of the curve comes after a 200th more steps, at the earliest


class Counters:
    def __init__(self) -> None:
        self.steps = 0
        self.evaluations: list[tuple[int, float]] = []
        self.goal = 0  # the step at which the last `learn` was to end
        self._curve: list[tuple[int, float]] = []  # steps, and the mean return then
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        self._cuts: deque[bool] = deque(maxlen=RECENT_EPISODES)  # of all that have ended

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self._returns or [math.nan])

    def add(self, episode: Episode) -> None:
        self._cuts.append(is_cut := isinstance(episode, CutEpisode))
        if not is_cut:
            self._returns.append(episode.total_reward)
            self._lengths.append(episode.length)

    def extend_curve(self) -> None:
        steps, last = self.steps, self._curve[-1][0] if self._curve else 0
        if self._returns and steps - last > steps // CURVE_RESOLUTION:
            self._curve.append((steps, self.mean_return))

    def metrics(self) -> dict[str, float]:
        return {
            "charts/mean_return": self.mean_return,
            "charts/mean_length": statistics.fmean(self._lengths or [math.nan]),
            "charts/cut_share": statistics.fmean(self._cuts or [0]),
        }

    def shared_state(self) -> dict[str, object]:
        """Gives what a file holds once for all ranks."""
        return {
            "steps": self.steps,
            "goal": min(self.goal, self.steps),
            "curve": self._curve,
            "evaluations": self.evaluations,
        }

    def own_state(self) -> dict[str, object]:
        """Gives what a file holds for each rank."""
        return {
            "recent_returns": list(self._returns),
            "recent_lengths": list(self._lengths),
            "recent_cuts": list(self._cuts),
        }

    def load_state(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        self.steps, self.evaluations = shared["steps"], list(shared["evaluations"])
        self.goal, self._curve = shared["goal"], list(shared.get("curve", ()))
        self._returns.extend(own["recent_returns"])
        self._lengths.extend(own["recent_lengths"])
        self._cuts.extend(own.get("recent_cuts", ()))
