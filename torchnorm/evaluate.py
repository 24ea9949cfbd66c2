"""Runs a policy on an environment, without changing the policy."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any

from torchnorm import options
from torchnorm.acting import Act, Actor, actor_in, opened, own_randomness
from torchnorm.agents._base import Agent
from torchnorm.envs import protocols
from torchnorm.envs.batch import BatchSource
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.serial import one_number

SUSPICIOUS_LENGTH = 50_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played."""

    returns: list[float]
    """The sum of each episode's rewards, neither scaled nor discounted."""
    lengths: list[int]
    """The number of steps in each episode."""

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return statistics.fmean(self.returns)


def evaluate(
    agent: Any,
    env: Any,
    episodes: int = 10,
    seed: int = 0,
    *,
    deterministic: bool = True,
    policy: Act | None = None,
) -> Evaluation:
    """Play some episodes, and return their `returns`, `lengths` and `mean_return`.

    The policy is in eval mode meanwhile, and its normalizers do not learn.

    Args:
        agent: One of three things. A torchnorm agent. A module, which gets a batch of tensors and
            returns actions, a Distribution, or logits for a Discrete space. Or a function from an
            observation to an action.
        env: An id, an environment, or a function that makes one. There is a warning if it differs
            from the one that a torchnorm agent was trained on.
        episodes: How many to play. In a batch, the environments share them evenly.
        seed: Episode i is reset with `seed + i`. A batch is reset once, with `seed`.
        deterministic: If false, actions are sampled, with noise that `seed` decides.
        policy: The method or submodule that acts, if that is not the module's `forward`.
    """
    return play(agent, env, episodes, seed, lambda obs: None, deterministic, policy)


def play(
    agent: Any,
    env: Any,
    episodes: int,
    seed: int,
    on_observation: Callable[[Any], None],
    deterministic: bool = True,
    policy: Act | None = None,
) -> Evaluation:
    """`evaluate`, which also shows each observation to `on_observation`."""
    if episodes < 1 or seed < 0:
        raise ValueError(f"episodes must be 1 or more and seed 0 or more, got {episodes}, {seed}.")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(opened(env))
        actor = actor_in(env, agent, policy)
        trained_on = actor.module.env_record if isinstance(actor.module, Agent) else None
        if trained_on is not None and (complaint := difference(trained_on, record_of(env))):
            warnings.warn(complaint, stacklevel=3)
        if any(not norm.running_count.any() for norm in actor.obs_norms()):
            warnings.warn(
                "The agent's observation statistics have seen no data, so it does not normalize. "
                "If it was trained, they were lost on the way: see Troubleshooting in the manual.",
                stacklevel=3,
            )
        cleanup.enter_context(actor.without_learning())
        if not options.flag("deterministic", deterministic):
            cleanup.enter_context(own_randomness(actor.device, seed))
        player = _Player(actor, env, deterministic, on_observation)
        if protocols.is_batched(env):
            played = player.batch_episodes(episodes, seed)
        else:
            played = [player.episode(seed + i) for i in range(episodes)]
    return Evaluation([total for total, _ in played], [length for _, length in played])


@dataclasses.dataclass(frozen=True)
class _Player:
    actor: Actor
    env: Any
    deterministic: bool
    on_observation: Callable[[Any], None]

    def batch_episodes(self, episodes: int, seed: int) -> list[tuple[float, int]]:
        """Each environment plays a fixed share. Taking the first to end would favour short ones."""
        actor, played = self.actor, {}
        specs = actor.obs_spec, actor.action_spec
        source = BatchSource(self.env, *specs, actor.device, seed, bootstraps=False)
        count = source.num_envs
        next_episode = list(range(count))  # environment i plays the episodes i, i + count, ...
        for steps in itertools.count(1):
            self.on_observation(obs := source.observation())
            source.step(actor.act_on_batch(obs, self.deterministic))
            for episode in source.finished_episodes():
                if next_episode[episode.env] < episodes:
                    played[next_episode[episode.env]] = episode.total_reward, episode.length
                    next_episode[episode.env] += count
            if len(played) == episodes:
                break
            if steps == SUSPICIOUS_LENGTH * -(-episodes // count):
                _warn_about_length()
        return [played[i] for i in range(episodes)]

    def episode(self, seed: int) -> tuple[float, int]:
        obs, _ = self.env.reset(seed=seed)
        total, length, done = 0.0, 0, False
        while not done:
            self.on_observation(obs)
            action = self.actor.act(obs, self.deterministic)
            if usable := self.actor.is_usable(obs, action):
                obs, reward, terminated, truncated, _ = self.env.step(action)
                reward = one_number("reward", reward)
            if not (usable and math.isfinite(reward)):
                warnings.warn(
                    f"The episode with seed {seed} ended early: a reward, an observation or an "
                    "action was NaN or infinite.",
                    RuntimeWarning,
                    stacklevel=5,
                )
                break
            total, length, done = total + reward, length + 1, terminated or truncated
            if length == SUSPICIOUS_LENGTH and not done:
                _warn_about_length()
        return total, length


def _warn_about_length() -> None:
    message = f"An episode is past {SUSPICIOUS_LENGTH} steps. Does it lack a TimeLimit?"
    warnings.warn(message, stacklevel=6)
