"""One environment that plays an episode for each of some seeds, without casting observations."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.serial import step_single
from torchnorm.envs.source import CutEpisode, Episode, Transition, action_array, require_shape
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.spaces import Spec, assemble, entry_text, pick


class EpisodeSource:
    """A `Playable` source. An episode is cut off at an action or a reward that is not finite.

    Transitions hold copies of the entries in `obs_spec`. Without one, they hold only their
    flags, so that any kind of observation and action can pass.
    """

    has_seeds, num_envs = True, 1

    def __init__(
        self, env: Any, obs_spec: Spec | None, action_spec: Spec, seeds: Iterable[int]
    ) -> None:
        self._env, self._seeds = env, iter(seeds)
        self._obs_spec, self._action_spec = obs_spec, action_spec
        self._flags = torch.tensor([[False], [True]], device="cpu").unbind()
        self._nothing = torch.empty(1, 0, device="cpu")
        self._finished: list[Episode] = []
        self._needs_reset = True
        self.batch: object = None  # a copy of the latest observation, as a batch of one

    def observation(self) -> list[object]:
        if self._needs_reset:
            self._seed, self._total, self._length = next(self._seeds), 0.0, 0
            self._see(self._env.reset(seed=self._seed)[0])
            self._needs_reset = False
        return [self._obs]

    def _see(self, obs: object) -> None:
        """Keeps an observation, and a copy as a batch, since environments reuse their arrays."""
        self._obs, entries = obs, []
        for path, leaf in self._obs_spec.leaves() if self._obs_spec else ():
            entries.append(entry := as_tensor(pick(obs, path), CPU).detach()[None].clone())
            require_shape(entry_text(path), entry.shape[1:], leaf.shape)
        self.batch = self._obs_spec and assemble(self._obs_spec, iter(entries))

    def starts(self) -> Tensor | None:
        return None if self._length else self._flags[True].clone()

    def seed_of(self, step: Transition) -> int:
        return self._seed

    def step(self, action: Tensor | list[object], *, is_sound: object = True) -> Transition:
        (own,) = action_array(action, self._action_spec) if isinstance(action, Tensor) else action
        before, reward, terminated, ended = self.batch, 0.0, False, False
        taken = as_tensor(own, CPU)[None].clone() if self._obs_spec else self._nothing
        if is_sound:
            obs, reward, terminated, ended, _ = step_single(self._env, own)
            self._see(obs)
        if is_valid := bool(is_sound) and math.isfinite(reward):
            self._total, self._length = self._total + reward, self._length + 1
        self._needs_reset = ended or not is_valid
        if self._needs_reset:
            kind = Episode if is_valid else CutEpisode
            self._finished.append(kind(self._total, self._length, 0, 0))
        rewards = torch.from_numpy(np.array([reward])) if self._obs_spec else self._nothing
        flags = self._flags[terminated], self._flags[self._needs_reset], self._flags[is_valid]
        return Transition(before, taken, rewards, self.batch, *flags)

    def finished_episodes(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished
