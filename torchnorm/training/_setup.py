"""What a trainer starts from: a device, environments, and an agent that fits them."""

import dataclasses
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch

from torchnorm.agents._compiled import uncompiled
from torchnorm.envs import making
from torchnorm.envs.record import difference
from torchnorm.envs.stack import layers


def chosen_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"There is no GPU for device {str(device)!r}. Use 'cpu'.")
    return torch.device(device)


def make_envs(env_fn: Callable[[], Any], config: Any) -> list[Any]:
    """One more is made and closed if evaluation will need it, so that a refusal comes first."""
    envs = [env_fn() for _ in range(config.num_envs + bool(config.eval_every))]
    for env in envs:
        making.require_raw(env)
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ValueError("env_fn must make a new environment each time it is called.")
    if config.eval_every:
        envs.pop().close()
    return envs


def new_agent(kind: Any, env: Any, config: Any) -> Any:
    names = ("hidden_sizes", "activation", "gamma")
    options = {k: v for k, v in vars(config).items() if k in names or "normalize" in k}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(config.seed)
        return kind(env.observation_space, env.action_space, **options)


def checked_agent(agent: Any, kind: Any, env: Any) -> Any:
    agent = uncompiled(agent)
    if not isinstance(agent, kind):
        raise TypeError(f"agent must be a {kind.__name__}, got {type(agent).__name__}.")
    agent._require_fit(env.observation_space, env.action_space)
    own = set(map(id, agent.modules()))
    for layer in layers(env):
        if any(id(vars(layer).get(name)) in own for name in ("_obs_norm", "_reward_norm")):
            raise ValueError(
                f"{type(layer).__name__} updates the agent's statistics, and so does the trainer, "
                "so samples would count twice. Remove the wrapper."
            )
    if complaint := difference(agent._env_record, env):
        warnings.warn(complaint, stacklevel=3)
    return agent


def config_for(agent: Any, config: Any, given: Collection[str]) -> Any:
    """`config` with the agent's own options. A `given` one may not contradict them."""
    own = {name: value for name, value in agent._options.items() if name in vars(config)}
    for name in own.keys() & given:
        if own[name] != getattr(config, name):
            raise ValueError(
                f"Got {name}={getattr(config, name)!r}, but the agent has {own[name]!r}. "
                "Set it on the agent alone."
            )
    if agent.reward_norm is not None and "gamma" not in given:
        own["gamma"] = agent.reward_norm.gamma
    return dataclasses.replace(config, **own)
