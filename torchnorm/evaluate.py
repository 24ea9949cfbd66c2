"""Runs an agent on an environment, without changing the agent."""

import contextlib
import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchnorm.agents._base import Agent
from torchnorm.agents._compiled import uncompiled
from torchnorm.agents._networks import in_eval_mode
from torchnorm.envs import making, protocols
from torchnorm.envs.batch import BatchSource
from torchnorm.envs.record import difference, record_of
from torchnorm.envs.serial import one_number
from torchnorm.inputs import as_tensor
from torchnorm.nested import pick
from torchnorm.normalizer import Normalizer, frozen, normalizers_in
from torchnorm.obs import ObsNorm

SUSPICIOUS_LENGTH = 50_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Raw, undiscounted returns and lengths, one per episode."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)


def evaluate(agent: Any, env: Any, episodes: int = 10, seed: int = 0) -> Evaluation:
    """Play `episodes` with deterministic actions. Episode i is reset with `seed + i`.

    `env` is an id, an environment, or a function that makes one. It warns if that is not the
    environment that the agent was trained on. A batch is reset once, with `seed`, and its
    environments share the episodes evenly.
    """
    return play(agent, env, episodes, seed, lambda obs: None)


def play(
    agent: Any, env: Any, episodes: int, seed: int, on_observation: Callable[[Any], None]
) -> Evaluation:
    agent = uncompiled(agent)
    if not isinstance(agent, Agent):
        raise TypeError(f"evaluate takes a torchnorm agent, got {type(agent).__name__}.")
    if episodes < 1 or seed < 0:
        raise ValueError(f"episodes must be 1 or more and seed 0 or more, got {episodes}, {seed}.")
    with contextlib.ExitStack() as cleanup:
        if isinstance(env, str) or (callable(env) and not hasattr(env, "step")):
            env = making.make_registered(env) if isinstance(env, str) else env()
            if hasattr(env, "close"):
                cleanup.callback(env.close)
        making.require_raw(env)
        agent.require_fit(*protocols.spaces_of(env), actor_only=True)
        if complaint := difference(agent.env_record, record_of(env)):
            warnings.warn(complaint, stacklevel=3)
        if any(not norm.running_count.any() for norm in _observers(agent)):
            warnings.warn(
                "The agent's observation statistics have seen no data, so it does not normalize. "
                "If it was trained, they were lost on the way: see Troubleshooting in the manual.",
                stacklevel=3,
            )
        cleanup.enter_context(in_eval_mode(agent))
        cleanup.enter_context(frozen(agent))  # a wrapper in `env` may hold the agent's normalizer
        if protocols.is_batched(env):
            played = _batch_episodes(agent, env, episodes, seed, on_observation)
        else:
            played = [_episode(agent, env, seed + i, on_observation) for i in range(episodes)]
    return Evaluation([total for total, _ in played], [length for _, length in played])


def _observers(agent: Agent) -> list[Normalizer]:
    return [norm for norm in normalizers_in(agent) if isinstance(norm, ObsNorm)]


def _batch_episodes(
    agent: Agent, env: Any, episodes: int, seed: int, on_observation: Callable[[Any], None]
) -> list[tuple[float, int]]:
    """Each environment's share is fixed beforehand: the first to finish would be the shortest."""
    device = next(agent.parameters()).device
    source = BatchSource(env, agent.actor_spec, agent.action_spec, device, seed, bootstraps=False)
    count, played = source.num_envs, {}
    next_episode = list(range(count))  # environment i plays the episodes i, i + count, and so on
    for steps in itertools.count(1):
        on_observation(obs := source.observation())
        with torch.no_grad():
            action = agent(obs)
        source.step(action)
        for episode in source.finished_episodes():
            if next_episode[episode.env] < episodes:
                played[next_episode[episode.env]] = episode.total_reward, episode.length
                next_episode[episode.env] += count
        if len(played) == episodes:
            break
        if steps == SUSPICIOUS_LENGTH * -(-episodes // count):
            _warn_about_length()
    return [played[i] for i in range(episodes)]


def _warn_about_length() -> None:
    message = f"An episode is past {SUSPICIOUS_LENGTH} steps. Does it lack a TimeLimit?"
    warnings.warn(message, stacklevel=6)


def _episode(
    agent: Agent, env: Any, seed: int, on_observation: Callable[[Any], None]
) -> tuple[float, int]:
    obs, _ = env.reset(seed=seed)
    total, length, done = 0.0, 0, False
    while not done:
        on_observation(obs)
        action = agent.act(obs)
        if usable := np.isfinite(action).all() and not _hides_nan(agent, obs):
            obs, reward, terminated, truncated, _ = env.step(action)
            reward = one_number("reward", reward)
        if not (usable and np.isfinite(reward)):
            warnings.warn(
                f"The episode with seed {seed} ended early: a reward, an observation or an action "
                "was NaN or infinite.",
                RuntimeWarning,
                stacklevel=5,
            )
            break
        total, length, done = total + reward, length + 1, terminated or truncated
        if length == SUSPICIOUS_LENGTH and not done:
            _warn_about_length()
    return total, length


def _hides_nan(agent: Agent, obs: Any) -> bool:
    """A discrete action is an argmax, which looks fine even where the network's input was NaN."""
    if agent.action_spec.kind == "Box":
        return False
    entries = (
        as_tensor(pick(obs, path), torch.device("cpu")) for path, _ in agent.actor_spec.leaves()
    )
    if all(entry.isfinite().all() for entry in entries):
        return False
    with torch.no_grad():
        return bool(agent.actor_output(obs).isnan().any())
