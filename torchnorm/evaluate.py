"""Runs an agent on an environment, without changing the agent."""

import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchnorm.agents._base import Agent
from torchnorm.agents._compiled import uncompiled
from torchnorm.envs import making
from torchnorm.envs.record import difference
from torchnorm.inputs import as_tensor
from torchnorm.nested import pick
from torchnorm.normalizer import frozen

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
    environment that the agent was trained on.
    """
    return play(agent, env, episodes, seed, lambda obs: None)


def play(
    agent: Any, env: Any, episodes: int, seed: int, on_observation: Callable[[Any], None]
) -> Evaluation:
    agent = uncompiled(agent)
    if not isinstance(agent, Agent):
        raise TypeError(f"evaluate takes a PPOAgent or a SACAgent, got {type(agent).__name__}.")
    if episodes < 1 or seed < 0:
        raise ValueError(f"episodes must be 1 or more and seed 0 or more, got {episodes}, {seed}.")
    with contextlib.ExitStack() as cleanup:
        if isinstance(env, str) or callable(env):
            env = making.make_registered(env) if isinstance(env, str) else env()
            cleanup.callback(env.close)
        making.require_raw(env)
        agent._require_fit(env.observation_space, env.action_space)
        if complaint := difference(agent._env_record, env):
            warnings.warn(complaint, stacklevel=3)
        for module in agent.modules():
            cleanup.callback(setattr, module, "training", module.training)
        agent.eval()
        cleanup.enter_context(frozen(agent))  # a wrapper in `env` may hold the agent's normalizer
        played = [_episode(agent, env, seed + i, on_observation) for i in range(episodes)]
    return Evaluation([total for total, _ in played], [length for _, length in played])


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
        if not (usable and np.isfinite(reward)):
            warnings.warn(
                f"The episode with seed {seed} ended early: a reward, an observation or an action "
                "was NaN or infinite.",
                RuntimeWarning,
                stacklevel=5,
            )
            break
        total, length, done = total + float(reward), length + 1, terminated or truncated
        if length == SUSPICIOUS_LENGTH and not done:
            warnings.warn(
                f"An episode is past {length} steps. Does it lack a TimeLimit?", stacklevel=5
            )
    return total, length


def _hides_nan(agent: Agent, obs: Any) -> bool:
    """A discrete action is an argmax, which looks fine even where the network's input was NaN."""
    if agent._action_spec.kind == "Box":
        return False
    seen, cpu = agent._normalized(obs), torch.device("cpu")
    return any(as_tensor(pick(seen, p), cpu).isnan().any() for p, _ in agent._obs_spec.leaves())
