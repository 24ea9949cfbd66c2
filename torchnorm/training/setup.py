"""What a trainer starts from: a device, an agent, and environments to train and evaluate in."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch import nn

from torchnorm._compat.torch_internals import uncompiled
from torchnorm.agents.base import Agent
from torchnorm.agents.recurrent import RecurrentAgent
from torchnorm.envs import making
from torchnorm.envs.batch import BatchSource, Training
from torchnorm.envs.making import MakeEnv
from torchnorm.envs.names import names_in
from torchnorm.envs.record import Record, difference, record_of
from torchnorm.envs.serial import SerialSource
from torchnorm.envs.simulators import Simulator, device_of, is_batched, simulator_of, spaces_of
from torchnorm.envs.source import PLACEHOLDER_RADIUS, Source, seed_for
from torchnorm.envs.stack import core_of, layers
from torchnorm.evaluation import evaluate
from torchnorm.features import Names, checked_names, other_order
from torchnorm.normalizers.inputs import require_float64
from torchnorm.spaces import Spec
from torchnorm.training.algorithm import AgentT, Algorithm, ConfigT
from torchnorm.training.callbacks import Callback
from torchnorm.training.config import Config
from torchnorm.warning_classes import BlankStatisticsWarning

_PRIVILEGED = ("critic", "privileged", "privileged_state", "teacher")
LEAST_PERIOD_PER_ENV = 500  # steps between saves, by default
EVALUATION_SEED = 1 << 31  # training episodes' seeds are all below it


@dataclasses.dataclass(frozen=True)
class Environments:
    """`members` are single environments, or one batch."""

    members: list[object]
    simulator: Simulator | None
    num_envs: int
    obs_spec: Spec
    action_spec: Spec
    record: Record


def make_envs(env_fn: MakeEnv, config: Config, needs_spare: bool) -> Environments:
    """With `needs_spare`, one more is made and closed, so that evaluation cannot fail later."""
    first = env_fn()
    making.require_raw(first)
    described = (*spaces_of(first), record_of(first))
    if simulator := simulator_of(first):
        count = simulator.num_envs
        if config.num_envs not in (1, count) or config.vectorize != "serial":
            raise ValueError(
                f"env_fn gives a batch of {count} already. Leave out num_envs and vectorize."
            )
        if needs_spare:
            raise ValueError("With a batch, eval_every needs eval_env_fn=, or --eval-env-fn.")
        return Environments([first], simulator, count, *described)
    if config.vectorize != "serial":
        batch = making.vectorized(first, env_fn, config.num_envs, config.vectorize)
        first.close()
        return Environments([batch], simulator_of(batch), config.num_envs, *described)
    envs = [first, *(env_fn() for _ in range(config.num_envs - 1 + needs_spare))]
    for env in envs[1:]:
        making.require_raw(env)
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ValueError("env_fn must make a new environment each time it is called.")
    if needs_spare:
        envs.pop().close()
    return Environments(envs, None, len(envs), *described)


def checked_callbacks(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    found = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if wrong := [callback for callback in found if not isinstance(callback, Callback)]:
        raise TypeError(f"callbacks must be instances of torchnorm's Callback, got {wrong[0]!r}.")
    return found


def chosen_device(device: str | torch.device | None, envs: Environments) -> torch.device:
    if device is None and envs.simulator:
        device = device_of(envs.members[0])
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"There is no GPU for device {str(device)!r}. Use 'cpu'.")
    require_float64(torch.device(device))
    return torch.device(device)


def _agent_options(kind: type, config: Config) -> list[str]:
    return [name for name in inspect.signature(kind).parameters if name in vars(config)]


def new_agent(kind: type[AgentT], envs: Environments, config: Config) -> AgentT:
    options = {name: getattr(config, name) for name in _agent_options(kind, config)}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(config.seed)
        given = {name: value for name, value in options.items() if value is not None}
        agent = cast(Callable[..., AgentT], kind)(envs.obs_spec, envs.action_spec, **given)
    _warn_about_privileged_entries(agent)
    _warn_about_placeholder_bounds(agent, options)
    return agent


def _warn_about_privileged_entries(agent: Agent) -> None:
    keys = [key for key, _ in agent._actor_spec.entries]
    privileged = [key for key in keys if key in _PRIVILEGED]
    if privileged and len(keys) > len(privileged) and "actor_keys" not in agent._options:
        others = [key for key in keys if key not in privileged]
        warnings.warn(
            f"The actor also sees {privileged[0]!r}, which a deployed robot may not have. Say "
            f"which entries it should see, as in actor_keys={others}.",
            stacklevel=4,
        )


def _warn_about_placeholder_bounds(agent: Agent, options: Mapping[str, object]) -> None:
    chosen = options.get("action_mapping") or options.get("action_bounds")
    if agent._action_spec.kind == "Box" and not chosen:
        widest = float(agent.get_buffer("actions.radius").max())
        fix = 'action_mapping="clip"' if "action_mapping" in options else "action_bounds=(-1, 1)"
        if widest >= PLACEHOLDER_RADIUS:
            warnings.warn(
                f"The first actions spread over the action space's whole range, ±{widest:g}. If "
                f"those bounds are placeholders, pass {fix}.",
                stacklevel=4,
            )


def checked_agent(given: nn.Module, kind: type[AgentT], envs: Environments) -> AgentT:
    agent = uncompiled(given)
    if isinstance(agent, RecurrentAgent):
        raise TypeError(
            "A RecurrentAgent cannot be trained here, since no trainer keeps a memory. Train it in "
            "the library that it came from, and import it again."
        )
    if not isinstance(agent, kind):
        raise TypeError(f"agent must be a {kind.__name__}, got {type(agent).__name__}.")
    agent._require_fit(envs.obs_spec, envs.action_spec)
    own = set(map(id, agent.modules()))
    for layer in layers(envs.members[0]):
        if any(id(vars(layer).get(name)) in own for name in ("_obs_norm", "_reward_norm")):
            raise ValueError(
                f"{type(layer).__name__} updates the agent's statistics, and so does the trainer, "
                "so samples would count twice. Remove the wrapper."
            )
    if complaint := difference(agent._env_record, envs.record):
        warnings.warn(complaint, stacklevel=3)
    if agent._env_record is None:
        _warn_about_privileged_entries(agent)
    return agent


def names_for(agent: Agent, envs: Environments, given: Names | None) -> Names | None:
    specs = agent._obs_spec, agent._action_spec
    names = names_in(envs.members[0], *specs) if given is None else checked_names(given, *specs)
    if complaint := other_order(agent.names, names, agent._obs_spec):
        raise ValueError(complaint)
    return names or agent.names


def config_for(agent: Agent, kind: type, config: ConfigT, given: Collection[str]) -> ConfigT:
    """`config` with the agent's own options. Raises if one that the user gave contradicts them."""
    names = [name for name in _agent_options(kind, config) if name not in ("gamma", "init_std")]
    own = {name: agent._options.get(name) for name in names}
    for name in own.keys() & given:
        if getattr(config, name) not in (None, own[name]):
            raise ValueError(
                f"Got {name}={getattr(config, name)!r}, but the agent has {own[name]!r}. "
                "Set it on the agent alone."
            )
    if config.obs_count_limit and (agent.obs_norm is None or agent.obs_norm.is_frozen):
        raise ValueError(
            "obs_count_limit is for observation statistics that learn, and this agent's are frozen "
            "or switched off. Call agent.obs_norm.unfreeze(), or leave it out."
        )
    inherited = (agent._inheritance or {}).get("hyperparameters", {})
    if agent.reward_norm is not None and "gamma" not in given:
        inherited = {"gamma": agent.reward_norm.gamma, **inherited}
    defaults = {name: value for name, value in inherited.items() if name not in given}
    return dataclasses.replace(config, **{**defaults, **own})


def config_in(
    envs: Environments, config: ConfigT, given: Collection[str], processes: int
) -> ConfigT:
    """`config` with all that depends on the environments filled in."""
    bootstraps, period = config.bootstrap_terminated, config.checkpoint_every
    if bootstraps is None:
        bootstraps = envs.simulator is not None and envs.simulator.ends_on_success
    if "checkpoint_every" not in given:
        period = max(period, LEAST_PERIOD_PER_ENV * envs.num_envs * processes)
    config = dataclasses.replace(
        config, num_envs=envs.num_envs, bootstrap_terminated=bootstraps, checkpoint_every=period
    )
    config.check_sizes()
    return config


def make_source(envs: Environments, algorithm: Algorithm, key: tuple[int, int]) -> Source:
    agent, config, device = algorithm.agent, algorithm.config, algorithm.device
    specs = agent._obs_spec, agent._action_spec
    if envs.simulator is None:
        return SerialSource(envs.members, *specs, device, key, config.whole_history)
    envs.simulator.restore_lasting_state((agent._inheritance or {}).get("simulator") or {})
    training = Training(
        config.whole_history,
        algorithm.NEEDS_FINAL_OBS,
        config.stagger_episodes,
        algorithm.for_steps if algorithm.compiles_steps else None,
    )
    return BatchSource(envs.simulator, *specs, device, seed_for(*key), training)


class Evaluator:
    """A single environment is made anew each time. A batch is costly to make, and is kept."""

    def __init__(self, env_fn: MakeEnv, in_training: list[object]) -> None:
        self._env_fn, self._in_training = env_fn, in_training
        self._batch: Any = None

    def _env(self) -> Any:
        env = self._env_fn() if self._batch is None else self._batch
        if any(core_of(env) is core_of(other) for other in self._in_training):
            raise ValueError("eval_env_fn must give another environment than the one in training.")
        self._batch = env if is_batched(env) else None
        return env

    def try_out(self) -> None:
        """So that a run fails at its start, and not at its first evaluation."""
        try:
            env = self._env()
        except RuntimeError as error:
            raise RuntimeError(
                f"eval_env_fn failed: {error} Isaac Lab allows one simulation in a process. There, "
                "leave out eval_every, and evaluate the saved file in another process."
            ) from error
        if self._batch is None:
            env.close()

    def mean_return(self, agent: Agent, episodes: int) -> float:
        env = self._env()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BlankStatisticsWarning)  # before PPO's first update
            to_close = self._batch is None  # which `evaluate` does to what a function gives it
            played = evaluate(agent, (lambda: env) if to_close else env, episodes, EVALUATION_SEED)
        return played.mean_return

    def close(self) -> None:
        if hasattr(self._batch, "close"):
            self._batch.close()
