"""The one loop in which a policy plays: to be evaluated, recorded, replayed or sampled."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchnorm.envs.batch import BatchSource
from torchnorm.envs.serial import step_single
from torchnorm.envs.simulators import Autoreset, Simulator, simulator_of
from torchnorm.envs.source import CutEpisode, Episode, require_shape, seed_for
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.spaces import Spec, assemble, entry_text, pick


class Player(Protocol):
    """What chooses the actions. `Performance` is one."""

    obs_spec: Spec
    action_spec: Spec
    device: torch.device

    def start_episodes(self, starting: Tensor) -> None:
        """`starting` has a flag for each environment."""

    def act(self, obs: Any) -> tuple[Any, bool]:
        """For a single environment: the action, and whether it is free of NaN and infinity."""

    def act_on_batch(self, obs: Any) -> tuple[Tensor, Tensor]:
        """The same for a batch, with a row for each environment."""


class Moment(NamedTuple):
    """What a reset or a step has led to. `reward` and `ended` are the first environment's."""

    obs: Any
    is_batch: bool
    seed: int | None = None  # with which a single environment has just been reset
    action: Any = None  # None after a reset
    reward: float = 0.0
    ended: bool = False
    episodes: Sequence[Episode] = ()  # all that this step has ended
    terminated: bool = False
    breaks: Tensor | None = None  # for a batch: where the step is no part of a running episode

    def entries(self, spec: Spec, rows: int | None = 1) -> list[Tensor]:
        """Copies of the first environments' observations, in the order of the space's leaves."""
        copies = []
        for path, leaf in spec.leaves():
            values = as_tensor(pick(self.obs, path), CPU).detach()
            values = values[:rows] if self.is_batch else values[None]
            require_shape(entry_text(path), values.shape[1:], leaf.shape)
            copies.append(values.clone())
        return copies


def play(env: Any, player: Player, seeds: Iterable[int]) -> Iterator[Moment]:
    """A single environment plays an episode for each seed. A batch takes the first, and goes on.

    An episode is cut off at the first action or reward that is NaN or infinite. Observations reach
    the player as they are.
    """
    simulator = simulator_of(env)
    stage = _Batch(simulator, player, seeds) if simulator else _Single(env, player, seeds)
    while True:
        if stage.needs_reset:
            if (moment := stage.reset()) is None:
                return
            yield moment
        if stage.starting is not None:
            player.start_episodes(stage.starting)
        yield stage.step()


class _Single:
    starting: Tensor | None  # where the next action is an episode's first; None for nowhere

    def __init__(self, env: Any, player: Player, seeds: Iterable[int]) -> None:
        self._env, self._player, self._seeds = env, player, iter(seeds)
        self.needs_reset = True

    def reset(self) -> Moment | None:
        if (seed := next(self._seeds, None)) is None:
            return None
        self._obs, _ = self._env.reset(seed=seed)
        self._total, self._length = 0.0, 0
        self.needs_reset, self.starting = False, torch.ones(1, dtype=torch.bool)
        return Moment(self._obs, False, seed)

    def step(self) -> Moment:
        action, is_sound = self._player.act(self._obs)
        reward, terminated, ended = 0.0, False, False
        if is_sound:
            self._obs, reward, terminated, ended, _ = step_single(self._env, action)
        if is_sound := is_sound and math.isfinite(reward):
            self._total, self._length = self._total + reward, self._length + 1
        self.needs_reset, self.starting = ended or not is_sound, None
        kind = Episode if is_sound else CutEpisode
        episodes = [kind(self._total, self._length, 0, 0)] if self.needs_reset else []
        return Moment(self._obs, False, None, action, reward, ended, episodes, terminated)


class _Batch:
    starting: Tensor | None

    def __init__(self, simulator: Simulator, player: Player, seeds: Iterable[int]) -> None:
        specs, seed = (player.obs_spec, player.action_spec), next(iter(seeds))
        self._source = BatchSource(simulator, *specs, player.device, seed)
        self._player = player
        self.needs_reset, self.starting = True, torch.ones(simulator.num_envs, dtype=torch.bool)

    def reset(self) -> Moment:
        self.needs_reset = False
        return Moment(self._source.observation(), True)

    def step(self) -> Moment:
        action, is_sound = self._player.act_on_batch(self._source.observation())
        # One environment cannot be stopped, so it plays its episode out, uncounted.
        step = self._source.step(action.nan_to_num(0, 0, 0), is_sound=is_sound)
        outcome = self._source.outcome
        has_fillers = self._source.autoreset is Autoreset.NEXT_STEP
        starting = ~outcome.played if has_fillers else outcome.ended
        self.starting = starting if starting.any() else None
        first = float(step.reward[0]), bool(step.ended[0])
        episodes = self._source.finished_episodes()
        return Moment(step.next_obs, True, None, action, *first, episodes, breaks=step.ended)


class Steps(NamedTuple):
    """One environment after the other, each in time order."""

    observations: Any
    actions: Tensor
    ended: Tensor  # the next row does not follow from this one


def steps_in(moments: Iterable[Moment], spec: Spec, envs: int) -> Steps:
    """Of the first `envs` environments, and the entries that `spec` has."""
    entries: list[list[Tensor]] = []
    actions: list[Tensor] = []
    ended: list[Tensor] = []
    was_broken = everywhere = torch.ones(envs, dtype=torch.bool)
    for moment in moments:
        if moment.action is None:  # the row before a reset has no action
            del entries[-1:]
            ended[-1:], was_broken = [everywhere] * len(ended[-1:]), ~everywhere
        else:
            action = as_tensor(moment.action, CPU).double()
            actions.append((action[:envs] if moment.is_batch else action).reshape(envs, -1))
            # After a break, a batch's row is still the old episode's last observation.
            breaks = ~everywhere if moment.breaks is None else moment.breaks[:envs].cpu()
            ended.append(breaks | was_broken)
            was_broken = breaks
        entries.append(moment.entries(spec, envs))
    ended[-1] = everywhere

    def by_env(rows: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(rows), 1).flatten(0, 1)

    observations = assemble(spec, map(by_env, zip(*entries[:-1], strict=True)))
    return Steps(observations, by_env(actions), by_env(ended))


def fixed_seeds() -> Iterator[int]:
    """For playing that the user gives no seed for."""
    return (seed_for(0, 0, episode) for episode in itertools.count())
